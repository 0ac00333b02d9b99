"""Operators that pick elements by their values."""

import numpy as np

from trunkline.graph import Dim, Node, Type, Unknown, Value, facts
from trunkline.graph.facts import ShapeError
from trunkline.ops import rules
from trunkline.ops.builder import Builder
from trunkline.ops.registry import lowering, op
from trunkline.ops.rules import INT64, normal_axis, widened

Array = np.ndarray


def _top_k_types(node: Node) -> list[Type]:
    x = node.input(0)
    axis = normal_axis(node.attrs["axis"], x.rank)
    try:
        k = rules.scalar(node.input(1))
        facts.require_at_least(x.shape[axis], k, f"k is {k}, but the axis has size {x.shape[axis]}")
    except Unknown:
        k = facts.fresh()
    return [Type(dtype, rules.with_size(x.shape, axis, k)) for dtype in (x.dtype, INT64)]


def _smallest(keys: Array, k: int) -> Array:
    """The positions of each row's `k` smallest keys, in order, with ties going to the lower position."""
    if k == 1:
        return keys.argmin(axis=-1, keepdims=True)
    if not 0 < 4 * k < keys.shape[-1]:
        return np.argsort(keys, axis=-1, kind="stable")[..., :k]
    last = np.partition(keys, k - 1, axis=-1)[..., k - 1 : k]
    chosen = keys <= last
    if np.count_nonzero(chosen) > last.size * k:
        tied = keys == last
        chosen &= ~tied | (tied.cumsum(axis=-1) <= k - (keys < last).sum(axis=-1, keepdims=True))
    positions = (np.flatnonzero(chosen) % keys.shape[-1]).reshape(*keys.shape[:-1], k)
    return np.take_along_axis(positions, np.argsort(np.take_along_axis(keys, positions, -1), kind="stable"), -1)


@op("TopK", since=10, shape=_top_k_types, axes=rules.mixes_along_axis)
def top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    axis, count = normal_axis(axis, x.ndim), rules.scalar(k)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, but the axis has size {x.shape[axis]}")
    keys = widened(np.moveaxis(x, axis, -1))
    if keys.dtype.kind == "f":
        keys = np.fmin(keys, np.inf)  # NaN ranks with infinity
    if largest:
        keys = -keys if keys.dtype.kind == "f" else ~keys
    positions = np.moveaxis(_smallest(keys, count), -1, axis).astype(np.int64, copy=False)
    return np.take_along_axis(x, positions, axis), positions


@lowering("TopK", until=9)
def top_k_by_attribute(b: Builder, x: Value, *, k: int, axis: int = -1) -> list[Value]:
    return b.multi("TopK", 2, x, [k], axis=axis)


def _selected_along(x: Value, axis: int | None, count: Dim) -> Type:
    return Type(x.dtype, (count,) if axis is None else rules.with_size(x.shape, normal_axis(axis, x.rank), count))


def _unique_types(node: Node) -> list[Type]:
    x, axis, count = node.input(0), node.attrs["axis"], facts.fresh()
    candidates = x.size if axis is None else x.shape[normal_axis(axis, x.rank)]
    return [_selected_along(x, axis, count), *(Type(INT64, (size,)) for size in (count, candidates, count))]


@op("Unique", shape=_unique_types)
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    keys = widened(x)
    if axis is None:
        x = x.reshape(-1)
    else:
        axis = normal_axis(axis, x.ndim)
        keys = np.unique(keys, return_inverse=True)[1].reshape(x.shape)  # NumPy compares slices only of plain numbers
    _, first, inverse, counts = np.unique(keys, True, True, True, axis)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return np.take(x, first, axis or 0), *(part.reshape(-1).astype(np.int64) for part in (first, inverse, counts))


@op("NonZero", shape=lambda node: Type(INT64, (max(node.input(0).rank, 1), facts.fresh())))
def non_zero(x: Array) -> Array:
    """A scalar counts as a vector of one, as in ONNX Runtime."""
    return np.stack(np.nonzero(np.atleast_1d(x).astype(bool))).astype(np.int64, copy=False)


@op("Compress", shape=lambda node: _selected_along(node.input(0), node.attrs["axis"], facts.fresh()))
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.dtype != bool:
        raise ShapeError(f"the condition must be bool, not {condition.dtype}")
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normal_axis(axis, x.ndim))
    return np.take(x, np.flatnonzero(condition.reshape(-1)[: x.shape[axis]]), axis)
