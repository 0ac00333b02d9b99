"""Bilinear GridSample. Each output pixel finds its four neighbours once, and blends all their channels."""

from trunkline.graph.dims import product
from trunkline.providers.cpu.jit import F32, I64, Val
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.strided import View


def grid_sample(k: Kernel, x: View, grid: View, align_corners: bool, zeros_outside: bool, out: View) -> None:
    """`x` and `out` have contiguous channels. Without `zeros_outside`, the border repeats."""
    pixels, channels = grid.shape[:3], x.shape[1]
    each, k.tiles = k.tiling(blocks, 2, product(pixels), channels + 32)

    def taps(unit: Val, axis: int) -> list[tuple[Val, Val]]:
        size = k.size(x.shape[axis]).to(F32)
        position = (unit + 1.0) * 0.5 * (size - 1.0) if align_corners else ((unit + 1.0) * size - 1.0) * 0.5
        position = position if zeros_outside else position.at_least(0.0).at_most(size - 1.0)
        pairs = []
        for index in (position.apply("floor"), position.apply("floor") + 1.0):
            inside, weight = (index >= 0.0) & (index < size), 1.0 - abs(position - index)
            place = inside.select(index, 0.0).to(I64).at_most(k.size(x.shape[axis]) - 1)
            weighs = inside if zeros_outside else inside | index.differs(index)
            pairs.append((place * k.stride(x.strides[axis]), weighs.select(weight, 0.0)))
        return pairs

    with k.grid(*k.share(k.tile, each, product(pixels)), [k.size(size) for size in pixels]) as (_, pixel):
        point = k.pointer(grid) + k.dot(pixel, [k.stride(stride) for stride in grid.strides[:3]])
        target = k.pixels(out)(*pixel)
        image = k.pointer(x) + pixel[0] * k.stride(x.strides[0])
        rows, columns = taps(point[k.stride(grid.strides[3])], 2), taps(point[0], 3)
        corners = [(image + down + across, high * wide) for down, high in rows for across, wide in columns]
        for channel, lanes in k.spans(0, k.size(channels), channels, 2 * k.target.lanes):
            total = k.const(0.0, F32)
            for start, weight in corners:
                total = weight.fma((start + channel).load(lanes), total)
            target[channel] = total
