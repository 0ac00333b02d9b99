"""Operators that only move elements."""

from trunkline.graph import Node
from trunkline.providers.cuda.kernel import I64
from trunkline.providers.cuda.kernels.movement import gather
from trunkline.providers.cuda.launch import Fault
from trunkline.providers.cuda.lowering.registry import CudaLowering, native
from trunkline.providers.lowering import has_constant_padding, out_of_range
from trunkline.providers.strided import View

native("Concat")(CudaLowering.concatenate)
native("Pad", when=has_constant_padding)(CudaLowering.pad)


@native("Gather", when=lambda node: node.input(1).dtype.kind == "i")
def lower_gather(low: CudaLowering, node: Node) -> None:
    data, indices = map(low.view, node.operands)
    axis, word, label = node.attrs["axis"] % data.rank, View.new(I64, ()), str(node)
    size = data.shape[axis]
    low.faults.append(Fault(word.buffer, lambda index: f"{label}: {out_of_range(index, size, axis)}"))
    low.add(gather(low.target, data, indices, axis, low.new(node.output), word))
