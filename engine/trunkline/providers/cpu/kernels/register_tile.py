"""The inner loop of every float product: a few rows, read where they lie, times one packed panel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from trunkline.graph import Dim
from trunkline.providers.cpu.jit import F32, I32, I64, Function, Pointer, Target, Val, Variable, load
from trunkline.providers.cpu.jit.bfloat16 import BITS, PAIRS, add_pair_sums, unpaired
from trunkline.providers.cpu.jit.integers import I16, opaque, pair_sums
from trunkline.providers.cpu.jit.values import joined
from trunkline.providers.cpu.kernel import Kernel

ROWS = 6
UNROLL = 4
"""Steps of depth in a round."""


@dataclass(frozen=True)
class Rows:
    """A block of the left operand. Row `r` is `runs` runs, of which run `i` starts at `offsets[r] + run_offsets[i]`."""

    start: Pointer
    offsets: Pointer
    run_offsets: Pointer
    runs: Dim
    run_length: Dim
    step: Dim
    count: Val
    most: Dim
    height: int
    """The most rows in a strip."""

    def arguments(self, k: Kernel, first: Val | int) -> tuple[Val | Pointer, ...]:
        """What every register tile takes first, for the strip that begins at this row."""
        return self.start, self.offsets + first, self.run_offsets, k.size(self.runs), k.size(self.run_length)


class Strip(NamedTuple):
    number: Val
    top: Val
    height: Val


def strip_count(rows: Val, tallest: int) -> Val:
    return (rows + (tallest - 1)) // tallest


def strips(k: Kernel, rows: Val, tallest: int) -> Iterator[Strip]:
    """Emits the caller's loop body for each. Heights are even, since a strip of few rows waits on its own sums."""
    count = strip_count(rows, tallest)
    least, taller = rows // count, rows % count
    with k.loop(0, count) as number:
        yield Strip(number, number * least + number.at_most(taller), least + (number < taller).to(I64))


class Work(NamedTuple):
    """One strip of rows times one panel."""

    rows: Rows
    strip: Strip
    panel: Val
    lines: Pointer
    sums: Pointer
    prefetch: tuple[Val, Val | int]
    """Where to start, and the bytes to cover in a round."""

    def call(self, k: Kernel, addresses: np.ndarray, *further: Val | Pointer) -> None:
        """Runs the register tile for this height, of a family that takes what `register_tile` does and `further`."""
        rows = (*self.rows.arguments(k, self.strip.top), k.size(self.rows.step))
        k.call(k.constants(addresses)[self.strip.height], *rows, self.lines, self.sums, *self.prefetch, *further)


