"""The time loop of LSTM, GRU and RNN.

Each direction of each block of rows is a chain of steps. Threads take different chains, and where there are too few,
different hidden units of one chain, so that each keeps its part of the weights in its own cache. A tile is a span of
steps, which is how soon the loop can be interrupted.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div
from trunkline.providers.cpu.jit import F32, I32, I64, U8, Pointer, Target, Val
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels.cells import Stage, Units
from trunkline.providers.cpu.kernels.elements import fold
from trunkline.providers.cpu.kernels.integer_tile import IntegerTiles
from trunkline.providers.cpu.kernels.lockstep import rounds_in_lockstep
from trunkline.providers.cpu.kernels.overflow import QUAD
from trunkline.providers.cpu.kernels.product import Tiles, float_tiles
from trunkline.providers.cpu.kernels.register_tile import ROWS, Rows
from trunkline.providers.strided import View

_FEWEST_ROWS, _MOST_ROWS = 12, 48
_LEAST_BLOCK_COST, _SPAN_COST = 2_500, 600_000
_COUNTER_WORDS = 16


class Quantised(NamedTuple):
    """What 8-bit weights need. The last two are [direction, gate * hidden]."""

    summaries: View
    scales: View
    zero_points: View | None
    """Less the middle of the range; None if that leaves 0."""


@dataclass(frozen=True)
class Recurrence:
    """Every view's last axis is contiguous, and all but `gates` and `y` are row-major."""

    attrs: Mapping[str, Any]
    stages: Sequence[Stage]
    panels: Sequence[View]
    """For each stage, [direction, panel, depth, gate * unit]."""
    gates: View
    lengths: View | None
    parameters: View | None
    quantised: Quantised | None
    states: View
    """[3, direction, batch, hidden]: the state before even steps, before odd steps, and between stages."""
    memory: View
    y: View
    last: View


