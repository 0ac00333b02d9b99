"""The time loop of LSTM, GRU and RNN.

Each direction of each block of rows is a chain of steps. Threads take different chains, and where there are too few,
different hidden units of one chain, so that each keeps its part of the weights in its own cache. A tile is a span of
steps, which is how soon the loop can be interrupted.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div
from trunkline.providers.cpu.jit import F32, I64, Pointer, Val
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels.cells import Stage, Units
from trunkline.providers.cpu.kernels.lockstep import rounds_in_lockstep
from trunkline.providers.cpu.kernels.recurrent_product import QuantisedStateProduct, StateProduct, Weights, element
from trunkline.providers.strided import View

_FEWEST_ROWS, _MOST_ROWS = 12, 48
_LEAST_BLOCK_COST, _SPAN_COST = 2_500, 600_000
_COUNTER_WORDS = 16


@dataclass(frozen=True)
class Recurrence:
    """Every view's last axis is contiguous, and all but `gates` and `y` are row-major."""

    attrs: Mapping[str, Any]
    stages: Sequence[Stage]
    weights: Weights
    gates: View
    lengths: View | None
    parameters: View | None
    states: View
    """[3, direction, batch, hidden]: the state before even steps, before odd steps, and between stages."""
    memory: View
    y: View
    last: View


def new_counters(job: Recurrence) -> View:
    """Room for the counters of as many chains and blocks as any tiling has, on cache lines apart."""
    _, batch, directions, _ = job.y.shape
    return View.new(I64, (directions * ceil_div(batch, _FEWEST_ROWS), job.weights.groups + _COUNTER_WORDS))


def recurrent(k: Kernel, job: Recurrence, counters: View) -> None:
    """`counters` must be zeros."""
    length, batch, directions, hidden = job.y.shape
    groups, quantised = job.weights.groups, int(job.weights.quantised is not None)
    row_cost = hidden * job.gates.shape[-1] // (k.target.lanes << quantised)
    row_block, row_blocks, blocks, span, spans = k.tiling(
        _tiling, 5, length, batch, directions, row_cost, groups, quantised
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
        ends = (block * groups // k.size(blocks), (block + 1) * groups // k.size(blocks))
        for index, stage in enumerate(job.stages):
            with k.when((current % len(job.stages)).equals(index)):
                chain.run(stage, current // len(job.stages), *ends)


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
    k.explain = lambda length, _: f"sequence_lens must lie between 0 and {length}"
    with k.loop(0, k.size(lengths.shape[0])) as row:
        length = k.pointer(lengths)[row].to(I64)
        with k.when((length < 0) | (length > k.size(most))):
            k.leave(k.size(most))


@dataclass(frozen=True)
class _Chain:
    k: Kernel
    job: Recurrence
    direction: Val
    first_row: Val
    last_row: Val
    most_rows: Dim

    def run(self, stage: Stage, step: Val, first_group: Val, last_group: Val) -> None:
        """One stage of one step, for some groups of hidden units."""
        k, weights, count = self.k, self.job.weights, self.last_row - self.first_row
        source = self._state(step & 1 if stage is self.job.stages[0] else 2, self.first_row)
        kind = QuantisedStateProduct if weights.quantised else StateProduct
        product = kind(k, weights, self.direction, source, count, self.most_rows)
        # To and fro: weights too large for the cache then start with the part that is still in it.
        product.compute(first_group, last_group, stage.gates, backwards=(step & 1).differs(0))
        start, stop = first_group * weights.group_units, (last_group * weights.group_units).at_most(weights.hidden)
        with k.loop(self.first_row, self.last_row) as row:
            for unit, lanes in k.spans(start, stop, weights.hidden, min(2 * k.target.lanes, weights.width)):
                self._cell(stage, step, row, unit, lanes, partial(product.result, row - self.first_row, unit, lanes))

    def _cell(self, stage: Stage, step: Val, row: Val, unit: Val, lanes: int, recurred: Callable[[int], Val]) -> None:
        k, job = self.k, self.job
        length = k.pointer(job.lengths)[row].to(I64) if job.lengths else k.size(job.y.shape[0])
        backward = self.direction.equals(0).select(*(int(job.attrs["backwards"][i]) for i in (0, -1))).differs(0)
        time = (backward & (step < length)).select(length - 1 - step, step)
        given, y = (element(k, view, time, row, self.direction) + unit for view in (job.gates, job.y))
        memory, last = (element(k, view, self.direction, row) + unit for view in (job.memory, job.last))

        def by_gate(start: Pointer) -> Callable[[int], Val]:
            return lambda gate: (start + gate * job.weights.hidden).load(lanes)

        parameter = by_gate(element(k, job.parameters, self.direction) + unit) if job.parameters else None
        units = Units(job.attrs, lanes, by_gate(given), recurred, parameter, self._state(step & 1, row) + unit, memory)
        result = k.variable(0.0, F32, lanes)  # and so it stays, once a row's sequence has ended
        with k.when(step < length):
            result.value = stage.cell(units)
        if stage is not job.stages[-1]:
            self._state(2, row)[unit] = result.value
            return
        self._state(~step & 1, row)[unit] = y[0] = result.value
        with k.when(step.equals(length - 1)):
            last[0] = result.value

    def _state(self, slot: Val | int, row: Val) -> Pointer:
        return element(self.k, self.job.states, slot, self.direction, row)
