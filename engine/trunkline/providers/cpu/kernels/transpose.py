"""Transposes between a few contiguous rows and a panel, in square blocks held in registers."""

from trunkline.graph import Dim
from trunkline.providers.cpu.jit import Pointer, Val
from trunkline.providers.cpu.jit.values import vector_of
from trunkline.providers.cpu.kernel import Kernel


def columns_from_rows(
    k: Kernel, rows: Pointer, stride: Dim, count: Val, length: Dim | Val, panel: Pointer, width: int
) -> None:
    """panel[c, r] = rows[r, c]. Lanes from `count` on repeat the last row."""
    side, step = _side(k), k.size(stride)
    with k.loop(0, width, side) as top:
        starts = [rows + (top + row).at_most(count - 1) * step for row in range(side)]
        for column, lanes in k.spans(0, length if isinstance(length, Val) else k.size(length), length, side):
            for extra, vector in enumerate(transposed([(start + column).load(lanes) for start in starts])):
                panel[(column + extra) * width + top] = vector


def rows_from_columns(
    k: Kernel, panel: Pointer, width: int, rows: Pointer, stride: Dim, count: Val, length: Dim
) -> None:
    """rows[r, c] = panel[c, r] for r below `count`."""
    side, step = _side(k), k.size(stride)
    with k.loop(0, count, side) as top:
        starts = [rows + (top + row).at_most(count - 1) * step for row in range(side)]
        for column, lanes in k.spans(0, k.size(length), length, side):
            vectors = transposed([(panel + (column + extra) * width + top).load(side) for extra in range(lanes)])
            # Backwards, so that the true last row overwrites the spare lanes that were sent to its place.
            for start, vector in reversed(list(zip(starts, vectors))):
                start[column] = vector


def transposed(rows: list[Val]) -> list[Val]:
    side = len(rows)
    if rows[0].lanes != side or side == 1 or side & (side - 1):
        return [vector_of([row.lane(lane) for row in rows]) for lane in range(rows[0].lanes)]
    block = side // 2
    while block:  # swaps the off-diagonal blocks, at every scale
        low = [lane if not lane & block else side + lane - block for lane in range(side)]
        high = [lane + block if not lane & block else side + lane for lane in range(side)]
        rows = [
            rows[row ^ block].shuffle(high, rows[row]) if row & block else rows[row].shuffle(low, rows[row ^ block])
            for row in range(side)
        ]
        block //= 2
    return rows


def _side(k: Kernel) -> int:
    return min(k.target.lanes, 8)
