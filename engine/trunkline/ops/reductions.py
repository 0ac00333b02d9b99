"""Reductions. Five are primitive; the others are written in terms of them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node, Type, Value, facts
from trunkline.graph.tensors import element_type_of
from trunkline.ops.builder import Builder
from trunkline.ops.registry import AxisMap, lowering, op
from trunkline.ops.rules import normal_axis, widened
from trunkline.ops.widening import widen

Reducer = Callable[[np.ndarray, tuple[int, ...], bool], np.ndarray]


def lowest(dtype: np.dtype) -> Any:
    return False if dtype == bool else np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def highest(dtype: np.dtype) -> Any:
    return True if dtype == bool else np.iinfo(dtype).max if dtype.kind in "iu" else np.inf


def reduced_axes(node: Node) -> tuple[int, ...]:
    """The axes that a Reduce, ArgMax or ArgMin node reduces: sorted, none negative, and perhaps none at all."""
    rank = node.input(0).rank
    if node.op.startswith("Arg"):
        return (normal_axis(node.attrs["axis"], rank),)
    axes = node.optional(1)
    return _axes(axes.array.flat if axes and axes.size != 0 else (), rank, node.attrs["noop_with_empty_axes"])


def _axes(given: Iterable[int], rank: int, noop_with_empty_axes: int) -> tuple[int, ...]:
    axes = sorted({normal_axis(axis, rank) for axis in given})
    return tuple(axes if axes or noop_with_empty_axes else range(rank))


def _reduced_dims(node: Node) -> tuple[Dim, ...]:
    axes, keep = reduced_axes(node), node.attrs["keepdims"]
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(node.input(0).shape) if keep or axis not in axes)


def _reduction_axes(node: Node) -> list[AxisMap | None]:
    axes, rank = reduced_axes(node), node.input(0).rank
    kept = [axis for axis in range(rank) if node.attrs["keepdims"] or axis not in axes]
    return [tuple(None if axis in axes else kept.index(axis) for axis in range(rank)), None][: len(node.inputs)]


def _product_of_sizes(node: Node) -> np.ndarray:
    return np.multiply.reduce(node.input(0).content, reduced_axes(node))


def _mean(x: np.ndarray, axes: tuple[int, ...], keep: bool) -> np.ndarray:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.dtype.kind == "f":
        return x.sum(axes, keepdims=keep) / count
    total = x.sum(axes, keepdims=keep)
    return (total - np.fmod(total, count)) // count  # rounds towards zero, exactly


def _extreme(name: str, identity: Callable[[np.dtype], Any]) -> Reducer:
    def reduce(x: np.ndarray, axes: tuple[int, ...], keep: bool) -> np.ndarray:
        return getattr(x, name)(axes, keepdims=keep, **({} if x.size else {"initial": identity(x.dtype)}))

    return reduce


def _axes_as_attribute(name: str, until: int) -> None:
    @lowering(name, until=until)
    def old(b: Builder, x: Value, *, axes: Sequence[int] = (), keepdims: int = 1) -> Value:
        return b.op(name, x, list(axes) or None, keepdims=keepdims)


def _primitive(name: str, reducer: Reducer, since: int = 18) -> None:
    @op(
        name,
        since=since,
        shape=lambda node: Type(node.input(0).dtype, _reduced_dims(node)),
        axes=_reduction_axes,
        content=_product_of_sizes if name == "ReduceProd" else None,
    )
    def reduce(
        x: np.ndarray, axes: np.ndarray | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> np.ndarray:
        chosen = _axes(() if axes is None else axes.reshape(-1).tolist(), x.ndim, noop_with_empty_axes)
        return reducer(widened(x), chosen, bool(keepdims)).astype(x.dtype, copy=False) if chosen else x

    _axes_as_attribute(name, since - 1)


_primitive("ReduceSum", lambda x, axes, keep: x.sum(axes, keepdims=keep), since=13)
_primitive("ReduceProd", lambda x, axes, keep: x.prod(axes, keepdims=keep))
_primitive("ReduceMean", _mean)
_primitive("ReduceMax", _extreme("max", lowest))
_primitive("ReduceMin", _extreme("min", highest))


def _composite(name: str, before: str | None, after: str | None) -> None:
    @lowering(name, since=18)
    def reduce(b: Builder, x: Value, axes: Value | None = None, **attrs: Any) -> Value:
        y = wide = _as_float(b, x) if after else widen(b, x)
        if before:
            y = b.op("Mul", y, y) if before == "Square" else b.op(before, y)
        y = b.op("ReduceSum", y, axes, **attrs)
        return _restored(b, b.op(after, y) if after else y, wide.dtype, x.dtype)

    _axes_as_attribute(name, 17)


def _restored(b: Builder, y: Value, dtype: np.dtype, original: np.dtype) -> Value:
    """Not `b.cast`: when the axes are not constant, nothing is known of `y` yet."""
    return y if dtype == original else b.op("Cast", y, to=element_type_of(original))


def _as_float(b: Builder, x: Value) -> Value:
    return b.cast(x, np.float64) if x.dtype.kind in "iu" else widen(b, x)


_composite("ReduceL1", "Abs", None)
_composite("ReduceL2", "Square", "Sqrt")
_composite("ReduceLogSum", None, "Log")
_composite("ReduceSumSquare", "Square", None)
_axes_as_attribute("ReduceLogSumExp", 17)


@lowering("ReduceLogSumExp", since=18)
def reduce_log_sum_exp(
    b: Builder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    def reduce(name: str, y: Value, keep: int) -> Value:
        return b.op(name, y, axes, keepdims=keep, noop_with_empty_axes=noop_with_empty_axes)

    y = _as_float(b, x)
    peak = reduce("ReduceMax", y, 1)
    peak = b.op("Where", b.op("IsInf", peak), b.constant(0, y.dtype), peak)
    total = reduce("ReduceSum", b.op("Exp", b.op("Sub", y, peak)), keepdims)
    result = b.op("Add", b.op("Log", total), peak if keepdims else reduce("ReduceMax", peak, 0))
    return _restored(b, result, y.dtype, x.dtype)


def _position_type(node: Node) -> Type:
    facts.require_at_least(node.input(0).shape[reduced_axes(node)[0]], 1, "the axis is empty")
    return Type(np.dtype(np.int64), _reduced_dims(node))


def _position(name: str, find: Callable[..., np.ndarray]) -> None:
    @op(name, shape=_position_type, axes=_reduction_axes)
    def position(x: np.ndarray, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> np.ndarray:
        if not select_last_index:
            return find(widened(x), axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - find(np.flip(widened(x), axis), axis, keepdims=bool(keepdims))


_position("ArgMax", np.argmax)
_position("ArgMin", np.argmin)
