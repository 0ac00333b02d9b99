"""Fused attention."""

from trunkline.graph import Node, Value
from trunkline.ops.fused import ATTENTION, PACKED_ATTENTION
from trunkline.providers.cpu.jit import F32
from trunkline.providers.cpu.kernels.attention import Operands, attention
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.strided import View

_HEADS_SIDE_BY_SIDE = (0, 2, 1, 3)


@native(ATTENTION, PACKED_ATTENTION, when=lambda node: node.output.dtype == F32)
def lower_attention(low: CpuLowering, node: Node) -> None:
    # Laid out as the projection that follows wants it, which makes its Transpose and Reshape free.
    out = low.new(node.output, _HEADS_SIDE_BY_SIDE)

    def with_contiguous_rows(value: Value) -> View:
        view = low.view(value)
        return view if view.strides[-1] == 1 else low.dense(view)

    def mask(value: Value | None) -> View | None:
        if value is None:
            return None
        shape = (*out.shape[:3], key.shape[2])
        view = low.view(value).broadcast(shape)
        if view.strides[2] == 0 or view.strides[3] == 1:
            return view
        return low.dense(low.view(value).broadcast((*value.shape[:2], *shape[2:]))).broadcast(shape)

    query, key, value = (
        v.broadcast((*out.shape[:2], *v.shape[2:])) for v in map(with_contiguous_rows, node.operands[:3])
    )
    packed = node.kind == PACKED_ATTENTION
    bias, factor = mask(node.optional(3)), None if packed else mask(node.optional(4))
    operands = Operands(query, key, value, out, bias, factor, node.attrs["scale"], node.attrs["zero_nan"])
    sequences = (low.view(node.input(4)), node.input(5).shape[1]) if packed else ()
    low.launch(attention, operands, *sequences)
