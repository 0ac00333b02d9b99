"""Copies rows that are each a few short runs, such as the windows of an image with three channels."""

import numpy as np

from trunkline.graph.dims import product
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.loop_nest import loop_nest
from trunkline.providers.strided import Axis, View, merged
from trunkline.providers.terms import Term

_MOST_RUNS, _LONGEST_RUN = 16, 64


def unfold(k: Kernel, source: View, target: View, row_rank: int) -> None:
    """The axes from `row_rank` on lie within a row, and have constant sizes."""
    views = [source, target]
    rows, within = merged(range(row_rank), views), merged(range(row_rank, source.rank), views)
    *runs, run = within or [Axis(1, (1, 1))]
    sizes = [int(axis.size) for axis in runs]
    if not (runs and run.strides == (1, 1) and run.size <= _LONGEST_RUN and product(sizes) <= _MOST_RUNS):
        loop_nest(k, Term.load(source), target)
        return
    total = product(axis.size for axis in rows)
    each, k.tiles = k.tiling(blocks, 2, total, 4 * product(sizes))
    with k.grid(*k.share(k.tile, each, total), [k.size(axis.size) for axis in rows]) as (_, row):
        for position in np.ndindex(*sizes):
            coordinates = [*row, *map(k.const, position)]
            start, end = (
                k.pointer(view) + k.dot(coordinates, [k.size(axis.strides[side]) for axis in (*rows, *runs)])
                for side, view in enumerate(views)
            )
            end.store(start.load(int(run.size)))
