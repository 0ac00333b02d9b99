"""Operators that read a tensor's shape, or view its elements in another one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trunkline.graph import Dim, Expr, Node, Type, Unknown, Value, facts
from trunkline.graph.dims import product
from trunkline.graph.facts import ShapeError
from trunkline.ops import limits, rules
from trunkline.ops.builder import Builder
from trunkline.ops.registry import AxisMap, lowering, op
from trunkline.ops.rules import INT64, at_least, integers, moved_content, normal_axes, reshape_axes

Array = np.ndarray
Shape = Sequence[Any]


@lowering("Identity")
def identity(b: Builder, x: Value) -> Value:
    return x


def _shape_content(node: Node) -> Array:
    return np.array(node.input(0).shape[node.attrs["start"] : node.attrs["end"]], object)


@op("Shape", shape=lambda node: Type(INT64, _shape_content(node).shape), content=_shape_content)
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@op("Size", shape=lambda node: Type(INT64, ()), content=lambda node: np.array(node.input(0).size, object))
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


def _stated_size(old: Shape, axis: int, size: Dim, allowzero: int) -> Dim | None:
    """None for a symbolic size that could turn out to be one of the special values."""
    if size == 0 and not allowzero:
        if axis >= len(old):
            raise ShapeError(f"size 0 at position {axis} copies an axis that shape {list(old)} lacks")
        return old[axis]
    if isinstance(size, Expr):
        return size if size in old[axis : axis + 1] or at_least(size, 0 if allowzero else 1) else None
    if size < -1:
        raise ShapeError(f"size {size} is negative")
    return size


def _remaining_size(old: Shape, others: Shape) -> Dim | None:
    if 0 in others:  # any size would do; this is the one that a batch with rows would get
        old, others = ([size for size in shape if size != 0] for shape in (old, others))
    try:
        return product(old) // product(others) if at_least(product(others), 1) else None
    except Unknown:
        return None


def _reshaped(old: Shape, target: Shape, allowzero: int) -> tuple[Any, ...]:
    new = [_stated_size(old, axis, size, allowzero) for axis, size in enumerate(target)]
    if new.count(-1) > 1:
        raise ShapeError(f"shape {list(target)} has more than one size of -1")
    if -1 in new:
        new[new.index(-1)] = None if None in new else _remaining_size(old, [size for size in new if size != -1])
    if None in new:
        return tuple(facts.fresh() if size is None else size for size in new)
    before, after = product(old), product(size for size in new if size is not None)
    if before != after:
        facts.require_equal(before, after, f"shape {list(old)} cannot become {list(target)}; the element counts differ")
    return tuple(new)


def _reshape_type(node: Node) -> Type:
    x, target = node.input(0), node.input(1)
    try:
        return Type(x.dtype, _reshaped(x.shape, integers(target), node.attrs["allowzero"]))
    except Unknown:
        return Type(x.dtype, rules.fresh_shape(target.size))


@op("Reshape", shape=_reshape_type, content=moved_content, axes=reshape_axes)
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape(_reshaped(x.shape, integers(shape), allowzero))


def _flattened(shape: Shape, axis: int) -> tuple[Any, Any]:
    if not -len(shape) <= axis <= len(shape):
        raise ShapeError(f"axis {axis} is outside [{-len(shape)}, {len(shape)}]")
    return product(shape[:axis]), product(shape[axis:])


def _flatten_type(node: Node) -> Type:
    return Type(node.input(0).dtype, _flattened(node.input(0).shape, node.attrs["axis"]))


@op("Flatten", shape=_flatten_type, content=moved_content, axes=reshape_axes)
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(_flattened(x.shape, axis))


def _squeezed(shape: Shape, axes: Shape) -> tuple[Any, ...]:
    if not axes:
        if not all(isinstance(size, int) or at_least(size, 2) for size in shape):
            raise Unknown
        return tuple(size for size in shape if size != 1)
    dropped = {rules.normal_axis(axis, len(shape)) for axis in axes}
    for axis in dropped:
        facts.require_equal(shape[axis], 1, f"axis {axis} cannot be squeezed, as its size is not 1")
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


def _squeeze_type(node: Node) -> Type:
    x, axes = node.input(0), node.optional(1)
    try:
        return Type(x.dtype, _squeezed(x.shape, integers(axes) if axes else ()))
    except Unknown:
        return Type(x.dtype, None)


@op("Squeeze", since=13, shape=_squeeze_type, content=moved_content, axes=reshape_axes)
def squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.reshape(_squeezed(x.shape, () if axes is None else integers(axes)))


@lowering("Squeeze", until=12)
def squeeze_by_attribute(b: Builder, x: Value, *, axes: Sequence[int] = ()) -> Value:
    return b.op("Squeeze", x, axes or None)


def _unsqueezed(shape: Shape, axes: Shape) -> tuple[Any, ...]:
    rank, sizes = len(shape) + len(axes), iter(shape)
    added = normal_axes(axes, rank)
    return tuple(1 if axis in added else next(sizes) for axis in range(rank))


def _unsqueeze_type(node: Node) -> Type:
    x, axes = node.input(0), node.input(1)
    try:
        return Type(x.dtype, _unsqueezed(x.shape, integers(axes)))
    except Unknown:
        return Type(x.dtype, rules.fresh_shape(x.rank + axes.size))


@op("Unsqueeze", since=13, shape=_unsqueeze_type, content=moved_content, axes=reshape_axes)
def unsqueeze(x: Array, axes: Array) -> Array:
    return x.reshape(_unsqueezed(x.shape, integers(axes)))


@lowering("Unsqueeze", until=12)
def unsqueeze_by_attribute(b: Builder, x: Value, *, axes: Sequence[int]) -> Value:
    return b.op("Unsqueeze", x, axes)


def _order(perm: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    order = tuple(reversed(range(rank)) if perm is None else perm)
    if sorted(order) != list(range(rank)):
        raise ShapeError(f"perm {list(order)} is not an order of {rank} axes")
    return order


def permutation(node: Node) -> tuple[int, ...]:
    """A Transpose's `perm`, which is None in its attributes when the axes are reversed."""
    return _order(node.attrs["perm"], node.input(0).rank)


