"""Winograd's 3x3 convolution: m x m outputs from (m + 2)^2 multiplications, not 9 m^2.

One kernel transforms every input tile. A second multiplies the tiles by transformed filters, point by point of the
transform, and turns each result back into pixels while it is still in the cache.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div, product
from trunkline.providers.cpu.jit import F32, I64, Pointer, Val
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.epilogue import Epilogue, Finished
from trunkline.providers.cpu.kernels.register_tile import ROWS, UNROLL, strip_count, strips, subroutines
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

# Points on both sides of 1 keep the rounding error several times below that of the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_BLOCK_BYTES = 256 << 10


class Transforms(NamedTuple):
    inputs: np.ndarray
    filters: np.ndarray
    outputs: np.ndarray


@cache
def transforms(side: int) -> Transforms:
    """Toom-Cook's matrices for `side` outputs: evaluation at the points and at infinity, and interpolation."""
    points = np.array(_POINTS[side], float)
    others = [np.delete(points, index) for index in range(len(points))]
    inputs = [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others)])
    filters = np.vstack([points[:, None] ** np.arange(3) / scales[:, None], np.eye(3)[-1]])
    outputs = np.vstack([points[:, None] ** np.arange(side), np.eye(side)[-1]]).T
    return Transforms(np.array(inputs), filters, outputs)


def tile_grid(out: View, side: int) -> tuple[Dim, Dim, Dim]:
    return out.shape[0], ceil_div(out.shape[2], side), ceil_div(out.shape[3], side)


