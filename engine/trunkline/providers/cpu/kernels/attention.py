"""Fused attention.

A tile takes a few queries as the lanes of its vectors, and works on the transposed problem: scores = K Q', then
out' = V' P. Keys and values are then read where they lie, the softmax needs no step across lanes, and only one column
block of the score matrix ever exists.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div, product
from trunkline.providers.cpu.jit import F32, Pointer, Val
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.functions import exp_of_nonpositive
from trunkline.providers.cpu.kernels.register_tile import ROWS, accumulate
from trunkline.providers.cpu.kernels.transpose import columns_from_rows, rows_from_columns
from trunkline.providers.strided import View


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

        with k.when(first < query_count):
            _attend(k, o, origin, (query_count - first).at_most(width), key_count, keys)


def _width(k: Kernel) -> int:
    return max(2 * k.target.lanes, k.target.lanes * k.target.registers // 8 if k.target.lanes < 8 else 0)


def _attend(k: Kernel, o: Operands, origin: Callable[..., Pointer], queries: Val, keys: Val, most_keys: Dim) -> None:
    """One block of at most a vector of queries."""
    width, depth, features = _width(k), o.key.shape[3], o.value.shape[3]
    packed = k.scratch(F32, depth * width)
    scores = k.scratch(F32, (most_keys + ROWS) * width)
    result = k.scratch(F32, (features + ROWS) * width)
    columns_from_rows(k, origin(o.query, 2, None), o.query.strides[2], queries, depth, packed, width)

    factor, bias = (view and _per_key(k, view, origin(view, 2, 3), queries, width) for view in (o.factor, o.bias))
    greatest = k.variable(-math.inf, F32, width)

    def keep_score(key: Val, dot: Val) -> Val:
        score = dot * o.scale if not factor else dot * o.scale * factor(key)
        score = score + bias(key) if bias else score
        greatest.value = greatest.value.at_least(score)
        return score

    _times_panel(k, origin(o.key, None, 2), o.key.strides[2], keys, ROWS, 1, packed, k.size(depth), scores, keep_score)
    total, shift = k.variable(0.0, F32, width), greatest.value
    with k.loop(0, keys) as key:
        scores[key * width] = weight = exp_of_nonpositive((scores + key * width).load(width) - shift)
        total.value += weight
    inverse = 1.0 / total.value

    def normalise(_: Val, weighted: Val) -> Val:
        return inverse.differs(inverse).select(0.0, weighted * inverse) if o.zero_nan else weighted * inverse

    rows = 4 if isinstance(features, int) and -features % ROWS > features // 12 and features % 4 == 0 else ROWS
    value_step = k.stride(o.value.strides[2])
    _times_panel(k, origin(o.value, None, 2), 1, k.size(features), rows, value_step, scores, keys, result, normalise)
    rows_from_columns(k, result, width, origin(o.out, 2, None), o.out.strides[2], queries, features)


def _times_panel(
    k: Kernel,
    a: Pointer,
    row_stride: Dim,
    count: Val,
    rows: int,
    row_step: Val | int,
    panel: Pointer,
    depth: Val,
    out: Pointer,
    finish: Callable[[Val, Val], Val],
) -> None:
    """out[r, :] = finish(r, a[r, :] @ panel). The last strip repeats its last row, into slack at the end of `out`."""
    width, stride = _width(k), k.stride(row_stride)
    with k.loop(0, count, rows) as top:
        indices = [(top + row).at_most(count - 1) for row in range(rows)]
        sums = [k.variable(0.0, F32, width) for _ in indices]
        accumulate(k, sums, [a + index * stride for index in indices], row_step, panel, depth)
        for row, (index, total) in enumerate(zip(indices, sums)):
            out[(top + row) * width] = finish(index, total.value)


def _per_key(k: Kernel, view: View, start: Pointer, queries: Val, width: int) -> Callable[[Val], Val]:
    """A mask's values for one key and all the tile's queries."""
    if view.strides[2] == 0:
        stride = k.stride(view.strides[3])
        return lambda key: start[key * stride]
    columns = k.scratch(F32, view.shape[3] * width)
    columns_from_rows(k, start, view.strides[2], queries, view.shape[3], columns, width)
    return lambda key: (columns + key * width).load(width)
