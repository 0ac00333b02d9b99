"""Fused attention.

A tile takes a few queries as the lanes of its vectors, and works on the transposed problem: scores = K Q', then
out' = V' P. Keys and values are then read where they lie, and the softmax needs no step across lanes. It is updated
for one block of keys after another, so only that block of the score matrix ever exists.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div, product
from trunkline.providers.cpu.jit import F32, Pointer, Val
from trunkline.providers.cpu.jit.values import joined
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.functions import exp_of_nonpositive
from trunkline.providers.cpu.kernels.lone_query import FEW, attend_singly
from trunkline.providers.cpu.kernels.register_tile import ROWS, accumulate
from trunkline.providers.cpu.kernels.transpose import columns_from_rows, rows_from_columns
from trunkline.providers.strided import View

_KEY_BLOCK = 96
_MOST_GROUPS = 8
_CACHED_COST = 40_000
"""Below this, a head's keys and values stay in the cache from one group to the next."""
_GREATEST_CHUNK_COST = 1_300_000


@dataclass(frozen=True)
class Operands:
    """Each is [batch, head, position, feature], but `bias` and `factor` are [batch, head, query, key]."""

    query: View
    key: View
    value: View
    out: View
    bias: View | None
    factor: View | None
    scale: float
    zero_nan: bool


def attention(k: Kernel, o: Operands, offsets: View | None = None, longest: Dim = 0) -> None:
    """With `offsets`, the one batch entry holds sequences end to end, none longer than `longest`."""
    batches, heads, queries, keys = o.out.shape[0], o.out.shape[1], o.out.shape[2], o.key.shape[2]
    if offsets:
        batches, queries, keys = offsets.shape[0] - 1, longest, longest
    group_cost = keys * (o.key.shape[3] + o.value.shape[3] + 16)
    groups, chunks, each, k.tiles = k.tiling(_tiling, 4, batches * heads, ceil_div(queries, _width(k)), group_cost)
    grid, chunk_queries = (batches, heads, chunks), k.size(groups * _width(k))
    with k.grid(*k.share(k.tile, each, product(grid)), [k.size(size) for size in grid]) as (_, (batch, head, chunk)):
        start, query_count, key_count = k.const(0), k.size(queries), k.size(keys)
        if offsets:
            start = k.pointer(offsets)[batch]
            query_count = key_count = k.pointer(offsets)[batch + 1] - start
        first = chunk * chunk_queries

        def origin(view: View, query_axis: int | None, key_axis: int | None) -> Pointer:
            axes = {0: batch, 1: head, query_axis: start + first, key_axis: start}
            at = {axis: index for axis, index in axes.items() if axis is not None}
            return k.pointer(view) + k.dot(list(at.values()), [k.stride(view.strides[axis]) for axis in at])

        is_left = first < query_count
        if queries <= FEW if isinstance(queries, int) else queries != keys:
            with k.when(query_count <= FEW):
                attend_singly(k, o, origin, query_count, key_count)
            is_left = query_count > FEW
        with k.when(is_left):
            _Chunk(k, o, origin, (query_count - first).at_most(chunk_queries), groups).attend(key_count)