def transform_inputs(k: Kernel, x: View, pads: Sequence[Dim], grid: Sequence[Dim], side: int, tiles: View) -> None:
    """`x` is [batch, channel, y, x] with contiguous channels, and is padded here. `tiles` is [point, tile, channel]."""
    channels, span, total = int(x.shape[1]), side + 2, product(grid)
    each, k.tiles = k.tiling(blocks, 2, total, channels * span * span // 2)
    source, target, zeros = k.pointer(x), k.pointer(tiles), k.constants(np.zeros(channels, F32))
    pixels = k.array(I64, span * span)
    with k.grid(*k.share(k.tile, each, total), [k.size(size) for size in grid]) as (tile, (image, row, column)):
        with k.loop(0, span) as i, k.loop(0, span) as j:
            y, z = row * side + i - k.size(pads[0]), column * side + j - k.size(pads[1])
            inside = (y >= 0) & (y < k.size(x.shape[2])) & (z >= 0) & (z < k.size(x.shape[3]))
            pixel = source + k.dot([image, y, z], [k.size(x.strides[axis]) for axis in (0, 2, 3)])
            pixels[i * span + j] = inside.select(pixel.address(), zeros.address())
        for channel, lanes in k.spans(0, k.size(channels), channels, k.target.lanes):
            start, step = target + tile * k.size(channels) + channel, k.size(tiles.strides[0])
            _both_ways(
                k,
                transforms(side).inputs,
                lambda index, at=channel, lanes=lanes: (k.at(pixels[index], F32) + at).load(lanes),  # type: ignore[misc]
                lambda index, start=start, step=step: start + index * step,  # type: ignore[misc]
                lanes,
            )


def multiply_tiles(k: Kernel, tiles: View, panels: View, side: int, result: Term, out: View) -> None:
    """`panels` is [panel, point, channel, width]. `out` and the epilogue's operands are [batch, channel, y, x]."""
    (panel_count, points, depth, width), grid = map(int, panels.shape), tile_grid(out, side)
    row_block, row_blocks, panel_block, panel_blocks = k.tiling(_tiling, 4, product(grid), panel_count, points * depth)
    k.tiles = row_blocks * panel_blocks
    row_index, panel_index = k.unravel(k.tile, [0, k.size(panel_blocks)])
    first, last = k.share(row_index, row_block, product(grid))
    source, filters, channels = k.pointer(tiles), k.pointer(panels), k.size(depth)
    tile_for = k.constants(subroutines(k.target, F32, width, True))
    row_offsets = k.constants(np.arange(ROWS) * depth)  # its first entry also serves as the one run's offset
    point_stride = row_block * width + 16  # the odd line keeps the points from sharing cache sets
    sums, step = k.scratch(F32, points * point_stride), k.size(point_stride)
    count = strip_count(last - first, ROWS)
    round_bytes = (k.const(4 * width * UNROLL) + count - 1) // count
    strip_bytes = round_bytes * (channels // UNROLL)
    with k.loop(*k.share(panel_index, panel_block, panel_count)) as panel:
        with k.loop(0, points) as point:
            weights = filters + (panel * points + point) * channels * width
            for strip, top, height in strips(k, last - first, ROWS):
                ahead = (weights + channels * width).address() + strip * strip_bytes
                rows = source + point * k.size(tiles.strides[0]) + (first + top) * channels
                into = sums + point * step + top * width
                operands = rows, row_offsets, row_offsets, 1, channels, 1, weights
                k.call(tile_for[height], *operands, into, ahead, round_bytes)
        with k.grid(first, last, [k.size(size) for size in grid]) as (tile, coordinates):
            _store_tile(
                k, sums + (tile - first) * width, step, side, coordinates, Epilogue(k, result, out, 1), panel, width
            )


def _store_tile(
    k: Kernel, sums: Pointer, step: Val, side: int, tile: Sequence[Val], epilogue: Epilogue, panel: Val, width: int
) -> None:
    pixels, lanes, (image, row, column) = k.array(F32, side * side * width), k.target.lanes, tile
    with k.loop(0, width, lanes) as part:
        _both_ways(
            k,
            transforms(side).outputs,
            lambda index: (sums + index * step + part).load(lanes),
            lambda index: pixels + index * width + part,
            lanes,
        )
    height, breadth = (k.size(size) for size in epilogue.out.shape[2:])
    with (
        k.loop(0, (height - row * side).at_most(side)) as i,
        k.loop(0, (breadth - column * side).at_most(side)) as j,
    ):
        at = [image, row * side + i, column * side + j]

        def pixel_of(view: View) -> Pointer:
            return k.pixels(view)(*at)

        epilogue.store([Finished(pixels + (i * side + j) * width, pixel_of)], panel * width, width)


def _both_ways(
    k: Kernel, matrix: np.ndarray, load: Callable[[Val], Val], place: Callable[[Val], Pointer], lanes: int
) -> None:
    """matrix @ X @ matrix.T, where the elements of X are vectors, numbered row by row."""
    outputs, inputs = matrix.shape
    halfway = k.array(F32, outputs * inputs * lanes)
    with k.loop(0, inputs) as column:
        for row, value in enumerate(_apply(matrix, [load(column + row * inputs) for row in range(inputs)])):
            halfway[(column + row * inputs) * lanes] = value
    with k.loop(0, outputs) as line:
        values = [(halfway + (line * inputs + index) * lanes).load(lanes) for index in range(inputs)]
        for index, value in enumerate(_apply(matrix, values)):
            place(line * outputs + index).store(value)


def _apply(matrix: np.ndarray, values: Sequence[Val]) -> list[Val]:
    results = []
    for row in matrix:
        (factor, first), *rest = sorted(
            ((c, v) for c, v in zip(row.tolist(), values) if c), key=lambda term: term[0] != 1
        )
        total = first * factor
        for factor, value in rest:
            total = total + value if factor == 1 else total - value if factor == -1 else value.fma(factor, total)
        results.append(total)
    return results


def _tiling(threads: int, tiles: int, panels: int, depth: int) -> tuple[int, int, int, int]:
    """(tiles in a block, such blocks, panels in a block, such blocks). Large filters are read only a few times."""
    most_rows = min(max(_BLOCK_BYTES // (4 * depth), 2 * ROWS), 5 * ROWS) if panels * depth <= 1 << 15 else 10 * ROWS
    row_block = -(-tiles // (-(-tiles // most_rows) * ROWS)) * ROWS
    per_tile, _ = blocks(threads, tiles * panels, depth)
    panel_block = -(-panels // -(-panels // max(per_tile // min(row_block, tiles), 1)))
    return row_block, -(-tiles // row_block), panel_block, -(-panels // panel_block)
