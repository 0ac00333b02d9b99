"""The inner loop of every 8-bit product: rows of uint8, less their zero point, times a panel of int8. Always exact.

A panel's element is a quad, four bytes that are consecutive in depth. Depth is cut into chunks, each with a summary:
the int16 sums of its weights, laid out as `byte_pair_sums` would, then its limits. Without a dot-product instruction
the quickest way is to sum in 16 bits, which is done wherever `overflow` proves it safe.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from trunkline.graph.dims import ceil_div
from trunkline.providers.cpu.jit import I32, I64, U8, Function, Pointer, Target, Val, Variable, integers, load
from trunkline.providers.cpu.jit.integers import I16
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels import overflow
from trunkline.providers.cpu.kernels.overflow import CHUNK_QUADS, LIMIT_WORDS, QUAD, QUARTER_QUADS, QUARTERS, Measure
from trunkline.providers.cpu.kernels.product import product
from trunkline.providers.cpu.kernels.register_tile import UNROLL, Prefetcher, Rows, Work, strips
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

Sums: TypeAlias = list[list[Variable]]
"""A register for each row and each vector of columns."""
Add: TypeAlias = Callable[[Val, Val, Val], Val]
"""From a sum, a quad of activations and a vector of weights, to the next sum."""


def sums_in_16_bits(target: Target) -> bool:
    return integers.has_byte_pair_sums(target) and not integers.has_quad_sums(target)


def chunk_quads(target: Target) -> int:
    return 64 if integers.has_quad_sums(target) else CHUNK_QUADS


def integer_product(
    k: Kernel, a: View, zero_point: View, panels: View, summaries: View, epilogue: Term, out: View
) -> None:
    product(k, a, panels, epilogue, out, IntegerTiles(summaries, k.pointer(zero_point)[0].to(I64)))


@dataclass(frozen=True)
class IntegerTiles:
    """`summaries` is [batch..., panel, chunk, word]."""

    summaries: View
    zero_point: Val

    def __call__(self, k: Kernel, rows: Rows, width: int, origin: Callable[[View], Pointer]) -> Callable[[Work], None]:
        for_a_strip = self.summaries.shape[-2] * Measure.LANES.value
        measured = k.scratch(I16, for_a_strip * ceil_div(rows.most, rows.height))
        if sums_in_16_bits(k.target):
            measure = k.constants(_measuring_subroutine(k.target))[0]
            for strip, top, height in strips(k, rows.count, rows.height):
                k.call(
                    measure, *rows.arguments(k, top), height, self.zero_point, measured + strip * k.size(for_a_strip)
                )
        summaries, step = origin(self.summaries), k.size(self.summaries.strides[-3])

        def multiply(work: Work) -> None:
            own = summaries + work.panel * step, measured + work.strip.number * k.size(for_a_strip)
            work.call(k, _subroutines(k.target, width, rows.height), self.zero_point, *own)

        return multiply


@cache
def _subroutines(target: Target, width: int, height: int) -> np.ndarray:
    return np.array([0, *(load(integer_tile(target, rows, width)) for rows in range(1, height + 1))])


@cache
def _measuring_subroutine(target: Target) -> np.ndarray:
    f = Function(target, 8)
    a, row_offsets, _, _, _, height, zero_point, result = f.parameters
    for index, start, quads in _chunks(f):
        found = overflow.measures(f, f.at(a) + start, f.at(row_offsets, I64), height, quads, zero_point)
        f.at(result, I16)[index * Measure.LANES] = found
    return np.array([load(f)])


def _chunks(f: Function) -> Iterator[tuple[Val, Val, Val]]:
    """Emits the caller's loop body for each chunk, giving its number, its offset within a row and its quads."""
    run_offsets, runs, run_bytes = f.parameters[2:5]
    most, (index, run, start) = QUAD * chunk_quads(f.target), (f.variable(0) for _ in range(3))
    with f.while_(lambda: run.value < runs):  # one flat loop, or LLVM keeps a dozen pointers moving
        left = run_bytes - start.value
        yield index.value, f.at(run_offsets, I64)[run.value] + start.value, left.at_most(most) >> 2
        start.value = (left > most).select(start.value + most, 0)
        run.value += (left <= most).to(I64)
        index.value += 1


