"""Turns float operators between DequantizeLinear and QuantizeLinear into the integer operators that they stand for."""

import numpy as np

from trunkline.graph import Node, Value
from trunkline.ops.builder import Builder
from trunkline.ops.quantize import quantization_axis, requantized, single
from trunkline.ops.registry import INTERNAL
from trunkline.ops.reshaping import permutation
from trunkline.passes.algebra import scalar_of
from trunkline.passes.integers import centred_levels, is_plain_quantization
from trunkline.passes.rewrite import Rules
from trunkline.passes.views import reshape, same_op

RULES = Rules()
WEIGHT_RULES = Rules()
"""For the canonical graph, which then holds each weight only as its product reads it."""
LAST_RULES = Rules()
"""For the pairs that `RULES` have left."""
_LEVELS_IN_A_WORD = 8


def _dequantization(value: Value, dtypes: tuple[type, ...] = (np.uint8, np.int8)) -> Node | None:
    node = value.made_by("DequantizeLinear")
    return node if node and is_plain_quantization(node) and node.input(0).dtype in dtypes else None


def _quantised_weights(value: Value) -> Node | None:
    node = value.made_by("DequantizeLinear")
    if not node or not all(operand.weight for operand in node.operands):
        return None
    is_float32 = value.dtype == node.input(1).dtype == np.float32
    return node if is_float32 and node.input(0).dtype.name in ("uint8", "int8", "uint4", "int4") else None


def _lone_scale(node: Node) -> float | None:
    """A scale that keeps order, and by which every 8-bit value survives the round trip."""
    scale = scalar_of(node.input(1))
    return scale if scale is not None and 1e-30 < scale < 1e30 else None


def _zero_point(node: Node) -> float | None:
    given = node.optional(2)
    return scalar_of(given) if given else 0


@WEIGHT_RULES.on("Transpose")
def transpose_before_dequantizing(g: Builder, node: Node) -> Value | None:
    if not (source := _quantised_weights(node.input(0))):
        return None
    inputs = [same_op(g, node, [value]) if value.rank == node.output.rank else value for value in source.operands]
    axis = permutation(node).index(quantization_axis(source) or 0)
    return g.op("DequantizeLinear", *inputs, axis=axis, block_size=source.attrs["block_size"])


@RULES.on("Gather", "MaxPool", "Reshape", "Slice", "Transpose")
def move_before_dequantizing(g: Builder, node: Node) -> Value | None:
    source = _dequantization(node.input(0))
    if not source or not _lone_scale(source) or len(node.types) > 1:
        return None
    return same_op(g, source, [same_op(g, node, [source.input(0), *node.inputs[1:]]), *source.inputs[1:]])


@RULES.on("Resize")
def repeat_before_dequantizing(g: Builder, node: Node) -> Value | list[Value] | None:
    only_moves = node.attrs["mode"] == "nearest" and "crop" not in node.attrs["coordinate_transformation_mode"]
    return move_before_dequantizing(g, node) if only_moves else None


@RULES.on("Pad")
def pad_before_dequantizing(g: Builder, node: Node) -> Value | None:
    source, fill = _dequantization(node.input(0)), node.optional(2)
    if not source or not _lone_scale(source) or _zero_point(source) is None or (fill and scalar_of(fill) != 0):
        return None
    levels = same_op(g, node, [source.input(0), node.input(1), source.optional(2), node.optional(3)])
    return same_op(g, source, [levels, *source.inputs[1:]])


@RULES.on("QuantizeLinear")
def quantize_before_joining(g: Builder, node: Node) -> Value | None:
    """A quarter of the bytes are then copied, and most parts need no trip through floats."""
    joined = node.input(0).made_by("Concat")
    if not joined or not g.used_once(node.input(0)) or not is_plain_quantization(node) or not _lone_scale(node):
        return None
    return same_op(g, joined, [same_op(g, node, [part, *node.inputs[1:]]) for part in joined.operands])


@RULES.on("QuantizeLinear")
def round_trip(g: Builder, node: Node) -> Value | None:
    source = _dequantization(node.input(0))
    if not source or not is_plain_quantization(node) or source.input(0).dtype != node.output.dtype:
        return None
    before, after = ((_lone_scale(each), _zero_point(each)) for each in (source, node))
    return source.input(0) if before == after and None not in before else None


@LAST_RULES.on("DequantizeLinear")
def only_rounding(g: Builder, node: Node) -> Value | None:
    """A pair that nothing else reads need not narrow its values to bytes and widen them again."""
    source = node.input(0).made_by("QuantizeLinear")
    if not source or not g.used_once(node.input(0)) or not all(map(is_plain_quantization, (source, node))):
        return None
    if not (_lone_scale(node) and _lone_scale(source)) or _zero_point(node) is None:
        return None
    if _zero_point(node) != _zero_point(source):
        return None
    return g.op("Mul", g.cast(centred_levels(g, source), np.float32), single(g, node.input(1)))


