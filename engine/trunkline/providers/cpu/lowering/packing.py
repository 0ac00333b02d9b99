"""Lays out the right operand of a product in panels, so that the register tile reads it straight through."""

import math
from functools import partial

import numpy as np

from trunkline.graph.dims import ceil_div, product, symbols_in
from trunkline.providers.cpu.kernels.pack import pack
from trunkline.providers.cpu.kernels.register_tile import panel_width
from trunkline.providers.cpu.lowering.registry import CpuLowering
from trunkline.providers.strided import Buffer, View
from trunkline.weights import allocate, derive


def packed(low: CpuLowering, b: View, batch_rank: int) -> View:
    """[batch..., depth..., column] as [batch..., panel, depth, width]. A constant is packed once, at load."""
    batch, depth, columns = b.shape[:batch_rank], product(b.shape[batch_rank:-1]), b.shape[-1]
    width = panel_width(low.target, b.dtype, columns if isinstance(columns, int) else None, may_be_wide=True)
    source = b.buffer.weight
    if source is None or symbols_in((*b.shape, b.offset)):
        panels = View.new(b.dtype, (*batch, ceil_div(columns, width), depth, width))
        matrix = low.reshaped(b, (*batch, depth, columns))
        low.launch(pack, matrix, panels)
        return panels
    transform = f"panels {width} {batch_rank} {b.shape} {b.strides} {b.offset}"
    panels_weight = derive(transform, [source], lambda: panels_of(b.over(source.array), batch_rank, width))
    if b.is_whole_buffer:
        # The view is cut loose from the source, which must not be kept alive by its own recipe.
        layout = View(Buffer(b.buffer.nbytes), b.dtype, b.shape, b.strides)
        source.give_way_to(panels_weight, partial(unpacked, layout, source.shape))
    return View.of(panels_weight)


def panels_of(b: np.ndarray, batch_rank: int, width: int) -> np.ndarray:
    batch, depth, columns = b.shape[:batch_rank], b.shape[batch_rank:-1], b.shape[-1]
    panels = allocate((*batch, -(-columns // width), math.prod(depth), width), b.dtype)
    by_panel = np.moveaxis(panels.reshape(*batch, -1, *depth, width), batch_rank, 0)
    for panel, start in zip(by_panel, range(0, columns, width)):
        part = b[..., start : start + width]
        panel[..., : part.shape[-1]] = part
    return panels


def unpacked(layout: View, shape: tuple[int, ...], panels: np.ndarray) -> np.ndarray:
    source = np.empty(shape, panels.dtype)
    target = layout.over(source)
    side_by_side = panels.swapaxes(-2, -3).reshape(*panels.shape[:-3], panels.shape[-2], -1)
    target[...] = side_by_side[..., : target.shape[-1]].reshape(target.shape)
    return source
