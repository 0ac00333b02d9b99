"""Fused attention.

A tile takes a few queries as the lanes of its vectors, and works on the transposed problem: scores = K Q', then
out' = V' P. Keys and values are then read where they lie, the softmax needs no step across lanes, and only one column
block of the score matrix ever exists.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div, product
from trunkline.providers.cpu.jit import F32, Pointer, Val
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.functions import exp_of_nonpositive
from trunkline.providers.cpu.kernels.lone_query import FEW, attend_singly
from trunkline.providers.cpu.kernels.register_tile import ROWS, accumulate
from trunkline.providers.cpu.kernels.transpose import columns_from_rows, rows_from_columns
from trunkline.providers.strided import View

_KEY_BLOCK = 64
"""The values of this many keys stay in the nearest cache while every strip of features reads them."""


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
    width = _width(k)
    grid = batches, heads, ceil_div(queries, width)
    each, k.tiles = k.tiling(blocks, 2, product(grid), keys * (o.key.shape[3] + o.value.shape[3] + 16))
    with k.grid(*k.share(k.tile, each, product(grid)), [k.size(size) for size in grid]) as (_, (batch, head, group)):
        start, query_count, key_count = k.const(0), k.size(queries), k.size(keys)
        if offsets:
            start = k.pointer(offsets)[batch]
            query_count = key_count = k.pointer(offsets)[batch + 1] - start
        first = group * width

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
            _attend(k, o, origin, (query_count - first).at_most(width), key_count, keys)


def _width(k: Kernel) -> int:
    return max(2 * k.target.lanes, k.target.lanes * k.target.registers // 8 if k.target.lanes < 8 else 0)


def _attend(k: Kernel, o: Operands, origin: Callable[..., Pointer], queries: Val, keys: Val, most_keys: Dim) -> None:
    """One block of at most a vector of queries."""
    width, depth, features = _width(k), o.key.shape[3], o.value.shape[3]
    packed, scores, result = (k.scratch(F32, rows * width) for rows in (depth, most_keys, features))
    columns_from_rows(k, origin(o.query, 2, None), o.query.strides[2], queries, depth, packed, width)
    greatest = _score(k, o, origin, packed, queries, keys, scores)

    with k.loop(0, k.size(features)) as feature:
        result[feature * width] = k.const(0.0, F32, width)
    total, values, step = k.variable(0.0, F32, width), origin(o.value, None, 2), k.size(o.value.strides[2])
    with k.loop(0, keys, _KEY_BLOCK) as first:
        count, weights = (keys - first).at_most(_KEY_BLOCK), scores + first * width
        with k.loop(0, count) as key:
            weights[key * width] = weight = exp_of_nonpositive((weights + key * width).load(width) - greatest)
            total.value += weight
        for top, rows in _strips(k, features):
            lines = [result + (top + row) * width for row in range(rows)]
            sums = [k.variable(line.load(width)) for line in lines]
            accumulate(k, sums, [values + first * step + top + row for row in range(rows)], step, weights, count)
            for line, weighted in zip(lines, sums):
                line.store(weighted.value)
    inverse = 1.0 / total.value
    with k.loop(0, k.size(features)) as feature:
        average = (result + feature * width).load(width) * inverse
        result[feature * width] = inverse.differs(inverse).select(0.0, average) if o.zero_nan else average
    rows_from_columns(k, result, width, origin(o.out, 2, None), o.out.strides[2], queries, features)


def _score(
    k: Kernel, o: Operands, origin: Callable[..., Pointer], packed: Pointer, queries: Val, keys: Val, scores: Pointer
) -> Val:
    """Fills `scores` [key, query], and returns each query's greatest."""
    width, start, stride = _width(k), origin(o.key, None, 2), k.size(o.key.strides[2])
    factor, bias = (view and _per_key(k, view, origin(view, 2, 3), queries, width) for view in (o.factor, o.bias))
    greatest = k.variable(-math.inf, F32, width)
    with k.loop(0, keys, ROWS) as top:
        indices = [(top + row).at_most(keys - 1) for row in range(ROWS)]  # the last strip repeats the last key
        sums = [k.variable(0.0, F32, width) for _ in indices]
        accumulate(k, sums, [start + key * stride for key in indices], 1, packed, k.size(o.key.shape[3]))
        for key, dot in zip(indices, sums):
            score = dot.value * o.scale * factor(key) if factor else dot.value * o.scale
            scores[key * width] = score = score + bias(key) if bias else score
            greatest.value = greatest.value.at_least(score)
    return greatest.value


def _strips(k: Kernel, features: Dim) -> Iterator[tuple[Val, int]]:
    """Strips of six rows, and of four for what is left over: fewer would wait on their own sums."""
    fours = next((n for n in range(3) if isinstance(features, int) and (features - 4 * n) % ROWS == 0), 0)
    if not isinstance(features, int) or not fours or features < 4 * fours:
        yield from k.spans(0, k.size(features), features, ROWS)
        return
    for start, stop, rows in ((0, features - 4 * fours, ROWS), (features - 4 * fours, features, 4)):
        with k.loop(start, stop, rows) as top:
            yield top, rows


def _per_key(k: Kernel, view: View, start: Pointer, queries: Val, width: int) -> Callable[[Val], Val]:
    """A mask's values for one key and all the tile's queries."""
    if view.strides[2] == 0:
        stride = k.stride(view.strides[3])
        return lambda key: start[key * stride]
    columns = k.scratch(F32, view.shape[3] * width)
    columns_from_rows(k, start, view.strides[2], queries, view.shape[3], columns, width)
    return lambda key: (columns + key * width).load(width)
