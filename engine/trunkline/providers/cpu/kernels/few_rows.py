"""Products of one or two rows, as in each step of decoding, which only wait for their weights to arrive.

A core fetches two streams of memory half as fast again as one, so panels are taken in pairs. Every sum is made in the
order that `register_tile` makes it, which keeps a row's result the same in any batch.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from trunkline.providers.cpu.jit import I64, Function, Target, Val, load
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels.register_tile import Rows, Work, add_line, types_for

_MOST_ROWS = 2


def with_paired_panels(
    k: Kernel, rows: Rows, width: int, last_panel: Val, plain: Callable[[Work], None]
) -> Callable[[Work], None]:
    """`plain`, but for blocks of very few rows. Panels lie end to end and come in order, up to `last_panel`."""
    paired, second_sums = k.variable(-1), k.array(types_for(rows.start.dtype)[1], _MOST_ROWS * width)

    def multiply(work: Work) -> None:
        is_done = work.panel.equals(paired.value)
        pairs = ~is_done & (rows.count <= _MOST_ROWS) & (work.panel + 1 < last_panel)
        with k.when(is_done), k.loop(0, rows.count * width, width) as start:
            work.sums[start] = (second_sums + start).load(width)
        with k.when(pairs):
            work.call(k, _subroutines(k.target, work.lines.dtype, width), second_sums)
            paired.value = work.panel + 1
        with k.when(~(is_done | pairs)):
            plain(work)

    return multiply


@cache
def _subroutines(target: Target, dtype: np.dtype, width: int) -> np.ndarray:
    return np.array([0, *(load(_two_panels(target, dtype, rows + 1, width)) for rows in range(_MOST_ROWS))])


def _two_panels(target: Target, dtype: np.dtype, rows: int, width: int) -> Function:
    f = Function(target, 11)
    a, row_offsets, run_offsets, runs, run_length, row_step, panel, first_result, _, _, second_result = f.parameters
    row_dtype, sum_dtype = types_for(dtype)
    sums = [[f.variable(0.0, sum_dtype, width) for _ in range(rows)] for _ in range(2)]
    with f.loop(0, runs) as run:
        origin = f.at(a, row_dtype) + f.at(run_offsets, I64)[run]
        starts = [origin + f.at(row_offsets, I64)[row] for row in range(rows)]
        with f.loop(0, run_length) as d:
            for side, totals in enumerate(sums):
                line = f.at(panel, dtype) + ((runs * side + run) * run_length + d) * width
                add_line(f, totals, [start + d * row_step for start in starts], line)
    for result, totals in zip((first_result, second_result), sums):
        for row, total in enumerate(totals):
            f.at(result, sum_dtype)[row * width] = total.value
    return f
