"""Packs a product's right operand that is only known at run time."""

from trunkline.graph.dims import product
from trunkline.providers.cpu.jit import F32
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.transpose import columns_from_rows
from trunkline.providers.strided import View


def pack(k: Kernel, b: View, panels: View) -> None:
    """[batch..., depth, column] as [batch..., panel, depth, width]."""
    grid, depth, width, columns = panels.shape[:-2], panels.shape[-2], int(panels.shape[-1]), b.shape[-1]
    each, k.tiles = k.tiling(blocks, 2, product(grid), depth * width // 2)
    source, target, step = k.pointer(b), k.pointer(panels), k.stride(b.strides[-1])
    with k.grid(*k.share(k.tile, each, product(grid)), [k.size(size) for size in grid]) as (position, (*batch, panel)):
        start = source + k.dot(batch, [k.stride(stride) for stride in b.strides[:-2]])
        first, stop = k.share(panel, width, columns)
        lines = target + position * k.size(depth * width)
        if b.dtype == F32 and b.strides[-2] == 1:
            columns_from_rows(k, start + first * step, b.strides[-1], stop - first, depth, lines, width)
            return
        with k.loop(0, k.size(depth)) as d:
            line, row = lines + d * width, start + d * k.stride(b.strides[-2])
            line.store(k.const(0.0, b.dtype, width))
            for column, lanes in k.spans(first, stop, columns, width):
                line[column - first] = (row + column * step).load(lanes, step).splat(lanes)
