"""Operators that only move elements."""

from trunkline.graph import Node
from trunkline.providers.cpu.kernels.gather import gather
from trunkline.providers.cpu.lowering.registry import CpuLowering, native

native("Concat")(CpuLowering.concatenate)


@native("Gather", when=lambda node: node.input(1).dtype.kind == "i")
def lower_gather(low: CpuLowering, node: Node) -> None:
    data, indices = (low.dense(low.view(value)) for value in node.operands)
    low.launch(gather, data, indices, node.attrs["axis"] % data.rank, low.new(node.output))
