"""Gather: rows picked by indices that come from data, and so are checked."""

from functools import partial

from trunkline.graph.dims import product
from trunkline.providers.cpu.jit import I64
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.lookup import outside_of
from trunkline.providers.strided import View


def gather(k: Kernel, data: View, indices: View, axis: int, out: View) -> None:
    """All three views are row-major."""
    outer, size, inner = product(data.shape[:axis]), data.shape[axis], product(data.shape[axis + 1 :])
    count = product(indices.shape)
    each, k.tiles = k.tiling(blocks, 2, outer * count, inner + 4)
    k.explain = partial(outside_of, [(size, axis)])
    source, picks, target, length, row = (
        k.pointer(data),
        k.pointer(indices),
        k.pointer(out),
        k.size(size),
        k.size(inner),
    )
    with k.grid(*k.share(k.tile, each, outer * count), [k.size(outer), k.size(count)]) as (position, (block, pick)):
        index = picks[pick].to(I64)
        with k.when((index >= length) | (index < -length)):
            k.leave(index)  # never 0, since the axis is not empty
        start = source + (block * length + (index < 0).select(index + length, index)) * row
        for column, lanes in k.spans(0, row, inner, 2 * k.target.lanes):
            target[position * row + column] = (start + column).load(lanes)
