"""The kernel for matrix products and convolutions, with a fused epilogue.

The left operand is any strided view [batch..., rows..., depth...]. A convolution is the case where rows are output
pixels and depth is the window, so nothing is ever unfolded in memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from trunkline.graph.dims import product as size_of
from trunkline.providers.cpu.jit import I32, I64, U8, Pointer, Val
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.epilogue import Epilogue, Finished
from trunkline.providers.cpu.kernels.few_rows import with_paired_panels
from trunkline.providers.cpu.kernels.register_tile import (
    ROWS,
    UNROLL,
    Rows,
    Work,
    strip_count,
    strips,
    subroutines,
    tallest_strip,
    types_for,
)
from trunkline.providers.cpu.kernels.shallow import shallow_tiles, suits_shallow
from trunkline.providers.strided import Axis, View, merged
from trunkline.providers.terms import Term

_ROW_BLOCK_BYTES = 160 << 10
_FEWEST_ROWS, _DEEP_ROWS, _MOST_ROWS = 48, 66, 144

Tiles: TypeAlias = Callable[[Kernel, Rows, int, Callable[[View], Pointer]], Callable[[Work], None]]
"""Prepares a block of rows for panels of some width, and returns what multiplies a strip of it by a panel.

The last argument finds the block's batch in a view.
"""


def float_tiles(k: Kernel, rows: Rows, width: int, origin: Callable[[View], Pointer]) -> Callable[[Work], None]:
    return lambda work: work.call(k, subroutines(k.target, work.lines.dtype, width, rows.step == 1, rows.height))


def product(k: Kernel, a: View, panels: View, epilogue: Term, out: View, tiles: Tiles = float_tiles) -> None:
    """`panels` is [batch..., panel, depth, width]; `out` and the epilogue's views are [batch..., rows..., column]."""
    batch_axes, (panel_count, lines, width) = range(panels.rank - 3), panels.shape[-3:]
    row_axes, width = range(len(batch_axes), out.rank - 1), int(width)
    batches, rows = size_of(out.shape[: len(batch_axes)]), size_of(out.shape[len(batch_axes) : -1])
    # One step of a register tile takes a float, two bfloat16 or four bytes of a row.
    sum_dtype, per_step = (I32, 4) if a.dtype == U8 else (types_for(a.dtype)[1], 1)
    depth = size_of(a.shape[out.rank - 1 :]) // per_step
    line_bytes = width * panels.dtype.itemsize
    line_bytes = line_bytes * lines // depth if isinstance(depth, int) and isinstance(lines, int) else line_bytes
    row_block, row_blocks, panel_block, panel_blocks = k.tiling(
        _tiling, 4, batches, rows, panel_count, depth, line_bytes, int(a.dtype == U8)
    )
    k.tiles = batches * row_blocks * panel_blocks

    grid = [k.size(size) for size in (*out.shape[: len(batch_axes)], row_blocks, panel_blocks)]
    *batch, row_index, panel_index = k.unravel(k.tile, grid)
    first_row, last_row = k.share(row_index, row_block, rows)
    first_panel, last_panel = k.share(panel_index, panel_block, panel_count)
    row_count = last_row - first_row

    def origin(view: View) -> Pointer:
        return k.pointer(view) + k.dot(batch, [k.stride(view.strides[axis]) for axis in batch_axes])

    def rows_of(view: View) -> Callable[[Val], Pointer]:
        axes, start = merged(row_axes, [view]), origin(view)
        if len(axes) > 1:
            table = _offsets(k, axes, first_row, last_row, k.scratch(I64, row_block))
            return lambda row: start + table[row]
        stride = k.stride(axes[0].strides[0] if axes else 0)
        return lambda row: start + (first_row + row) * stride

    *runs, run = merged(range(out.rank - 1, a.rank), [a]) or [Axis(1, (1,))]
    run_count = size_of(axis.size for axis in runs)
    a_start, b_start = origin(a), origin(panels)
    row_offsets = _offsets(k, merged(row_axes, [a]), first_row, last_row, k.scratch(I64, row_block))
    run_offsets = _offsets(k, runs, k.const(0), k.size(run_count), k.scratch(I64, run_count))
    tallest = tallest_strip(k.target, sum_dtype, width)
    block = Rows(a_start, row_offsets, run_offsets, run_count, run.size, run.strides[0], row_count, row_block, tallest)
    finish = Epilogue(k, epilogue, out)
    row_in = {view: rows_of(view) for view in finish.views}

    def start_of(row: Val, view: View) -> Pointer:
        return row_in[view](row)

    if tiles is float_tiles and suits_shallow(panels, epilogue):
        shallow_tiles(k, block, b_start, (first_panel, last_panel), width, finish, start_of)
        return
    multiply = tiles(k, block, width, origin)
    if tiles is float_tiles:
        multiply = with_paired_panels(k, block, width, last_panel, multiply)
    sums, at_once = k.array(sum_dtype, tallest * width), finish.rows_at_once(width)

    # While one panel is in use the next arrives, a little in each strip, so that weights stream at an even rate.
    panel_size, count = k.size(lines) * width, strip_count(row_count, tallest)
    round_bytes = (k.const(line_bytes * UNROLL) + count - 1) // count
    strip_bytes = round_bytes * k.size(run_count) * (k.size(run.size // per_step) // UNROLL)
    with k.loop(first_panel, last_panel) as panel:
        ahead = (panel + 1).equals(k.size(panel_count)).select(0, panel + 1)  # a thread mostly takes tiles in a row
        first_column = panel * width
        for strip in strips(k, row_count, tallest):
            with k.loop(strip.top, strip.top + strip.height) as row:
                finish.prefetch(partial(start_of, row), first_column, width)
            prefetch = (b_start + ahead * panel_size).address() + strip.number * strip_bytes, round_bytes
            multiply(Work(block, strip, panel, b_start + panel * panel_size, sums, prefetch))
            with k.loop(0, strip.height, at_once) as row:
                together = [row, *((row + extra).at_most(strip.height - 1) for extra in range(1, at_once))]
                finished = [Finished(sums + each * width, partial(start_of, strip.top + each)) for each in together]
                finish.store(finished, first_column, width)


def _offsets(k: Kernel, axes: Sequence[Axis], start: Val, stop: Val, table: Pointer) -> Pointer:
    """Fills `table` for these positions in a grid, a line at a time."""
    *outer, inner = axes or [Axis(1, (0,))]
    strides, length, step = [k.size(axis.strides[0]) for axis in outer], k.size(inner.size), k.size(inner.strides[0])
    first_line, last_line = (start // length, (stop + length - 1) // length) if outer else (k.const(0), k.const(1))
    with k.grid(first_line, last_line, [k.size(axis.size) for axis in outer]) as (line, coordinates):
        first, origin = line * length, k.dot(coordinates, strides)
        with k.loop(first.at_least(start), (first + length).at_most(stop)) as position:
            table[position - start] = origin + (position - first) * step
    return table


def _tiling(
    threads: int, batches: int, rows: int, panels: int, depth: int, line_bytes: int, prepares_rows: int
) -> tuple[int, ...]:
    """(rows in a block, such blocks, panels in a block, such blocks). A block of rows stays in L2."""
    row_cost = depth + 16  # a register tile's row takes about a cycle for each step of depth
    per_tile, _ = blocks(threads, batches * rows * panels, row_cost)
    most_rows = min(max(_ROW_BLOCK_BYTES // (4 * depth), _DEEP_ROWS), _MOST_ROWS)
    if panels * depth * line_bytes <= _ROW_BLOCK_BYTES:  # small weights: whole rows, so that memory streams
        most_rows = max(min(per_tile // panels, _FEWEST_ROWS), ROWS) if panels > 1 else max(per_tile, ROWS)
        row_block = -(-rows // (-(-rows // most_rows) * ROWS)) * ROWS
    else:
        if prepares_rows:  # every tile prepares its rows afresh, so it takes fewer of them and more panels
            most_rows = min(max(per_tile // panels, 3 * ROWS), most_rows)
        # With the same number of blocks for each thread, none reads rows that another has written.
        fewest = -(-rows // most_rows)
        even = (count for count in range(fewest, rows // _FEWEST_ROWS + 1) if batches * count % threads == 0)
        row_block = -(-rows // next(even, fewest))
    panel_block = -(-panels // -(-panels // max(per_tile // min(row_block, rows), 1)))
    return row_block, -(-rows // row_block), panel_block, -(-panels // panel_block)
