"""The product of one step's state and the recurrent weights, which are floats or 8-bit."""

from collections.abc import Iterator
from typing import NamedTuple

from trunkline.graph import Dim
from trunkline.providers.cpu.jit import F32, I32, I64, U8, Pointer, Val
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels import dynamic_range
from trunkline.providers.cpu.kernels.elements import fold
from trunkline.providers.cpu.kernels.few_rows import with_paired_panels
from trunkline.providers.cpu.kernels.integer_tile import IntegerTiles, sums_in_16_bits
from trunkline.providers.cpu.kernels.overflow import QUAD
from trunkline.providers.cpu.kernels.product import Tiles, float_tiles
from trunkline.providers.cpu.kernels.register_tile import Rows, Work, strips, tallest_strip
from trunkline.providers.strided import View


class Quantised(NamedTuple):
    """What 8-bit weights need. All but the summaries are [direction, gate * hidden]."""

    summaries: View
    scales: View
    column_sums: View
    zero_points: View | None
    """Less the middle of the range, as the weights and their sums are; None if that leaves 0."""


class Weights(NamedTuple):
    """`panels` is [direction, panel, depth, unit]. They go by group of hidden units, then gate, then unit."""

    panels: View
    gates: int
    hidden: int
    group_units: int
    quantised: Quantised | None

    @property
    def groups(self) -> int:
        return -(-self.hidden // self.group_units)

    @property
    def width(self) -> int:
        return int(self.panels.shape[-1])

    def panel_of(self, group: Val, gate: int) -> Val:
        return (group * self.gates + gate) * (self.group_units // self.width)


def element(k: Kernel, view: View, *indices: Val | int) -> Pointer:
    """Where the leading axes have these indices."""
    strides = [k.stride(stride) for stride in view.strides[: len(indices)]]
    return k.pointer(view) + k.dot([k.const(index) for index in indices], strides)


class StateProduct:
    """`state` is `count` contiguous rows, of `most` at most."""

    rows_for_each = 1

    def __init__(self, k: Kernel, weights: Weights, direction: Val, state: Pointer, count: Val, most: Dim) -> None:
        self.k, self.weights, self.direction = k, weights, direction
        start, depth, self._tiles = self._prepare(state, count, most)
        count, most = count * self.rows_for_each, most * self.rows_for_each
        offsets = k.scratch(I64, most)
        with k.loop(0, count) as row:
            offsets[row] = row * depth
        height = tallest_strip(k.target, F32, weights.width)
        self._rows = Rows(start, offsets, offsets, 1, depth, 1, count, most, height)
        self._sums = k.scratch(weights.panels.dtype, weights.panels.shape[1] * most * weights.width)

    def _prepare(self, state: Pointer, count: Val, most: Dim) -> tuple[Pointer, int, Tiles]:
        """The rows to multiply, their length and their tiles."""
        return state, self.weights.hidden, float_tiles

    def compute(self, first_group: Val, last_group: Val, gates: range, backwards: Val) -> None:
        k, rows, width = self.k, self._rows, self.weights.width
        plain = self._tiles(k, rows, width, lambda view: element(k, view, self.direction))
        with k.loop(first_group, last_group) as position:
            group = backwards.select(first_group + last_group - 1 - position, position)
            first, stop = (self.weights.panel_of(group, gate) for gate in (gates.start, gates.stop))
            multiply = plain if self.weights.quantised else with_paired_panels(k, rows, width, stop, plain)
            with k.loop(first, stop) as panel:
                lines = element(k, self.weights.panels, self.direction, panel)
                for strip in strips(k, rows.count, rows.height):
                    sums = self._sums + (panel * rows.count + strip.top) * width
                    multiply(Work(rows, strip, panel, lines, sums, (lines.address(), 0)))

    def result(self, row: Val, unit: Val, lanes: int, gate: int) -> Val:
        width, group_units = self.weights.width, self.weights.group_units
        panel = self.weights.panel_of(unit // group_units, gate) + unit % group_units // width
        return (self._sums + (panel * self._rows.count + row) * width + unit % width).load(lanes)


class QuantisedStateProduct(StateProduct):
    """The state is quantised as by DynamicQuantizeLinear, with one scale for all rows.

    It then fills its range, and could never be summed in 16 bits. So where that is the quick way, the high and the low
    four bits of each row are multiplied as two rows.
    """

    def _prepare(self, state: Pointer, count: Val, most: Dim) -> tuple[Pointer, int, Tiles]:
        k, hidden, depth = self.k, self.weights.hidden, QUAD * int(self.weights.panels.shape[2])
        assert self.weights.quantised
        self._parameters, self.rows_for_each = self.weights.quantised, 2 if sums_in_16_bits(k.target) else 1
        extremes = dynamic_range.extremes_of(k, state, 0, count * hidden, most * hidden)
        (self._scale, self._zero_point), self._totals = dynamic_range.parameters(k, *extremes), k.scratch(I32, most)
        levels = k.scratch(U8, most * depth * self.rows_for_each)
        with k.loop(0, count) as row:
            self._totals[row] = self._zero_point * -hidden
            for unit, lanes in k.spans(0, k.const(hidden), hidden, 4 * k.target.lanes):
                level = dynamic_range.levels(
                    k, (state + row * hidden + unit).load(lanes), self._scale, self._zero_point
                )
                for extra, digits in enumerate(self._digits(level.to(U8))):
                    levels[(row * self.rows_for_each + extra) * depth + unit] = digits
                if self._parameters.zero_points:
                    self._totals[row] += fold(level, Val.__add__)
        return levels, depth, IntegerTiles(self._parameters.summaries, k.const(0))

    def _digits(self, level: Val) -> Iterator[Val]:
        yield from (level >> 4, level & 15) if self.rows_for_each == 2 else (level,)

    def result(self, row: Val, unit: Val, lanes: int, gate: int) -> Val:
        def own(view: View) -> Val:
            return (element(self.k, view, self.direction) + gate * self.weights.hidden + unit).load(lanes)

        sums = super().result(row * self.rows_for_each, unit, lanes, gate)
        if self.rows_for_each == 2:
            sums = (sums << 4) + super().result(row * 2 + 1, unit, lanes, gate)
        sums -= own(self._parameters.column_sums) * self._zero_point
        if self._parameters.zero_points:
            sums -= own(self._parameters.zero_points) * self._totals[row]
        return sums.to(F32) * (own(self._parameters.scales) * self._scale)