def _looked_up(f: Function, table: Sequence[int], index: Val) -> Val:
    """Sixteen numbers below 8 fit in one constant."""
    return f.const(sum(entry << 4 * position for position, entry in enumerate(table))) >> (index << 2) & 7


def integer_tile(target: Target, rows: int, width: int) -> Function:
    """Takes what `register_tile` does, then the zero point, the panel's summaries and the strip's measures."""
    f = Function(target, 13)
    a, row_offsets, _, _, _, _, panel, result, ahead, round_bytes, zero_point, summaries, measured = f.parameters
    lines, prefetcher = f.variable(panel), Prefetcher(f, ahead, round_bytes, rows, QUAD * width)
    f.at(result, I32).store(f.const(0, I32, rows * width))
    origins = [f.at(a) + f.at(row_offsets, I64)[row] for row in range(rows)]
    for index, start, quads in _chunks(f):
        starts = [(origin + start).as_type(I32) for origin in origins]
        summary = f.at(summaries, I32) + index * (width + LIMIT_WORDS)
        chunk = _Chunk(
            f, starts, f.at(lines.value, I32), summary, f.at(result, I32), width, quads, zero_point, prefetcher
        )
        if integers.has_quad_sums(target):
            chunk.by_quads()
        elif sums_in_16_bits(target):
            chunk.quickest_safe_way(f.at(measured, I16) + index * Measure.LANES)
        else:
            chunk.widened(f.const(0), quads, chunk.weight_sums())
        lines.value += quads * (QUAD * width)
    return f