@RULES.on("Conv", "MatMul")
def integer_product(g: Builder, node: Node) -> Value | None:
    x, w, is_conv = _dequantization(node.input(0)), _dequantization(node.input(1)), node.op == "Conv"
    if not (x and w and w.input(0).weight) or quantization_axis(x) is not None or not (is_conv or w.output.rank == 2):
        return None
    depth = int(w.output.size // w.output.shape[0 if is_conv else 1])
    if quantization_axis(w) not in (None, 0 if is_conv else 1) or depth * 255**2 >= 2**31:
        return None

    def by_channel(value: Value) -> Value:
        return reshape(g, value, (value.size, *[1] * (node.output.rank - 2))) if is_conv else value

    sums = g.op(f"{node.op}Integer", x.input(0), w.input(0), x.optional(2), w.optional(2), **node.attrs)
    factor = by_channel(g.op("Mul", single(g, x.input(1)), single(g, w.input(1))))
    if (bias := node.optional(2)) and (whole := _whole_bias(bias, factor, depth)):
        sums, bias = g.op("Add", sums, by_channel(whole)), None
    y = g.op("Mul", g.cast(sums, np.float32), factor)
    return g.op("Add", y, by_channel(bias)) if bias else y


@RULES.on("MatMul")
def compact_weights(g: Builder, node: Node) -> Value | None:
    """Weights that are quantised alone, as those of MatMulNBits are, stay small."""
    w = _quantised_weights(node.input(1))
    if not w or w.output.rank != 2 or node.input(0).rank < 2 or node.input(0).weight:
        return None
    (depth, columns), axis = map(int, w.output.shape), quantization_axis(w)
    block = depth if axis is None else w.attrs["block_size"] or depth
    if axis not in (None, 0 if w.attrs["block_size"] else 1) or depth % _LEVELS_IN_A_WORD or block % _LEVELS_IN_A_WORD:
        return None
    shape, zero_points = (-(-depth // block), columns), w.optional(2) or g.constant(0, w.input(0).dtype)
    parameters = (np.broadcast_to(value.array, shape) for value in (w.input(1), zero_points))
    return g.op("CompactMatMul", node.input(0), w.input(0), *parameters, domain=INTERNAL, block_size=block)


def _whole_bias(bias: Value, factor: Value, depth: int) -> Value | None:
    """The bias as integers, if it was quantised with the scale of the sums and cannot make them overflow."""
    source = _dequantization(bias, (np.int32,))
    if not source or bias.rank != 1 or not all(value.weight for value in (factor, *source.operands)):
        return None
    whole, scale, *zero_point = (value.array.ravel() for value in source.operands)
    fits = np.abs(whole.astype(np.int64)).max(initial=0) + depth * 255**2 < 2**31
    same_scale = factor.size in (1, whole.size) and np.allclose(scale, factor.array.ravel(), rtol=1e-6, atol=0)
    return source.input(0) if fits and same_scale and not np.any(zero_point) else None


def _scaled_sums(y: Value) -> tuple[Value, Value] | None:
    """(sums, factor), if `y` is what `integer_product` made."""
    if not y.made_by("Mul") or not (cast := y.node.input(0).made_by("Cast")) or not y.node.input(1).weight:
        return None
    sums = cast.input(0)
    unbiased = sums.node.input(0) if sums.made_by("Add") else sums
    return (sums, y.node.input(1)) if unbiased.made_by("ConvInteger", "MatMulInteger") else None


@RULES.on("Add")
def bias_in_integers(g: Builder, node: Node) -> Value | None:
    y, bias = node.operands
    if not (found := _scaled_sums(y)) or not (product := found[0].made_by("MatMulInteger")) or found[1].rank > 1:
        return None
    whole = _whole_bias(bias, found[1], int(product.input(0).shape[-1]))
    return whole and g.op("Mul", g.cast(g.op("Add", found[0], whole), y.dtype), found[1])


@RULES.on("QuantizeLinear")
def one_factor(g: Builder, node: Node) -> Value | None:
    found, scale = _scaled_sums(node.input(0)), _lone_scale(node)
    if not found or scale in (None, 1) or not is_plain_quantization(node):
        return None
    factor = g.op("Div", found[1], single(g, node.input(1)))
    return requantized(g, found[0], factor, node.optional(2) or g.constant(0, node.output.dtype))
