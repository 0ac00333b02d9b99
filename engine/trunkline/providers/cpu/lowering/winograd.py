"""When a convolution is worth Winograd's transform, and its filters in that form."""

import numpy as np

from trunkline.graph.dims import product, symbols_in
from trunkline.ops.windows import Window
from trunkline.providers.cpu.jit import F32
from trunkline.providers.cpu.kernels.register_tile import panel_width
from trunkline.providers.cpu.kernels.winograd import multiply_tiles, tile_grid, transform_inputs, transforms
from trunkline.providers.cpu.lowering.registry import CpuLowering
from trunkline.providers.strided import View
from trunkline.providers.terms import Term
from trunkline.weights import Weight, allocate, derive

_FEWEST_CHANNELS = 16
_MOST_FILTERS_FOR_LARGE_TILES = 128 * 256
"""Tiles of 4 make the filters four times their size, and then reading them takes longer than the arithmetic saved."""


def suits_winograd(window: Window, weights: Weight) -> bool:
    plain = (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    if not plain or weights.dtype != F32:
        return False
    tiny = not symbols_in(window.output) and min(window.output) < 4
    return min(weights.shape[:2]) >= _FEWEST_CHANNELS and not tiny


def lower_winograd(low: CpuLowering, x: View, weights: View, window: Window, result: Term, out: View) -> None:
    """`x` has contiguous channels."""
    source, (filters, channels) = weights.buffer.weight, map(int, weights.shape[:2])
    assert source
    side = 4 if filters * channels <= _MOST_FILTERS_FOR_LARGE_TILES else 2
    width, grid, points = panel_width(low.target, F32, filters), tile_grid(out, side), (side + 2) ** 2
    transform = f"winograd {side} {width} {weights.shape} {weights.strides} {weights.offset}"
    panels = View.of(derive(transform, [source], lambda: _transformed(weights.over(source.array), side, width)))
    source.page_out()
    tiles = View.new(F32, (points, product(grid) * channels + 16))  # the odd line keeps points off one cache set
    low.launch(transform_inputs, x, window.pads_before, grid, side, tiles)
    low.launch(multiply_tiles, tiles, panels, side, result, out)


def _transformed(weights: np.ndarray, side: int, width: int) -> np.ndarray:
    """[panel, point, channel, width]"""
    filters, channels = weights.shape[:2]
    matrix = np.kron(transforms(side).filters, transforms(side).filters)
    panels = allocate((-(-filters // width), len(matrix), channels, width), F32)
    for panel, start in zip(panels, range(0, filters, width)):
        part = weights[start : start + width].reshape(-1, channels, 9).transpose(1, 2, 0).astype(float, order="C")
        # A small product for each channel, since a large one would set BLAS's threads spinning beside ours.
        panel[..., : part.shape[-1]] = (matrix @ part).swapaxes(0, 1)
    return panels
