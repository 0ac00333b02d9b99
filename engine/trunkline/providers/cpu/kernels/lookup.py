"""Kernels whose elements come from positions that are computed or read, over views of any layout."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div, evaluator, product
from trunkline.providers import Sizes
from trunkline.providers.cpu.jit import I64, Pointer, Val
from trunkline.providers.cpu.jit.values import vector_of
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.elements import OPERATIONS, fold
from trunkline.providers.lowering import out_of_range
from trunkline.providers.strided import Axis, View, merged

_CHUNK = 1024


class Lanes(NamedTuple):
    """A vector's worth of one view."""

    start: Pointer
    stride: Val | int
    width: int

    def load(self, offset: Val | int = 0) -> Val:
        """`offset` may differ from lane to lane."""
        if isinstance(offset, int) or offset.lanes == 1:
            return (self.start + offset).load(self.width, self.stride)
        return self.start.gather(offset + lane_numbers(offset, self.width) * self.stride)

    def store(self, value: Val, offset: Val | int = 0) -> None:
        (self.start + offset).store(value.splat(self.width), self.stride)


class Lookup(NamedTuple):
    """Indices along one axis of the data."""

    indices: View
    axis: int
    size: Dim
    stride: Dim


def lane_numbers(like: Val, count: int) -> Val:
    return vector_of([like.like(lane) for lane in range(count)])


def walk(k: Kernel, views: Sequence[View], cost: Dim = 1) -> Iterator[list[Lanes]]:
    """Tiles views of one shape, in the first's memory order, and emits the caller's loop body for their vectors."""
    *outer, inner = merged(views[0].order, views) or [Axis(1, (0,) * len(views))]
    grid = [*(axis.size for axis in outer), ceil_div(inner.size, _CHUNK)]
    each, k.tiles = k.tiling(_tiling, 2, product(grid), inner.size, cost)
    with k.grid(*k.share(k.tile, each, product(grid)), [k.size(size) for size in grid]) as (_, (*row, chunk)):
        yield from _along(k, views, outer, row, inner, k.share(chunk, _CHUNK, inner.size), 2 * k.target.lanes)


def _along(
    k: Kernel,
    views: Sequence[View],
    outer: Sequence[Axis],
    row: Sequence[Val],
    inner: Axis,
    span: tuple[Val | int, Val],
    widest: int,
) -> Iterator[list[Lanes]]:
    steps = [k.stride(stride) for stride in inner.strides]
    starts = [
        k.pointer(view) + k.dot(row, [k.stride(axis.strides[position]) for axis in outer])
        for position, view in enumerate(views)
    ]
    for index, lanes in k.spans(*span, inner.size, widest):
        yield [Lanes(start + index * step, step, lanes) for start, step in zip(starts, steps)]


def _tiling(threads: int, chunks: int, length: int, cost: int) -> tuple[int, int]:
    return blocks(threads, chunks, min(length, _CHUNK) * cost + 4)


def pick(k: Kernel, data: View, lookups: Sequence[Lookup], out: View) -> None:
    """All views have the shape of `out`; `data` is where each element would be if all of its indices were 0."""
    for target, source, *columns in walk(k, [out, data, *(lookup.indices for lookup in lookups)], len(lookups)):
        target.store(source.load(_offset(k, lookups, columns)))


def scatter(k: Kernel, data: View, lookups: Sequence[Lookup], updates: View, combine: str | None) -> None:
    """The reverse of `pick`. Indices may repeat, so it is one tile, and vectors only run where indices are alike."""
    views = [updates, data, *(lookup.indices for lookup in lookups)]
    *outer, inner = merged(range(updates.rank), views) or [Axis(1, (0,) * len(views))]
    widest = 2 * k.target.lanes if all(stride == 0 for stride in inner.strides[2:]) else 1
    with k.grid(0, k.size(product(axis.size for axis in outer)), [k.size(axis.size) for axis in outer]) as (_, row):
        for update, target, *columns in _along(k, views, outer, row, inner, (0, k.size(inner.size)), widest):
            offset, value = _offset(k, lookups, columns), update.load()
            target.store(OPERATIONS[combine](target.load(offset), value) if combine else value, offset)