def units_in_panel(target: Target, stage: Stage) -> int:
    """About four vectors of sums, so that a single row keeps the multipliers busy."""
    return target.lanes * max(4 // len(stage.gates), 1)


def new_counters(job: Recurrence) -> View:
    """Room for the counters of as many chains and blocks as any tiling has, on cache lines apart."""
    _, batch, directions, _ = job.y.shape
    return View.new(I64, (directions * ceil_div(batch, _FEWEST_ROWS), job.panels[0].shape[1] + _COUNTER_WORDS))


def recurrent(k: Kernel, job: Recurrence, counters: View) -> None:
    """`counters` must be zeros."""
    length, batch, directions, hidden = job.y.shape
    row_cost = hidden * job.gates.shape[-1] // (k.target.lanes * (2 if job.quantised else 1))
    most_blocks = min(int(panels.shape[1]) for panels in job.panels)
    row_block, row_blocks, blocks, span, spans = k.tiling(
        _tiling, 5, length, batch, directions, row_cost, most_blocks, int(job.quantised is not None)
    )
    k.tiles = spans * directions * row_blocks * blocks
    span_index, direction, row_index, own_block = k.unravel(
        k.tile, [k.size(size) for size in (spans, directions, row_blocks, blocks)]
    )
    own_counters = k.pointer(counters) + (direction * k.size(row_blocks) + row_index) * k.size(counters.shape[1])
    if job.lengths:
        _check_lengths(k, job.lengths, length)
    chain = _Chain(k, job, direction, *k.share(row_index, row_block, batch), row_block)
    first, stop = (step * len(job.stages) for step in k.share(span_index, span, length))
    for current, block in rounds_in_lockstep(k, own_counters, first, stop, own_block, k.size(blocks)):
        for index, panels in enumerate(job.panels):
            count = int(panels.shape[1])
            with k.when((current % len(job.stages)).equals(index)):
                ends = (block * count // k.size(blocks), (block + 1) * count // k.size(blocks))
                chain.run(index, current // len(job.stages), *ends)


def _tiling(
    threads: int, length: int, batch: int, directions: int, row_cost: int, most_blocks: int, rows_mix: int
) -> tuple[int, ...]:
    """(rows in a block, such blocks, blocks of hidden units, steps in a span, spans)."""
    wanted = 1 if rows_mix else max(min(-(-threads // directions), batch // _FEWEST_ROWS), -(-batch // _MOST_ROWS))
    row_block = -(-batch // wanted)
    row_blocks, step_cost = -(-batch // row_block), row_cost * (row_block + 1) // 2 + 200
    blocks = max(min(threads // (directions * row_blocks), step_cost // _LEAST_BLOCK_COST, most_blocks), 1)
    span = max(_SPAN_COST * blocks // step_cost, 1)
    return row_block, row_blocks, blocks, span, -(-length // span)


def _check_lengths(k: Kernel, lengths: View, most: Dim) -> None:
    k.explain = lambda length: f"sequence_lens must lie between 0 and {length}"
    with k.loop(0, k.size(lengths.shape[0])) as row:
        length = k.pointer(lengths)[row].to(I64)
        with k.when((length < 0) | (length > k.size(most))):
            k.leave(k.size(most))


class _Chain:
    def __init__(self, k: Kernel, job: Recurrence, direction: Val, first_row: Val, last_row: Val, most: Dim) -> None:
        self.k, self.job, self.direction, self.most_rows = k, job, direction, most
        self.first_row, self.count, self.hidden = first_row, last_row - first_row, int(job.y.shape[-1])
        self.depth = int(job.panels[0].shape[2]) * (QUAD if job.quantised else 1)
        self.offsets = k.scratch(I64, most)
        with k.loop(0, self.count) as row:
            self.offsets[row] = row * self.depth

    def run(self, index: int, step: Val, first_panel: Val, last_panel: Val) -> None:
        """One stage of one step, for the hidden units of these panels."""
        k, job, stage = self.k, self.job, self.job.stages[index]
        count, _, width = map(int, job.panels[index].shape[1:])
        each, is_last = width // len(stage.gates), index == len(job.stages) - 1
        before, after, between = (
            self._at(job.states, slot, self.direction, self.first_row) for slot in (step & 1, ~step & 1, 2)
        )
        sums = k.scratch(job.panels[index].dtype, count * self.most_rows * width)
        source = between if index else before
        rows, tiles, real = self._quantised(source) if job.quantised else (source, float_tiles, None)
        self._multiply(rows, tiles, job.panels[index], (first_panel, last_panel), step, sums)
        with k.loop(0, self.count) as row:
            member = self.first_row + row
            length = k.pointer(job.lengths)[member].to(I64) if job.lengths else k.size(job.y.shape[0])
            backward = self.direction.equals(0).select(*(int(job.attrs["backwards"][i]) for i in (0, -1))).differs(0)
            time = (backward & (step < length)).select(length - 1 - step, step)
            given, y = (self._at(view, time, member, self.direction) for view in (job.gates, job.y))
            memory, last = (self._at(view, self.direction, member) for view in (job.memory, job.last))
            target, stop = (after if is_last else between) + row * self.hidden, (last_panel * each).at_most(self.hidden)
            for unit, lanes in k.spans(first_panel * each, stop, self.hidden, k.target.lanes):
                own_sums = sums + (unit // each * self.count + row) * width + unit % each

                def recurred(gate: int, unit: Val = unit, lanes: int = lanes, own_sums: Pointer = own_sums) -> Val:
                    values = (own_sums + (gate - stage.gates.start) * each).load(lanes)
                    return real(values, row, gate * self.hidden + unit) if real else values

                parameter = job.parameters and partial(
                    self._gate, self._at(job.parameters, self.direction) + unit, lanes
                )
                h = before + row * self.hidden + unit
                units = Units(
                    job.attrs, lanes, partial(self._gate, given + unit, lanes), recurred, parameter, h, memory + unit
                )
                result = k.variable(0.0, F32, lanes)  # and so it stays, once a row's sequence has ended
                with k.when(step < length):
                    result.value = stage.cell(units)
                target[unit] = result.value
                if is_last:
                    y[unit] = result.value
                    with k.when(step.equals(length - 1)):
                        last[unit] = result.value

    def _gate(self, start: Pointer, lanes: int, gate: int) -> Val:
        return (start + gate * self.hidden).load(lanes)

    def _at(self, view: View, *indices: Val | int) -> Pointer:
        k = self.k
        return k.pointer(view) + k.dot(list(map(k.const, indices)), [k.stride(s) for s in view.strides[: len(indices)]])

    def _multiply(
        self, start: Pointer, tiles: Tiles, panels: View, ends: tuple[Val, Val], step: Val, sums: Pointer
    ) -> None:
        k, width = self.k, int(panels.shape[-1])
        vectors = width // k.target.lanes
        height = min((k.target.registers - (8 if self.job.quantised else 4)) // vectors, ROWS)
        rows = Rows(start, self.offsets, self.offsets, 1, self.depth, 1, self.count, self.most_rows, height)
        tile_for, further_arguments = tiles(k, rows, width, lambda view: self._at(view, self.direction))
        with k.loop(*ends) as position:
            # To and fro: weights too large for the cache then start with the part that is still in it.
            panel = (step & 1).equals(0).select(position, ends[0] + ends[1] - 1 - position)
            weights = self._at(panels, self.direction, panel)
            with k.loop(0, (self.count + (height - 1)) // height) as strip:
                top = strip * height
                k.call(
                    tile_for[(self.count - top).at_most(height)],
                    *rows.arguments(k, top),
                    *(1, weights, sums + (panel * self.count + top) * width, weights, 0),
                    *further_arguments(panel, strip),
                )

    def _quantised(self, state: Pointer) -> tuple[Pointer, Tiles, Callable[[Val, Val, Val], Val]]:
        """The state as DynamicQuantizeLinear gives it, its tiles, and how to make (sums, row, column) real again."""
        k, weights = self.k, self.job.quantised
        assert weights
        scale, zero_point = _range_of(k, state, self.count * self.hidden, self.most_rows * self.hidden)
        levels, totals = k.scratch(U8, self.most_rows * self.depth), k.scratch(I32, self.most_rows)
        with k.loop(0, self.count) as row:
            totals[row] = 0
            for unit, lanes in k.spans(0, k.const(self.hidden), self.hidden, 2 * k.target.lanes):
                level = _level((state + row * self.hidden + unit).load(lanes), scale, zero_point)
                levels[row * self.depth + unit] = level.to(U8)
                if weights.zero_points:
                    totals[row] += fold(level - zero_point, Val.__add__).to(I32)

        def real(sums: Val, row: Val, column: Val) -> Val:
            if weights.zero_points:
                sums -= (self._at(weights.zero_points, self.direction) + column).load(sums.lanes) * totals[row]
            return sums.to(F32) * ((self._at(weights.scales, self.direction) + column).load(sums.lanes) * scale)

        return levels, IntegerTiles(weights.summaries, zero_point.to(I64)), real


def _range_of(k: Kernel, values: Pointer, count: Val, most: Dim) -> tuple[Val, Val]:
    """The scale and the zero point."""
    widest = 4 * k.target.lanes
    low, high = (k.variable(0.0, F32, widest) for _ in range(2))
    for index, lanes in k.spans(0, count, most, widest):
        vector = (values + index).load(lanes)
        vector = vector.shuffle([lane % lanes for lane in range(widest)]) if 1 < lanes < widest else vector
        low.value, high.value = low.value.at_most(vector), high.value.at_least(vector)
    least, greatest = fold(low.value, Val.at_most), fold(high.value, Val.at_least)
    scale = greatest.equals(least).select(1.0, (greatest - least) / 255.0)
    return scale, _level(-least, scale, 0.0)


def _level(x: Val, scale: Val, zero_point: Val | float) -> Val:
    level = (x / scale).apply("roundeven") + zero_point
    return (level > 0.0).select(level, 0.0).at_most(255.0)
