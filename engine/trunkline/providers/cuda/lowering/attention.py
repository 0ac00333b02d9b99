"""Fused attention: plain, packed and windowed."""

import math

from trunkline.graph import Node
from trunkline.ops.fused import ATTENTION, PACKED_ATTENTION
from trunkline.ops.registry import INTERNAL
from trunkline.providers.cuda.kernels import attention as kernels
from trunkline.providers.cuda.kernels.attention import LARGEST_HEAD, Operands
from trunkline.providers.cuda.lowering.registry import CudaLowering, native, suits_matrix_units
from trunkline.providers.strided import View

_HEADS_SIDE_BY_SIDE = (0, 2, 1, 3)


def _has_small_heads(node: Node) -> bool:
    return suits_matrix_units(node) and all(int(value.shape[3]) <= LARGEST_HEAD for value in node.operands[:3])


def _operands(low: CudaLowering, node: Node, out: View, first: int = 0) -> Operands:
    views = (low.view(value) for value in node.operands[first : first + 3])
    query, key, value = (view.broadcast((*out.shape[:2], *view.shape[2:])) for view in views)
    scale = node.attrs.get("scale", 1 / math.sqrt(int(query.shape[3])))
    return Operands(query, key, value, out, low.arithmetic(node), scale, zero_nan=node.attrs.get("zero_nan", False))


@native(ATTENTION, PACKED_ATTENTION, when=_has_small_heads, multiplies=3)
def lower_attention(low: CudaLowering, node: Node) -> None:
    # Laid out as the projection that follows wants it, which makes its Transpose and Reshape free.
    o = _operands(low, node, low.new(node.output, _HEADS_SIDE_BY_SIDE))
    scores = (*o.out.shape[:3], o.key.shape[2])
    bias, factor = (value and low.view(value) for value in (node.optional(3), node.optional(4)))
    o = o._replace(bias=bias and bias.broadcast(scores))
    if node.kind == PACKED_ATTENTION:
        offsets, longest = low.view(node.input(4)), node.input(5).shape[1]
        low.add(kernels.packed_attention(low.target, o, offsets, longest, o.block))
    else:
        o = o._replace(factor=factor and factor.broadcast(scores))
        low.add(kernels.attention(low.target, o, 16 if scores[2] == 1 else o.block))


def _has_one_flag_a_token(node: Node) -> bool:
    batch, _, length, _ = node.output.shape
    same = all(value.shape == node.output.shape for value in node.operands[:6])
    flags_fit = all(value.shape == (batch, length) for value in node.operands[6:])
    return _has_small_heads(node) and same and flags_fit and 0 < node.attrs["window"] < 2**30


@native(f"{INTERNAL}.WindowedAttention", when=_has_one_flag_a_token, multiplies=6)
def lower_windowed_attention(low: CudaLowering, node: Node) -> None:
    out = low.new(node.output, _HEADS_SIDE_BY_SIDE)
    scores = (*out.shape[:3], out.shape[2])
    mask, is_global = (low.view(value).with_axes(1, [1, 1]).broadcast(scores) for value in node.operands[6:])
    for first, window in ((0, node.attrs["window"]), (3, None)):
        operands = _operands(low, node, out, first)._replace(bias=mask)
        low.add(kernels.windowed_attention(low.target, operands, is_global, window))
