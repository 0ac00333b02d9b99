"""Attention one query at a time, as in each step of decoding. With no queries to fill them, lanes hold features."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from trunkline.graph import Dim
from trunkline.providers.cpu.jit import F32, Pointer, Val
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels.elements import fold
from trunkline.providers.cpu.kernels.functions import exp_of_nonpositive

if TYPE_CHECKING:
    from trunkline.providers.cpu.kernels.attention import Operands

FEW = 4
"""Up to this many queries go quicker one by one than as the lanes of a mostly empty vector."""

_VECTORS = 8
_ROWS_AHEAD = 16


def attend_singly(k: Kernel, o: "Operands", origin: Callable[..., Pointer], queries: Val, keys: Val) -> None:
    """`origin` finds the tile's first query and key in a view, given the axes that count them."""
    scores = k.scratch(F32, o.key.shape[2] + k.target.lanes)
    with k.loop(0, queries) as query:
        greatest = k.variable(-math.inf, F32)
        asked, answer = (origin(view, 2, None) + query * k.stride(view.strides[2]) for view in (o.query, o.out))
        key_rows, key_step = origin(o.key, None, 2), k.stride(o.key.strides[2])
        with k.loop(0, keys) as key:
            score = _dot(k, asked, key_rows + key * key_step, key_step, o.key.shape[3]) * o.scale
            for mask, combine in ((o.factor, Val.__mul__), (o.bias, Val.__add__)):
                if mask:
                    place = k.dot([query, key], [k.stride(stride) for stride in mask.strides[2:]])
                    score = combine(score, origin(mask, 2, 3)[place])
            scores[key], greatest.value = score, greatest.value.at_least(score)
        inverse = 1.0 / _exponentiate(k, scores, keys, greatest.value)

        value_rows, value_step, features = origin(o.value, None, 2), k.stride(o.value.strides[2]), o.value.shape[3]
        for column, width in k.spans(0, k.size(features), features, _VECTORS * k.target.lanes):
            total = k.variable(0.0, F32, width)
            with k.loop(0, keys) as key:
                row = _streamed(value_rows + key * value_step + column, value_step, width)
                total.value = scores[key].fma(row, total.value)
            average = total.value * inverse
            answer[column] = inverse.differs(inverse).select(0.0, average) if o.zero_nan else average


def _dot(k: Kernel, query: Pointer, row: Pointer, row_step: Val | int, depth: Dim) -> Val:
    total = k.variable(0.0, F32)
    for column, width in k.spans(0, k.size(depth), depth, _VECTORS * k.target.lanes):
        total.value += fold(_streamed(row + column, row_step, width) * (query + column).load(width), Val.__add__)
    return total.value


def _exponentiate(k: Kernel, scores: Pointer, count: Val, greatest: Val) -> Val:
    """Turns scores into weights, in place, and returns their sum. `scores` has a vector of slack."""
    lanes = k.target.lanes
    scores[count] = k.const(-math.inf, F32, lanes)
    total = k.variable(0.0, F32, lanes)
    with k.loop(0, count, lanes) as key:
        scores[key] = weights = exp_of_nonpositive((scores + key).load(lanes) - greatest)
        total.value += weights
    return fold(total.value, Val.__add__)


def _streamed(row: Pointer, row_step: Val | int, width: int) -> Val:
    """Each row is read once, so the time goes to waiting for memory."""
    (row + row_step * _ROWS_AHEAD).prefetch_all(width)
    return row.load(width)
