"""Spells out, in the few operators that fuse, those that were kept whole for the sake of patterns."""

from functools import partial, reduce

import numpy as np

from trunkline.graph import Node, Value
from trunkline.ops.builder import Builder
from trunkline.ops.reductions import reduced_axes
from trunkline.passes.fusion import REDUCTIONS
from trunkline.passes.rewrite import Rules

RULES = Rules()
_LONGEST_ARG_AXIS = 1 << 20
_LARGEST_EXPONENT = 8


@RULES.on("Softmax", "LogSoftmax")
def softmax(g: Builder, node: Node) -> Value:
    x, axes = node.input(0), [node.attrs["axis"]]
    shifted = g.op("Sub", x, g.op("ReduceMax", x, axes))
    weights = g.op("Exp", shifted)
    if node.op == "Softmax":
        return g.op("Mul", weights, g.op("Div", 1.0, g.op("ReduceSum", weights, axes)))
    # One peak's weight of 1 is left out of the sum, so that a result near 0 keeps its digits.
    peak = g.op("Equal", shifted, 0.0)
    other_peaks = g.op("Sub", g.op("ReduceSum", g.cast(peak, x.dtype), axes), 1.0)
    rest = g.op("Add", g.op("ReduceSum", g.op("Where", peak, 0.0, weights), axes), other_peaks)
    return g.op("Sub", shifted, g.op("Log1p", rest))


@RULES.on(*REDUCTIONS)
def keep_reduced_axes(g: Builder, node: Node) -> Value | None:
    if not (axes := reduced_axes(node)):
        return node.input(0)
    if node.attrs["keepdims"]:
        return None
    return g.op("Squeeze", g.op(node.op, node.input(0), list(axes)), list(axes))


@RULES.on("Max", "Min")
def two_at_a_time(g: Builder, node: Node) -> Value | None:
    """A group is limited by its nodes, so one node must not bring it any number of operands."""
    return reduce(partial(g.op, node.op), node.operands) if len(node.operands) > 2 else None


def has_arg_expansion(node: Node) -> bool:
    size = node.input(0).shape[reduced_axes(node)[0]]
    return isinstance(size, int) and size <= _LONGEST_ARG_AXIS


@RULES.on("ArgMax", "ArgMin")
def position_of_extreme(g: Builder, node: Node) -> Value:
    """The first or last position that holds the extreme. As in NumPy, a NaN is the extreme."""
    x, (axis,), last = node.input(0), reduced_axes(node), node.attrs["select_last_index"]
    size = int(x.shape[axis])
    hit = g.op("Equal", x, g.op("ReduceMax" if node.op == "ArgMax" else "ReduceMin", x, [axis]))
    if x.dtype.kind == "f":
        hit = g.op("Or", hit, g.op("IsNaN", x))
    candidates = g.op("Where", hit, _positions(x, axis), np.int32(0 if last else size - 1))
    found = g.cast(g.op("ReduceMax" if last else "ReduceMin", candidates, [axis]), np.int64)
    return found if node.attrs["keepdims"] else g.op("Squeeze", found, [axis])


def _positions(x: Value, axis: int) -> np.ndarray:
    return np.arange(int(x.shape[axis]), dtype=np.int32).reshape([-1] + [1] * (x.rank - 1 - axis))


def simple_exponent(node: Node) -> float | None:
    """The exponent of a Pow that multiplications, or a square root, can stand in for."""
    base, power = node.operands
    if not power.weight or power.size != 1 or power.rank > base.rank or base.dtype.kind != "f":
        return None
    exponent = float(power.array.item())
    whole = exponent.is_integer() and 1 <= abs(exponent) <= _LARGEST_EXPONENT
    return exponent if whole or abs(exponent) == 0.5 else None


@RULES.on("Pow")
def power(g: Builder, node: Node) -> Value | None:
    base, exponent = node.input(0), simple_exponent(node)
    if exponent is None:
        return None
    result = g.op("Sqrt", base) if abs(exponent) == 0.5 else base
    for _ in range(1, int(abs(exponent))):
        result = g.op("Mul", result, base)
    return result if exponent > 0 else g.op("Div", 1.0, result)


def divides_safely(node: Node) -> bool:
    """Whether integers are divided by a constant that the processor cannot trap on."""
    divisor = node.input(1)
    return node.output.dtype.kind in "iu" and bool(divisor.weight) and bool((divisor.array > 0).all())


@RULES.on("Mod")
def remainder(g: Builder, node: Node) -> Value:
    a, b = node.operands
    rest, zero = g.op("Sub", a, g.op("Mul", g.op("Div", a, b), b)), np.zeros((), a.dtype)
    return rest if node.attrs["fmod"] else g.op("Where", g.op("Less", rest, zero), g.op("Add", rest, b), rest)


def has_one_hot_expansion(node: Node) -> bool:
    depth, (indices, _, values) = node.output.shape[node.attrs["axis"]], node.operands
    fits = isinstance(depth, int) and depth <= _LONGEST_ARG_AXIS
    return fits and indices.dtype.kind == "i" and values.weight is not None and values.shape == (2,)


@RULES.on("OneHot")
def one_hot(g: Builder, node: Node) -> Value:
    axis, (off, on) = node.attrs["axis"] % node.output.rank, node.input(2).array
    depth, x = int(node.output.shape[axis]), g.cast(g.op("Unsqueeze", node.input(0), [axis]), np.int64)
    wrapped = g.op("Where", g.op("Less", x, 0), g.op("Add", x, depth), x)
    chosen = g.cast(g.op("Min", g.op("Max", wrapped, -1), depth), np.int32)
    return g.op("Where", g.op("Equal", chosen, _positions(node.output, axis)), on, off)


@RULES.on("IsInf")
def is_infinite(g: Builder, node: Node) -> Value:
    signs = ((np.inf, "detect_positive"), (-np.inf, "detect_negative"))
    return g.op("Or", *(g.op("Equal", node.input(0), bound if node.attrs[name] else np.nan) for bound, name in signs))


@RULES.on("Conv", "ConvTranspose")
def bias_as_epilogue(g: Builder, node: Node) -> Value | None:
    if (bias := node.optional(2)) is None:
        return None
    per_channel = g.op("Reshape", bias, [-1] + [1] * (node.output.rank - 2))
    return g.op("Add", g.op(node.op, *node.inputs[:2], **node.attrs), per_channel)
