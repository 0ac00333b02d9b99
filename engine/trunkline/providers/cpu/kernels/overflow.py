"""Proves when products of bytes can be summed in 16 bits.

A 16-bit lane meets two bytes of every quad. By the Cauchy-Schwarz inequality, its sum over a chunk of depth is at most
the norm of those activations times the norm of those weights. The weights' side is worked out at load, as limits; the
activations' side is measured in each run. Real activations use little of their range, so nearly all chunks pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from trunkline.providers.cpu.jit import I32, I64, Function, Pointer, Val, integers
from trunkline.providers.cpu.jit.integers import I16
from trunkline.providers.cpu.jit.values import vector_of

QUAD = 4
QUARTERS, QUARTER_QUADS = 4, 4
CHUNK_QUADS = QUARTERS * QUARTER_QUADS
_GREATEST_SUM = 2**15 - 1
_UNIT_BITS = 6
"""Squared norms are counted in 64s, to fit 16 bits."""


class Measure(IntEnum):
    """The int16 lanes of a chunk's measures or limits. The squared norms of its quarters come first."""

    WHOLE = QUARTERS
    PEAK = QUARTERS + 1
    """The greatest activation. The sum of one pair saturates, where later sums only wrap and may come back."""
    LANES = 8


LIMIT_WORDS = Measure.LANES
"""In int32: limits for a zero point of 0, then for any other."""


def limits(even: np.ndarray, odd: np.ndarray) -> np.ndarray:
    """The two weights of each pair are int16 [chunk, quad, lane]. Returns int16 [chunk, 2 * Measure.LANES]."""
    squares, pair_sums = [], []
    for side in (np.maximum, np.minimum):
        first, second = side(even, 0), side(odd, 0)
        pair_sums.append(np.abs(first + second).max((1, 2)))
        pairs = (first * first).view(np.uint16) + (second * second).view(np.uint16)
        squares.append(pairs.reshape(len(even), QUARTERS, QUARTER_QUADS, -1).sum(2, I32))
    positive, negative = (np.concatenate([each, each.sum(1, I32, keepdims=True)], 1) for each in squares)
    result = np.full((len(even), 2, Measure.LANES), 255, I16)
    # With no zero point the activations are never negative, so weights of opposite signs cannot add up.
    greatest = np.stack([np.maximum(positive, negative).max(2), (positive + negative).max(2)], 1)
    result[..., : Measure.PEAK] = np.minimum(_GREATEST_SUM**2 // np.maximum(greatest, 1) >> _UNIT_BITS, 2**15 - 2)
    result[:, 1, Measure.PEAK] = _GREATEST_SUM // np.maximum(np.maximum(*pair_sums), 1)
    return result.reshape(len(even), -1)


def measures(f: Function, origin: Pointer, row_offsets: Pointer, rows: Val, quads: Val, zero_point: Val) -> Val:
    """The greatest of each `Measure` over some rows. What a short chunk lacks exceeds every limit."""
    target, quarter_bytes = replace(f.target, lanes=8), QUAD * QUARTER_QUADS
    whole, by_quarter, peak = f.variable(0, I32, 8), f.variable(0, I32, 8), f.variable(0, I16, quarter_bytes)
    quarters = [origin + (quads * QUAD - quarter_bytes).at_most(q * quarter_bytes) for q in range(QUARTERS)]
    with f.loop(0, (quads >= QUARTER_QUADS).select(rows, 0)) as row:
        squares = []
        for start in quarters:
            levels = (start + row_offsets[row]).load(quarter_bytes).to(I16)
            peak.value, centred = peak.value.at_least(levels), levels - zero_point.to(I16)
            squares.append(integers.pair_sums(target, centred, centred))
        sums = _sums_by_lane(squares)
        by_quarter.value = by_quarter.value.at_least(sums)
        whole.value = whole.value.at_least(_across(sums, (2, 4), Val.__add__))
    quarter_norms, whole_norm = (_across(each.value, (1,), Val.at_least) for each in (by_quarter, whole))
    norms = (quarter_norms.shuffle([0, 2, 4, 6, 8, 8, 8, 8], whole_norm) + (2**_UNIT_BITS - 1)) >> _UNIT_BITS
    found = norms.to(I16).shuffle(
        [0, 1, 2, 3, 4, 8, 8, 8], _across(peak.value, (8, 4, 2, 1), Val.at_least).shuffle(range(8))
    )
    needed = [*range(QUARTER_QUADS, CHUNK_QUADS + 1, QUARTER_QUADS), CHUNK_QUADS, 0, 0, 0]
    return (vector_of([f.const(count, I16) for count in needed]) > quads.to(I16)).select(2**15 - 1, found)


def exceeded(measured: Pointer, chunk_limits: Pointer, zero_point: Val) -> Val:
    """A bit for each `Measure` that is over its limit."""
    own = chunk_limits.as_type(I16) + zero_point.differs(0).to(I64) * Measure.LANES
    return (measured.load(Measure.LANES) > own.load(Measure.LANES)).bitmask()


def _sums_by_lane(squares: Sequence[Val]) -> Val:
    """Four vectors of [quad, lane] as one of [vector, lane], summed over the quads."""
    low, high = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
    first, second = (a.shuffle(low, b) + a.shuffle(high, b) for a, b in (squares[:2], squares[2:]))
    return first.shuffle([0, 1, 2, 3, 8, 9, 10, 11], second) + first.shuffle([4, 5, 6, 7, 12, 13, 14, 15], second)


def _across(vector: Val, distances: Sequence[int], combine: Callable[[Val, Val], Val]) -> Val:
    for distance in distances:
        vector = combine(vector, vector.shuffle([lane ^ distance for lane in range(vector.lanes)]))
    return vector
