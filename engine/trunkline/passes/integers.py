"""Spells out quantisation in operators that fuse, and leaves integer products in the one form that kernels take.

That form is uint8 with at most one zero point, times constant weights whose zero point is the middle of their range.
"""

import math

import numpy as np

from trunkline.graph import Node, Value
from trunkline.ops.builder import Builder
from trunkline.ops.quantize import quantization_axis, single
from trunkline.passes.algebra import scalar_of
from trunkline.passes.rewrite import Rules
from trunkline.passes.views import same_op

RULES = Rules()
_DEEPEST_EXACT_IN_FLOAT32 = 2**24 // 255**2


def is_plain_quantization(node: Node) -> bool:
    """Whether a QuantizeLinear or DequantizeLinear goes between float32 and integers, without blocks."""
    real, whole = (node.input(0), node.output) if node.op == "QuantizeLinear" else (node.output, node.input(0))
    plain = not (node.attrs["block_size"] or node.attrs.get("precision"))
    fits = whole.dtype.itemsize <= 2 or node.op == "DequantizeLinear"
    return plain and real.dtype == node.input(1).dtype == np.float32 and whole.dtype.kind in "iu" and fits


def _along(g: Builder, parameter: Value, trailing_axes: int) -> Value:
    if parameter.size == 1 or parameter.rank != 1:
        return single(g, parameter)
    return g.op("Unsqueeze", parameter, list(range(1, 1 + trailing_axes))) if trailing_axes else parameter


def _parameters(g: Builder, node: Node) -> tuple[Value, Value | None]:
    """The scale and the zero point as floats that broadcast. A constant zero point of 0 is left out."""
    trailing, zero_point = node.input(0).rank - 1 - (quantization_axis(node) or 0), node.optional(2)
    if zero_point is None or (zero_point.weight and not zero_point.array.any()):
        return _along(g, node.input(1), trailing), None
    return _along(g, node.input(1), trailing), g.cast(_along(g, zero_point, trailing), np.float32)


def centred_levels(g: Builder, node: Node) -> Value:
    """What a QuantizeLinear gives, less its zero point, as int32."""
    (scale, zero_point), limits = _parameters(g, node), np.iinfo(node.output.dtype)
    y = node.input(0) if scalar_of(scale) == 1 else g.op("Div", node.input(0), scale)
    low, high = limits.min - 0.25, float(limits.max)  # to clamp at exactly 0 would take LLVM two instructions
    least, greatest = (g.op("Sub", bound, zero_point) if zero_point else bound for bound in (low, high))
    y = g.op("Where", g.op("Greater", y, least), y, least)  # NaN saturates low
    return g.cast(g.op("Round", g.op("Where", g.op("Less", y, greatest), y, greatest)), np.int32)


@RULES.on("QuantizeLinear")
def quantize(g: Builder, node: Node) -> Value:
    level, (_, zero_point) = centred_levels(g, node), _parameters(g, node)
    return g.cast(g.op("Add", level, g.cast(zero_point, np.int32)) if zero_point else level, node.output.dtype)


@RULES.on("DequantizeLinear")
def dequantize(g: Builder, node: Node) -> Value:
    (scale, zero_point), y = _parameters(g, node), g.cast(node.input(0), np.float32)
    return g.op("Mul", g.op("Sub", y, zero_point) if zero_point else y, scale)


@RULES.on("MatMulInteger", "ConvInteger")
def plain_product(g: Builder, node: Node) -> Value | None:
    x, w, x_zero, w_zero = node.input(0), node.input(1), node.optional(2), node.optional(3)
    is_conv, groups = node.op == "ConvInteger", node.attrs.get("group", 1)
    if not w.weight or (x_zero and x_zero.size != 1) or not (is_conv or w.rank == 2 <= x.rank):
        return _in_floats(g, node)
    middle = w.dtype.type(128 if w.dtype == np.uint8 else 0)
    centred = w_zero.weight and (w_zero.array == middle).all() if w_zero else middle == 0
    if groups > 1 and (w.shape[1] == 1 or not centred):
        return _in_floats(g, node)
    if x.dtype == np.int8:
        return same_op(g, node, [_unsigned(g, x), w, _unsigned(g, x_zero or g.constant(0, np.int8)), w_zero])
    if not centred:
        ones = np.ones((1, *map(int, w.shape[1:])) if is_conv else (int(w.shape[0]), 1), np.int8)
        zero = g.cast(_along(g, w_zero, (w.rank - 2) * is_conv), np.int32) if w_zero else g.constant(0, np.int32)
        excess = g.op("Mul", same_op(g, node, [x, ones, x_zero]), g.op("Sub", zero, np.int32(middle)))
        return g.op("Sub", same_op(g, node, [x, w, x_zero, middle]), excess)
    return None


def _unsigned(g: Builder, x: Value) -> Value:
    return g.op("Add", g.cast(x, np.uint8), np.uint8(128))


def _in_floats(g: Builder, node: Node) -> Value:
    """In a type that holds every partial sum exactly. Only depthwise convolutions and run-time weights commonly are."""
    w, is_conv = node.input(1), node.op == "ConvInteger"
    depth = math.prod(w.shape[1:]) if is_conv else w.shape[max(w.rank - 2, 0)]
    dtype = np.float32 if isinstance(depth, int) and depth <= _DEEPEST_EXACT_IN_FLOAT32 else np.float64
    operands = []
    for position, trailing in enumerate((0, w.rank - 1) if is_conv else (1, 0)):
        operand, zero = g.cast(node.input(position), dtype), node.optional(position + 2)
        operands.append(g.op("Sub", operand, g.cast(_along(g, zero, trailing), dtype)) if zero else operand)
    sums = g.op("Conv" if is_conv else "MatMul", *operands, **node.attrs)
    return g.cast(sums if dtype == np.float32 else g.cast(sums, np.int64), np.int32)