class Prefetcher:
    """Requests the next panel while a register tile works on this one. Each strip takes its share."""

    def __init__(self, f: Function, start: Val, round_bytes: Val, rows: int, step_bytes: int) -> None:
        # A low strip has few others to share with, and time to spare. Lines left out would be worse than no requests.
        lines = UNROLL * step_bytes // 64
        self._f, self._address, self._count = f, f.variable(start), max(lines if rows < ROWS else lines // 4, 2)
        self._stride = (round_bytes + (self._count - 1)) // self._count

    def advance(self, step: int) -> None:
        for _ in range(step * self._count // UNROLL, (step + 1) * self._count // UNROLL):
            self._f.at(self._address.value).prefetch(nearest_cache=False)
            self._address.value += self._stride


def panel_width(target: Target, dtype: np.dtype, columns: int | None = None, *, may_be_wide: bool = False) -> int:
    """As many vectors as the registers hold for six rows, or fewer if that saves computing on padding.

    With `may_be_wide`, one more vector where that makes a single panel. Its strips are lower.
    """
    lanes, most = target.lanes * 4 // dtype.itemsize, target.registers // 8
    if columns is None:
        return lanes * most
    if may_be_wide and -(-columns // lanes) == most + 1:
        return lanes * (most + 1)
    return lanes * min(range(most, 0, -1), key=lambda vectors: -(-columns // (vectors * lanes)) * (vectors + 0.6))


def tallest_strip(target: Target, dtype: np.dtype, width: int) -> int:
    """The registers hold its sums, a line of the panel and one element of a row."""
    vectors = -(-width * dtype.itemsize // (4 * target.lanes))
    return min((target.registers - 1) // vectors - 1, ROWS)


def accumulate(
    f: Function,
    sums: Sequence[Variable],
    rows: Sequence[Pointer],
    row_step: Val | int,
    panel: Pointer,
    depth: Val,
    prefetcher: Prefetcher | None = None,
) -> None:
    """sums[r] += rows[r][d * row_step] * panel[d, :] for each d below `depth`."""
    width, unrolled = sums[0].value.lanes, depth - depth % UNROLL
    for start, stop, count in ((0, unrolled, UNROLL), (unrolled, depth, 1)):
        with f.loop(start, stop, count) as d:
            line, starts = panel + d * width, [row + d * row_step for row in rows]
            for extra in range(count):
                if prefetcher and count > 1:
                    prefetcher.advance(extra)
                add_line(f, sums, [row + row_step * extra for row in starts], line + extra * width)


def add_line(f: Function, sums: Sequence[Variable], elements: Sequence[Pointer], line: Pointer) -> None:
    """One step of depth: each row's element times a line of the panel."""
    width = sums[0].value.lanes
    weights = unpaired(line.as_type(PAIRS).load(width // 2)) if line.dtype == BITS else line.load(width)
    for total, element in zip(sums, elements):
        if line.dtype == PAIRS:
            total.value = add_pair_sums(f.target, total.value, element.load(), weights)
        elif line.dtype == I32:
            total.value = _add_integer_pairs(f, total.value, element, weights)
        else:
            total.value = element.load().fma(weights, total.value)


def _add_integer_pairs(f: Function, total: Val, element: Pointer, weights: Val) -> Val:
    f.in_order()
    a, lanes = opaque(element.load().splat(f.target.lanes)).bits_as(I16), f.target.lanes
    products = (pair_sums(f.target, a, piece.bits_as(I16)) for piece in weights.pieces(lanes))
    return joined([opaque(part + more) for part, more in zip(total.pieces(lanes), products)])


def types_for(panel: np.dtype) -> tuple[np.dtype, np.dtype]:
    """Of the rows and of the sums, for a panel of floats, of bfloat16 or of int16 pairs."""
    return F32 if panel == BITS else panel, F32 if panel in (BITS, PAIRS) else panel


@cache
def subroutines(target: Target, dtype: np.dtype, width: int, unit_step: bool, height: int = ROWS) -> np.ndarray:
    """The address of `register_tile` for each number of rows. Products share them, so compiling is quick."""
    return np.array([0, *(load(register_tile(target, dtype, rows, width, unit_step)) for rows in range(1, height + 1))])


def register_tile(target: Target, dtype: np.dtype, rows: int, width: int, unit_step: bool) -> Function:
    """A row is several runs of elements, as a convolution's window is. `dtype` is the panel's."""
    f = Function(target, 10)
    a, row_offsets, run_offsets, runs, run_length, row_step, panel, result, ahead, round_bytes = f.parameters
    row_dtype, sum_dtype = types_for(dtype)
    sums = [f.variable(0.0, sum_dtype, width) for _ in range(rows)]
    prefetcher = Prefetcher(f, ahead, round_bytes, rows, width * dtype.itemsize)
    with f.loop(0, runs) as run:
        origin = f.at(a, row_dtype) + f.at(run_offsets, I64)[run]
        starts = [origin + f.at(row_offsets, I64)[row] for row in range(rows)]
        part = f.at(panel, dtype) + run * run_length * width
        accumulate(f, sums, starts, 1 if unit_step else row_step, part, run_length, prefetcher)
    for row, total in enumerate(sums):
        f.at(result, sum_dtype)[row * width] = total.value
    return f