@dataclass(frozen=True)
class _Chunk:
    """The ways to add one chunk's products to `result`. Each starts from minus the zero point's share."""

    f: Function
    rows: Sequence[Pointer]
    panel: Pointer
    summary: Pointer
    result: Pointer
    width: int
    quads: Val
    zero_point: Val
    prefetcher: Prefetcher

    def quickest_safe_way(self, measured: Pointer) -> None:
        f, exceeded = self.f, overflow.exceeded(measured, self.summary + self.width, self.zero_point)
        whole = (exceeded & (1 << Measure.WHOLE | 1 << Measure.PEAK)).equals(0)
        with f.when(whole):
            self._in_16_bits(f.const(0), CHUNK_QUADS, self.weight_sums())
        with f.when(~whole):
            self._by_quarters((exceeded & 1 << Measure.PEAK).equals(0).select(exceeded, -1))

    def _by_quarters(self, unsafe: Val) -> None:
        """Whatever lies between the first unsafe quarter and the last is widened."""
        f, remaining = self.f, [self.f.variable(sums) for sums in self.weight_sums()]
        spans = [(0, 0), *(((bits & -bits).bit_length() - 1, bits.bit_length()) for bits in range(1, 1 << QUARTERS))]
        first, stop = (_looked_up(f, column, unsafe & (1 << QUARTERS) - 1) * QUARTER_QUADS for column in zip(*spans))
        with f.loop(0, self.quads, QUARTER_QUADS) as start, f.when((start < first) | (start >= stop)):
            with f.when(self.zero_point.equals(0)):
                self._in_16_bits(start, QUARTER_QUADS, None)
            with f.when(self.zero_point.differs(0)):
                own, ones = [f.const(0, I16)] * len(remaining), f.const(1, U8, QUAD * f.target.lanes)
                for quad in range(QUARTER_QUADS):
                    own = [self._add_byte_pairs(total, ones, w) for total, w in zip(own, self._weights(start + quad))]
                for total, part in zip(remaining, own):
                    total.value -= part
                self._in_16_bits(start, QUARTER_QUADS, own)
        stop = stop.at_most(self.quads)
        with f.when(first < stop):
            self.widened(first, stop, [total.value for total in remaining])

    def _in_16_bits(self, first: Val, count: int, weight_sums: Sequence[Val] | None) -> None:
        """The sums may wrap on the way: only their final values need to fit."""
        f = self.f
        shares = [sums * -self.zero_point.to(I16) for sums in weight_sums] if weight_sums else None
        sums = self._variables(shares or [f.const(0, I16, 2 * f.target.lanes)] * len(self._columns))
        for start in range(0, count, UNROLL):
            self._round(sums, first + start, self._add_byte_pairs)
        self._flush(sums, lambda total: integers.pair_sums(f.target, total, f.const(1, I16)))

    def by_quads(self) -> None:
        f, add = self.f, partial(integers.add_quad_sums, self.f.target)
        sums = self._variables(self._shares(self.weight_sums(), self.zero_point - integers.quad_sums_shift(f.target)))
        unrolled = self.quads & -UNROLL
        with f.loop(0, unrolled, UNROLL) as first:
            self._round(sums, first, add)
        with f.loop(unrolled, self.quads) as quad:
            self._step(sums, quad, add)
        self._flush(sums, lambda total: total)

    def widened(self, first: Val, stop: Val, weight_sums: Sequence[Val]) -> None:
        """The even and the odd bytes apart, as int16. A weight is left in the high byte, which saves a shift."""
        f, rows = self.f, self._rows_apart(first, stop)
        sums = self._variables([share << 8 for share in self._shares(weight_sums, self.zero_point)])
        with f.loop(first, stop) as quad:
            for side in range(2):
                f.in_order()
                weights = [w.bits_as(I16) & -256 if side else w.bits_as(I16) << 8 for w in self._weights(quad)]
                self._add_rows(sums, [row[side] + quad for row in rows], weights, self._add_pairs)
        self._flush(sums, lambda total: total >> 8)

    def _rows_apart(self, first: Val, stop: Val) -> list[tuple[Pointer, Pointer]]:
        """The even and the odd bytes of each row. Only a whole chunk can be read at once."""
        f = self.f
        apart = [(f.array(I32, CHUNK_QUADS), f.array(I32, CHUNK_QUADS)) for _ in self.rows]

        def split(quad: Val | int, count: int) -> None:
            for row, (even, odd) in zip(self.rows, apart):
                pairs = (row + quad).load(count).bits_as(np.dtype(np.uint16))
                even[quad], odd[quad] = (pairs & 255).bits_as(I32), (pairs >> 8).bits_as(I32)

        with f.when(self.quads.equals(CHUNK_QUADS)):
            split(0, CHUNK_QUADS)
        with f.when(self.quads.differs(CHUNK_QUADS)), f.loop(first, stop) as quad:
            split(quad, 1)
        return apart

    def weight_sums(self) -> list[Val]:
        return [(self.summary + column).load(self.f.target.lanes).bits_as(I16) for column in self._columns]

    @property
    def _columns(self) -> range:
        return range(0, self.width, self.f.target.lanes)

    def _weights(self, quad: Val) -> list[Val]:
        return [(self.panel + quad * self.width + column).load(self.f.target.lanes) for column in self._columns]

    def _shares(self, weight_sums: Sequence[Val], zero_point: Val) -> list[Val]:
        return [integers.pair_sums(self.f.target, sums, -zero_point.to(I16)) for sums in weight_sums]

    def _variables(self, initial: Sequence[Val]) -> Sums:
        return [[self.f.variable(value) for value in initial] for _ in self.rows]

    def _add_byte_pairs(self, total: Val, a: Val, weights: Val) -> Val:
        return integers.opaque(total + integers.byte_pair_sums(self.f.target, a, weights))

    def _add_pairs(self, total: Val, a: Val, weights: Val) -> Val:
        return integers.opaque(total + integers.pair_sums(self.f.target, a.bits_as(I16), weights))

    def _round(self, sums: Sums, first: Val, add: Add) -> None:
        for extra in range(UNROLL):
            self.prefetcher.advance(extra)
            self._step(sums, first + extra, add)

    def _step(self, sums: Sums, quad: Val, add: Add) -> None:
        self._add_rows(sums, [row + quad for row in self.rows], self._weights(quad), add)

    def _add_rows(self, sums: Sums, words: Sequence[Pointer], weights: Sequence[Val], add: Add) -> None:
        for totals, word in zip(sums, words):
            self.f.in_order()
            a = integers.opaque(word.load().splat(self.f.target.lanes))
            for total, vector in zip(totals, weights):
                total.value = add(total.value, a, vector)
        self.f.in_order()

    def _flush(self, sums: Sums, finish: Callable[[Val], Val]) -> None:
        for row, totals in enumerate(sums):
            for column, total in zip(self._columns, totals):
                place = self.result + (row * self.width + column)
                place.store(place.load(self.f.target.lanes) + finish(total.value))