def _tiling(threads: int, heads: int, groups: int, group_cost: int) -> tuple[int, int, int, int]:
    """(groups in a chunk, chunks of a head, chunks in a tile, tiles)."""
    wanted = (
        1 if group_cost < _CACHED_COST else min(_GREATEST_CHUNK_COST // group_cost, heads * groups // (8 * threads))
    )
    chunks = -(-groups // min(max(wanted, 1), _MOST_GROUPS))
    together = -(-groups // chunks)
    return together, chunks, *blocks(threads, heads * chunks, together * group_cost)


def _width(k: Kernel) -> int:
    return max(2 * k.target.lanes, k.target.lanes * k.target.registers // 8 if k.target.lanes < 8 else 0)


class _Group(NamedTuple):
    """A vector of queries from `first` on, and what it has gathered from the keys so far. Lanes are queries."""

    first: Val
    size: Val
    queries: Pointer
    greatest: Pointer
    total: Pointer
    """Of the weights, which are relative to the greatest score, as are those in `sums`."""
    sums: Pointer


class _Chunk:
    """Groups of queries that go through the keys together, so that a long sequence is read less often."""

    def __init__(self, k: Kernel, o: Operands, origin: Callable[..., Pointer], queries: Val, most_groups: Dim) -> None:
        self.k, self.o, self.origin, self.count, self.width = k, o, origin, queries, _width(k)
        self.depth, self.features = o.key.shape[3], o.value.shape[3]
        self.states = k.scratch(F32, most_groups * (self.depth + 2 + self.features) * self.width)
        self.scores = k.scratch(F32, (_KEY_BLOCK + ROWS) * self.width)

    def attend(self, keys: Val) -> None:
        for group in self._groups():
            self._begin(group)
        with self.k.loop(0, keys, _KEY_BLOCK) as first:
            count = (keys - first).at_most(_KEY_BLOCK)
            for group in self._groups():
                earlier = group.greatest.load(self.width)
                group.greatest.store(greatest := self._score(group, first, count, earlier))
                fading = exp_of_nonpositive(earlier - greatest)
                group.total.store(group.total.load(self.width).fma(fading, self._weigh(count, greatest)))
                self._add_values(group, first, count, fading)
        for group in self._groups():
            self._end(group)

    def _groups(self) -> Iterator[_Group]:
        k, width = self.k, self.width
        with k.loop(0, self.count, width) as first:
            queries = self.states + first * k.size(self.depth + 2 + self.features)
            rest = queries + k.size(self.depth) * width
            yield _Group(first, (self.count - first).at_most(width), queries, rest, rest + width, rest + 2 * width)

    def _rows(self, view: View, group: _Group) -> Pointer:
        return self.origin(view, 2, None) + group.first * self.k.size(view.strides[2])

    def _begin(self, group: _Group) -> None:
        k, query, width = self.k, self.o.query, self.width
        columns_from_rows(k, self._rows(query, group), query.strides[2], group.size, self.depth, group.queries, width)
        # From minus infinity, a masked key would give NaN.
        group.greatest.store(k.const(np.finfo(np.float32).min, F32, width))
        with k.loop(0, k.size(self.features + 1)) as line:
            group.total[line * width] = k.const(0.0, F32, width)
        with k.loop(0, group.size) as row:
            (self._rows(self.o.out, group) + row * k.size(self.o.out.strides[2])).prefetch_all(
                self.features, to_write=True
            )

    def _score(self, group: _Group, first: Val, count: Val, earlier: Val) -> Val:
        """Fills `scores` [key, query], and returns each query's greatest so far."""
        k, o, width, stride = self.k, self.o, self.width, self.k.size(self.o.key.strides[2])
        factor, bias = (view and self._mask(view, group, first, count) for view in (o.factor, o.bias))
        start, greatest = self.origin(o.key, None, 2) + first * stride, k.variable(earlier)
        depth = k.const(self.depth) if isinstance(self.depth, int) else k.size(self.depth)
        with k.loop(0, count, ROWS) as top:
            indices = [top, *((top + row).at_most(count - 1) for row in range(1, ROWS))]  # the last key may repeat
            sums = [k.variable(0.0, F32, width) for _ in indices]
            accumulate(k, sums, [start + key * stride for key in indices], 1, group.queries, depth)
            for row, (key, dot) in enumerate(zip(indices, sums)):
                score = dot.value * o.scale * factor(key) if factor else dot.value * o.scale
                (self.scores + top * width)[row * width] = score = score + bias(key) if bias else score
                greatest.value = greatest.value.at_least(score)
        return greatest.value

    def _mask(self, view: View, group: _Group, first: Val, count: Val) -> Callable[[Val], Val]:
        """Its values for one key of the block and all the group's queries."""
        k, width, step = self.k, self.width, self.k.stride(view.strides[3])
        start = self.origin(view, 2, 3) + first * step
        if view.strides[2] == 0:
            return lambda key: start[key * step]
        columns, rows = k.scratch(F32, _KEY_BLOCK * width), start + group.first * k.size(view.strides[2])
        columns_from_rows(k, rows, view.strides[2], group.size, count, columns, width)
        return lambda key: (columns + key * width).load(width)

    def _weigh(self, count: Val, greatest: Val) -> Val:
        """Turns scores into weights, and returns their sum. Several keys at once hide the latency."""
        k, width, together = self.k, self.width, max(4 * self.k.target.lanes // self.width, 1)
        self.scores[count * width] = k.const(-math.inf, F32, together * width)
        total, shift = k.variable(0.0, F32, width), joined([greatest] * together)
        with k.loop(0, count * width, together * width) as start:
            self.scores[start] = weights = exp_of_nonpositive((self.scores + start).load(shift.lanes) - shift)
            total.value += reduce(Val.__add__, weights.pieces(width))
        return total.value

    def _add_values(self, group: _Group, first: Val, count: Val, fading: Val) -> None:
        k, width, step = self.k, self.width, self.k.size(self.o.value.strides[2])
        values = self.origin(self.o.value, None, 2) + first * step
        for top, rows in _strips(k, self.features):
            lines = [group.sums + (top + row) * width for row in range(rows)]
            sums = [k.variable(line.load(width) * fading) for line in lines]
            accumulate(k, sums, [values + top + row for row in range(rows)], step, self.scores, count)
            for line, weighted in zip(lines, sums):
                line.store(weighted.value)

    def _end(self, group: _Group) -> None:
        k, out, width, total = self.k, self.o.out, self.width, group.total.load(self.width)
        inverse = 1.0 / total
        with k.loop(0, k.size(self.features)) as feature:
            average = (group.sums + feature * width).load(width) * inverse
            group.sums[feature * width] = (total > 0.0).select(average, 0.0) if self.o.zero_nan else average
        rows_from_columns(k, group.sums, width, self._rows(out, group), out.strides[2], group.size, self.features)


def _strips(k: Kernel, features: Dim) -> Iterator[tuple[Val, int]]:
    """Strips of six rows, and of four for what is left over: fewer would wait on their own sums."""
    fours = next((n for n in range(3) if isinstance(features, int) and (features - 4 * n) % ROWS == 0), 0)
    if not isinstance(features, int) or not fours or features < 4 * fours:
        yield from k.spans(0, k.size(features), features, ROWS)
        return
    for start, stop, rows in ((0, features - 4 * fours, ROWS), (features - 4 * fours, features, 4)):
        with k.loop(start, stop, rows) as top:
            yield top, rows
