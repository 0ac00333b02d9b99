"""Operators that cut tensors apart and put them together."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from trunkline.graph import Dim, Node, Type, Unknown, Value, facts
from trunkline.graph.dims import ceil_div
from trunkline.graph.facts import ShapeError
from trunkline.ops import limits, rules
from trunkline.ops.builder import Builder
from trunkline.ops.registry import INTERNAL, AxisMap, lowering, op
from trunkline.ops.rules import HUGE, at_least, integers, normal_axes, normal_axis

Array = np.ndarray
_BEYOND_ANY_SIZE = 2**62
_TO_THE_END = (2**31 - 1, 2**63 - 1)


class SliceRange(NamedTuple):
    """The positions `start + step * i` for `i` below `length`. All lie inside the axis."""

    start: Dim
    length: Dim
    step: int


def _smaller(likely: Dim, other: Dim) -> Dim:
    if at_least(other, likely):
        return likely
    if at_least(likely, other):
        return other
    raise Unknown


def _clamped(index: Dim, size: Dim, low: int, high: Dim) -> Dim:
    """A position counted from the front and held within [low, high]. It is guessed to fit, unless it is huge."""
    if isinstance(index, int):
        if abs(index) >= _BEYOND_ANY_SIZE or (abs(index) >= HUGE and at_least(abs(index), size + 1)):
            return high if index > 0 else low
        from_the_back = index < 0
    else:
        from_the_back = facts.proven_at_least(0, index)
        if not (at_least(-1, index) if from_the_back else at_least(index, 0)):
            raise Unknown
    return -_smaller(-(index + size), -low) if from_the_back else _smaller(index, high)


def _range(size: Dim, start: Dim, end: Dim, step: int) -> SliceRange:
    if step == 0:
        raise ShapeError("a step is 0")
    if size == 0:
        return SliceRange(0, 0, step)
    if step > 0:
        first = _clamped(start, size, 0, size)
        span = _clamped(end, size, 0, size) - first
    elif at_least(size, 1):
        first = _clamped(start, size, 0, size - 1)
        # ONNX Runtime reads the largest integer as "to the end" in either direction.
        span = first - (-1 if end in _TO_THE_END else _clamped(end, size, -1, size - 1))
    else:
        raise Unknown
    return SliceRange(first, ceil_div(-_smaller(-span, 0), abs(step)), step)


def _sliced_axes(rank: int, starts: Any, axes: Any) -> list[int]:
    return normal_axes(range(int(starts.size)) if axes is None else integers(axes), rank)


def _bounds(rank: int, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> dict[int, tuple[Dim, Dim, int]]:
    sliced = _sliced_axes(rank, starts, axes)
    strides = [1] * len(sliced) if steps is None else [int(step) for step in integers(steps)]
    columns = (integers(starts), integers(ends), strides)
    if any(len(column) != len(sliced) for column in columns):
        raise ShapeError("starts, ends, axes and steps differ in length")
    return dict(zip(sliced, zip(*columns)))


def slice_ranges(node: Node) -> dict[int, SliceRange]:
    """What a Slice reads along each axis that it names. Raises `Unknown` if the data decides."""
    shape = node.input(0).shape
    return {axis: _range(shape[axis], *bounds) for axis, bounds in _bounds(len(shape), *node.inputs[1:]).items()}


def _slice_type(node: Node) -> Type:
    x = node.input(0)
    try:
        lengths = {axis: positions.length for axis, positions in slice_ranges(node).items()}
    except Unknown:
        try:
            sliced: Sequence[int] = _sliced_axes(x.rank, node.input(1), node.optional(3))
        except Unknown:
            sliced = range(x.rank)
        lengths = {axis: facts.fresh() for axis in sliced}
    return Type(x.dtype, tuple(lengths.get(axis, size) for axis, size in enumerate(x.shape)))


def _slice_axes(node: Node) -> list[AxisMap | None]:
    shape = node.input(0).shape
    cut = (axis for axis, positions in slice_ranges(node).items() if positions != (0, shape[axis], 1))
    return rules.first_input_only(node, rules.all_but(len(shape), *cut))


@op("Slice", since=10, shape=_slice_type, content=rules.moved_content, axes=_slice_axes)
def slice_(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    index = [slice(None)] * x.ndim
    for axis, bounds in _bounds(x.ndim, starts, ends, axes, steps).items():
        start, length, step = _range(x.shape[axis], *bounds)
        stop = start + length * step
        index[axis] = slice(start, stop if stop >= 0 else None, step)
    return x[tuple(index)]


@lowering("Slice", until=9)
def slice_by_attributes(
    b: Builder, x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Value:
    return b.op("Slice", x, starts, ends, axes)


@lowering("Split")
def split_(
    b: Builder,
    x: Value,
    sizes: Value | None = None,
    *,
    outputs: int,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
) -> list[Value]:
    axis = normal_axis(axis, x.rank)
    size = b.op("Shape", x, start=axis, end=axis + 1)
    sizes = sizes or (b.constant(split, np.int64) if split else None)
    if sizes and sizes.size != 0:
        if (count := int(sizes.size)) < outputs:
            raise ShapeError(f"{outputs} outputs need as many sizes, not {count}")
        limits.check_iterations(count, "the number of parts")
        sizes = b.op("PartSizes", sizes, domain=INTERNAL)
        lengths = [b.op("Slice", sizes, [part], [part + 1]) for part in range(count)]
    elif num_outputs is None:
        lengths = [b.op("Div", size, [outputs])] * outputs
    else:
        limits.check_iterations(num_outputs, "num_outputs")
        longest = b.op("Div", b.op("Add", size, [num_outputs - 1]), [num_outputs])
        lengths = [longest] * (num_outputs - 1) + [b.op("Sub", size, b.op("Mul", longest, [num_outputs - 1]))]
    bounds = [b.constant([0], np.int64)]
    for length in lengths:
        bounds.append(b.op("Add", bounds[-1], length))
    x = _with_size_checked(b, x, axis, bounds[-1])
    return [b.op("Slice", x, start, end, [axis]) for start, end in pairwise(bounds[: outputs + 1])]


def _part_sizes_content(node: Node) -> Array:
    if not all(at_least(size, 0) for size in integers(node.input(0))):
        raise Unknown
    return node.input(0).content


@op("PartSizes", domain=INTERNAL, shape=rules.like_input, content=_part_sizes_content)
def part_sizes(sizes: Array) -> Array:
    if min(integers(sizes)) < 0:
        raise ValueError(f"the sizes of the parts must not be negative: {sizes.tolist()}")
    return sizes


def _with_size_checked(b: Builder, x: Value, axis: int, size: Value) -> Value:
    """Slices clamp where Split must fail, so a size that is not known yet goes through a Reshape that checks it."""
    if size.weight and isinstance(x.shape[axis], int):
        facts.require_equal(x.shape[axis], size.array.item(), "the axis and the sum of its parts differ")
        return x
    if size.type.content is not None and size.content.item() == x.shape[axis]:
        return x
    return b.op("Reshape", x, b.op("Concat", [0] * axis, size, [0] * (x.rank - axis - 1), axis=0))


def _joined(shapes: Sequence[Sequence[Dim]], axis: int) -> tuple[Any, ...]:
    """As in ONNX Runtime, an input that adds nothing along the axis may have any other sizes."""
    if len({len(shape) for shape in shapes}) > 1:
        raise ShapeError(f"the inputs differ in rank: {[list(shape) for shape in shapes]}")
    axis = normal_axis(axis, len(shapes[0]))
    if (total := sum(shape[axis] for shape in shapes)) == 0:
        return tuple(shapes[0])
    filled = [shape for shape in shapes if at_least(shape[axis], 1)]

    def shared_size(position: int) -> Dim:
        size, *others = dict.fromkeys(shape[position] for shape in filled or shapes)
        if others and not filled:
            return facts.fresh()
        for other in others:
            size = facts.require_equal(size, other, f"the inputs differ on axis {position}")
        return size

    return tuple(total if position == axis else shared_size(position) for position in range(len(shapes[0])))


def _concat_type(node: Node) -> Type:
    return Type(rules.common_dtype(node.operands), _joined([x.shape for x in node.operands], node.attrs["axis"]))


def _concat_content(node: Node) -> Array:
    return concat(*(x.content for x in node.operands), axis=node.attrs["axis"])


def _concat_axes(node: Node) -> list[AxisMap]:
    rank = node.output.rank
    axis = normal_axis(node.attrs["axis"], rank)
    return [rules.all_but(rank, axis)] * len(node.inputs)


@op("Concat", shape=_concat_type, content=_concat_content, axes=_concat_axes)
def concat(*parts: Array, axis: int) -> Array:
    limits.check_tensor(_joined([part.shape for part in parts], axis), rules.common_dtype(parts))
    return np.concatenate([part for part in parts if part.shape[axis]] or parts[:1], axis)


def _tiled(shape: Sequence[Dim], repeats: Sequence[Dim]) -> tuple[Any, ...]:
    if len(repeats) != len(shape) or any(isinstance(count, int) and count < 0 for count in repeats):
        raise ShapeError(f"repeats {repeats} must give a count, not negative, for each of {len(shape)} axes")
    return tuple(size * count for size, count in zip(shape, repeats))


def _tile_type(node: Node) -> Type:
    x = node.input(0)
    try:
        return Type(x.dtype, _tiled(x.shape, integers(node.input(1))))
    except Unknown:
        return Type(x.dtype, rules.fresh_shape(x.rank))


def _tile_axes(node: Node) -> list[AxisMap | None]:
    shape, repeats = node.input(0).shape, integers(node.input(1))
    return [tuple(axis if 1 in (shape[axis], count) else None for axis, count in enumerate(repeats)), None]


@op("Tile", shape=_tile_type, content=rules.moved_content, axes=_tile_axes)
def tile(x: Array, repeats: Array) -> Array:
    shape = limits.check_tensor(_tiled(x.shape, integers(repeats)), x.dtype)
    return np.zeros_like(x, shape=shape) if 0 in shape else np.tile(x, integers(repeats))
