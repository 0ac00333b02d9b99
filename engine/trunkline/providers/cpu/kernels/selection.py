"""TopK for a small k. Most of a row cannot beat the worst value kept so far, and is passed over a vector at a time."""

import math

from trunkline.graph.dims import product
from trunkline.providers.cpu.jit import I64, Pointer, Val
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.strided import View


def top_k(k: Kernel, x: View, largest: bool, values: View, positions: View) -> None:
    """Along the last axis of each view. Ties go to the lower position, and NaN ranks with infinity."""
    *grid, length = x.shape
    count, step = int(values.shape[-1]), k.stride(x.strides[-1])
    each, k.tiles = k.tiling(blocks, 2, product(grid), length + 64 * count)
    keys, places = k.array(x.dtype, count), k.array(I64, count)

    def key(value: Val) -> Val:
        if x.dtype.kind != "f":
            return value if largest else ~value
        value = value.differs(value).select(math.inf, value)
        return value if largest else -value

    with k.grid(*k.share(k.tile, each, product(grid)), [k.size(size) for size in grid]) as (_, outer):
        row, best, found = (
            k.pointer(view) + k.dot(outer, [k.stride(stride) for stride in view.strides[:-1]])
            for view in (x, values, positions)
        )
        keys[0] = 0  # the first insertion looks at it
        with k.loop(0, count) as index:
            _insert(k, keys, places, index, key(row[index * step]), index)
        for start, lanes in k.spans(0, k.size(length - count), length - count, 2 * k.target.lanes):
            beats = key((row + (start + count) * step).load(lanes, step)).splat(lanes) > keys[count - 1]
            left = k.variable(beats.to(I64) if lanes == 1 else beats.bitmask())
            with k.while_(lambda left=left: left.value.differs(0)):  # type: ignore[misc]
                index = start + count + ((left.value - 1) & ~left.value).apply("ctpop")
                left.value &= left.value - 1
                with k.when((candidate := key(row[index * step])) > keys[count - 1]):
                    _insert(k, keys, places, k.const(count - 1), candidate, index)
        with k.loop(0, count) as rank:
            best[rank * k.stride(values.strides[-1])] = row[places[rank] * step]
            found[rank * k.stride(positions.strides[-1])] = places[rank]


def _insert(k: Kernel, keys: Pointer, places: Pointer, free: Val, key: Val, place: Val) -> None:
    """The entries before `free` are in falling order."""
    slot = k.variable(free)
    with k.while_(lambda: (slot.value > 0) & (keys[(slot.value - 1).at_least(0)] < key)):
        keys[slot.value], places[slot.value] = keys[slot.value - 1], places[slot.value - 1]
        slot.value -= 1
    keys[slot.value], places[slot.value] = key, place