def _offset(k: Kernel, lookups: Sequence[Lookup], columns: Sequence[Lanes]) -> Val:
    k.explain = partial(outside_of, [(lookup.size, lookup.axis) for lookup in lookups])
    offset = k.const(0)
    for lookup, column in zip(lookups, columns):
        index, size = column.load().to(I64), k.size(lookup.size)
        outside = (index >= size) | (index < -size)
        with k.when(outside if index.lanes == 1 else outside.bitmask().differs(0)):
            k.leave(fold(outside.select(index, 0), lambda a, b: a.differs(0).select(a, b)))
        offset += (index < 0).select(index + size, index) * k.stride(lookup.stride)
    return offset


def outside_of(bounds: Sequence[tuple[Dim, int]], index: int, sizes: Sizes) -> str:
    """A kernel reports only the index, so this names every axis, of those given with their sizes, that it may be on."""
    actual = zip(evaluator([size for size, _ in bounds])(sizes), (axis for _, axis in bounds))
    return ", or ".join(out_of_range(index, size, axis) for size, axis in actual if not -size <= index < size)


def running_total(k: Kernel, x: View, axis: int, exclusive: bool, multiplies: bool, out: View) -> None:
    length, first = x.shape[axis], [view.sliced(axis, 0, 1) for view in (out, x)]
    for target, source in walk(k, first, length):
        total = k.variable(
            1 if multiplies else -0.0 if x.dtype.kind == "f" and not exclusive else 0, x.dtype, target.width
        )
        with k.loop(0, k.size(length)) as step:
            before, term = total.value, source.load(step * k.stride(x.strides[axis]))
            total.value = before * term if multiplies else before + term
            target.store(before if exclusive else total.value, step * k.stride(out.strides[axis]))


def count(k: Kernel, start: Dim, step: Dim, out: View) -> None:
    each, k.tiles = k.tiling(blocks, 2, out.shape[0], 1)
    with k.loop(*k.share(k.tile, each, out.shape[0])) as index:
        k.pointer(out)[index] = (k.size(start) + index * k.size(step)).to(out.dtype)


def pad(k: Kernel, x: View, before: Sequence[Dim], mode: str, fill: View, out: View) -> None:
    """The last axis is the innermost. Only with a constant `mode` may a margin be negative."""
    *grid, width = out.shape
    each, k.tiles = k.tiling(blocks, 2, product(grid), width + 8)
    sizes, shifts = [k.size(size) for size in x.shape], [k.size(margin) for margin in before]
    read_step, write_step, filler = k.stride(x.strides[-1]), k.stride(out.strides[-1]), k.pointer(fill)[0]
    with k.grid(*k.share(k.tile, each, product(grid)), [k.size(size) for size in grid]) as (_, row):
        places, inside = [index - shift for index, shift in zip(row, shifts)], k.const(0).equals(0)
        for axis, size in enumerate(sizes[:-1]):
            if mode == "constant":
                inside &= (places[axis] >= 0) & (places[axis] < size)
            elif x.shape[axis] != out.shape[axis]:
                places[axis] = _repeated(places[axis], size, mode)
        source = k.pointer(x) + k.dot(places, [k.stride(stride) for stride in x.strides[:-1]])
        target = k.pointer(out) + k.dot(row, [k.stride(stride) for stride in out.strides[:-1]])
        end = inside.select((shifts[-1] + sizes[-1]).at_least(0).at_most(k.size(width)), 0)
        start = shifts[-1].at_least(0).at_most(end)
        # Ranges of any length, which a symbol stands for even where the width is a constant.
        for column, lanes in k.spans(start, end, each, 2 * k.target.lanes):
            value = (source + (column - shifts[-1]) * read_step).load(lanes, read_step)
            (target + column * write_step).store(value.splat(lanes), write_step)
        for first, last in ((k.const(0), start), (end, k.size(width))):
            if mode == "constant":
                for column, lanes in k.spans(first, last, each, k.target.lanes):
                    (target + column * write_step).store(filler.splat(lanes), write_step)
            else:
                with k.loop(first, last) as column:
                    target[column * write_step] = source[_repeated(column - shifts[-1], sizes[-1], mode) * read_step]


def _repeated(place: Val, size: Val, mode: str) -> Val:
    if mode == "edge":
        return place.at_least(0).at_most(size - 1)
    if mode == "wrap":
        return (place % size + size) % size
    period = (2 * size - 2).at_least(1)
    phase = abs(place) % period
    return phase.at_most(period - phase)
