"""A copy between two layouts whose innermost axes differ, in blocks that are turned in registers."""

from trunkline.graph.dims import ceil_div, product
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.transpose import transposed
from trunkline.providers.strided import Axis, View, merged

_SHORTEST = 4
_PATCH = 64


def crossing(source: View, out: View) -> tuple[list[Axis], Axis, Axis] | None:
    """The other axes, the one contiguous in `source` and the one contiguous in `out`, if blocks are worth turning."""
    *others, written = merged(out.order, [out, source]) or [Axis(1, (0, 0))]
    read = next((axis for axis in others if axis.strides[1] == 1), None)
    if not read or written.strides[0] != 1 or written.strides[1] in (0, 1) or out.dtype.itemsize != 4:
        return None
    if any(isinstance(axis.size, int) and axis.size < _SHORTEST for axis in (read, written)):
        return None
    return [axis for axis in others if axis is not read], read, written


def relayout(k: Kernel, source: View, out: View) -> None:
    axes = crossing(source, out)
    assert axes
    (others, read, written), side = axes, min(k.target.lanes, 8)
    grid = [*(axis.size for axis in others), ceil_div(read.size, _PATCH), ceil_div(written.size, _PATCH)]
    each, k.tiles = k.tiling(blocks, 2, product(grid), _PATCH * _PATCH // 2)
    read_step, write_step = k.size(written.strides[1]), k.size(read.strides[0])
    with k.grid(*k.share(k.tile, each, product(grid)), [k.size(size) for size in grid]) as (_, (*outer, down, across)):
        target, origin = (
            k.pointer(view) + k.dot(outer, [k.stride(axis.strides[position]) for axis in others])
            for position, view in enumerate((out, source))
        )
        for row, rows in k.spans(*k.share(down, _PATCH, read.size), read.size, side):
            for column, columns in k.spans(*k.share(across, _PATCH, written.size), written.size, side):
                lines = [(origin + (column + extra) * read_step + row).load(rows) for extra in range(columns)]
                for extra, line in enumerate(transposed(lines)):
                    target[(row + extra) * write_step + column] = line