def _transpose_type(node: Node) -> Type:
    return Type(node.input(0).dtype, tuple(node.input(0).shape[axis] for axis in permutation(node)))


def _transpose_axes(node: Node) -> list[AxisMap]:
    order = permutation(node)
    return [tuple(order.index(axis) for axis in range(len(order)))]


@op("Transpose", shape=_transpose_type, content=moved_content, axes=_transpose_axes)
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(_order(perm, x.ndim))


def _expand_type(node: Node) -> Type:
    x, target = node.input(0), node.input(1)
    try:
        sizes = integers(target)
    except Unknown:
        rank = max(x.rank, int(target.size))
        own = (1,) * (rank - x.rank) + x.shape
        fixed = (isinstance(size, int) and size != 1 for size in own)
        return Type(x.dtype, tuple(size if known else facts.fresh() for size, known in zip(own, fixed)))
    return Type(x.dtype, facts.broadcast(x.shape, sizes))


def _expand_axes(node: Node) -> list[AxisMap | None]:
    return [rules.aligned_right(node.input(0), node.output.rank), None]


@op("Expand", shape=_expand_type, content=moved_content, axes=_expand_axes)
def expand(x: Array, shape: Array) -> Array:
    sizes = integers(shape)
    rank = max(x.ndim, len(sizes))
    own, wanted = ((1,) * (rank - len(dims)) + tuple(dims) for dims in (x.shape, sizes))
    if any(a != b and 1 not in (a, b) for a, b in zip(own, wanted)):
        raise ShapeError(f"shape {list(x.shape)} does not broadcast with {sizes}")
    return np.broadcast_to(x, limits.check_tensor((b if a == 1 else a for a, b in zip(own, wanted)), x.dtype))
