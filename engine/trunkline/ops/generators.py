"""Operators that make a tensor from a few numbers."""

import math
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node, Type, Unknown, facts
from trunkline.graph.dims import ceil_div
from trunkline.graph.facts import ShapeError
from trunkline.graph.tensors import dtype_of
from trunkline.ops import limits, rules
from trunkline.ops.registry import AxisMap, op
from trunkline.ops.rules import integers, normal_axis, scalar, widened

Array = np.ndarray


def fill_value(value: Array | None) -> Array:
    """ConstantOfShape's `value` attribute, as a scalar."""
    return np.zeros((), np.float32) if value is None else value.reshape(())


def _constant_of_shape_type(node: Node) -> Type:
    dtype = fill_value(node.attrs["value"]).dtype
    try:
        return Type(dtype, tuple(integers(node.input(0))))
    except Unknown:
        return Type(dtype, rules.fresh_shape(node.input(0).size))


@op("ConstantOfShape", shape=_constant_of_shape_type, axes=lambda node: [None])
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    fill = fill_value(value)
    return np.full(limits.check_tensor(integers(shape), fill.dtype), fill, fill.dtype, like=shape)


def _range_length(start: Any, limit: Any, delta: Any) -> Dim:
    if delta == 0:
        raise ShapeError("delta is 0")
    span = limit - start
    if isinstance(span, float):
        if not math.isfinite(span / delta):
            raise ShapeError(f"the range from {start} to {limit} by {delta} has no end")
        return max(math.ceil(span / delta), 0)
    span, stride = (span, delta) if rules.at_least(delta, 1) else (-span, -int(delta))
    if rules.at_least(span, 0):
        return ceil_div(span, stride)
    if rules.at_least(0, span):
        return 0
    raise Unknown


def _range_type(node: Node) -> Type:
    dtype = rules.common_dtype(node.operands)
    try:
        numbers = [scalar(node.input(position)) for position in range(3)]
        return Type(dtype, (_range_length(*(numbers if dtype.kind in "iu" else map(float, numbers))),))
    except Unknown:
        return Type(dtype, (facts.fresh(),))


def _range_content(node: Node) -> Array:
    start, _, delta = map(scalar, node.operands)
    return np.array([start + delta * step for step in range(node.output.shape[0])], object)


@op("Range", shape=_range_type, content=_range_content)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    dtype = rules.common_dtype((start, limit, delta))
    first, last, step = (scalar(widened(x)) for x in (start, limit, delta))
    wide = np.int64 if dtype.kind in "iu" else np.float64
    (length,) = limits.check_tensor([int(_range_length(first, last, step))], wide)
    values: Array = np.arange(length, dtype=wide, like=start)
    values *= step
    values += first
    return values.astype(dtype, copy=False)


def retyped_like_input(node: Node) -> Type:
    x, dtype = node.input(0), node.attrs["dtype"]
    return Type(x.dtype if dtype is None else dtype_of(dtype), x.shape)


@op("EyeLike", shape=retyped_like_input)
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise ValueError(f"the input has {x.ndim} axes, not 2")
    return np.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else dtype_of(dtype), like=x)


def _one_hot_type(node: Node) -> Type:
    shape, axis = node.input(0).shape, normal_axis(node.attrs["axis"], node.input(0).rank + 1)
    try:
        depth = scalar(node.input(1))
    except Unknown:
        depth = facts.fresh()
    return Type(node.input(2).dtype, (*shape[:axis], int(depth) if isinstance(depth, float) else depth, *shape[axis:]))


def _one_hot_axes(node: Node) -> list[AxisMap | None]:
    new = normal_axis(node.attrs["axis"], node.output.rank)
    return [tuple(axis for axis in range(node.output.rank) if axis != new), None, (None,) * node.input(2).rank]


@op("OneHot", shape=_one_hot_type, axes=_one_hot_axes)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    classes, axis = int(scalar(depth)), normal_axis(axis, indices.ndim + 1)
    if classes < 1 or values.shape != (2,):
        raise ValueError(f"depth {classes} must be positive, and values (shape {list(values.shape)}) a pair")
    shape = limits.check_tensor((*indices.shape[:axis], classes, *indices.shape[axis:]), values.dtype)
    result = np.empty_like(values, shape=shape)
    result[...] = values[:1].reshape(())
    chosen = np.expand_dims(indices.astype(np.int64), axis)
    inside = (chosen >= -classes) & (chosen < classes)
    np.put_along_axis(result, np.where(inside, chosen, 0), values[inside.astype(np.intp)], axis)
    return result
