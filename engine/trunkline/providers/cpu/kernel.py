"""A kernel: the function that computes one tile, and the arguments that a run must give it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div, symbol
from trunkline.providers import Sizes
from trunkline.providers.cpu.jit import I64, Function, Pointer, Target, Val
from trunkline.providers.strided import Buffer, View
from trunkline.weights import intern
from trunkline.weights.memory import ALIGNMENT

# Numbered apart from any graph's symbols.
_tiling_symbols = count(10**9)


class Tiling(NamedTuple):
    choose: Callable[..., Sequence[int]]
    sizes: tuple[Dim, ...]


class Kernel(Function):
    """Tiles run in any order on any thread, so no two may write the same element.

    Whatever comes through `size`, `stride` and `pointer` is an argument, which keeps the code the same for all shapes
    and layers. A Python number is compiled in.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target, 4)
        table, bases, self.tile, scratch = self.parameters
        with self.at_entry():
            self._table, self._bases, self._scratch = self.at(table, I64), self.at(bases, I64), self.at(scratch)
        self.tilings: dict[Tiling, tuple[Dim, ...]] = {}
        self.arguments: list[Dim | Buffer] = []
        self.tiles: Dim = 1
        self.tiles_in_order = False
        """Whether a tile may count on all earlier ones having been started."""
        self.scratch_bytes: Dim = 0
        self.explain: Callable[[int, Sizes], str] = lambda value, _: str(value)
        """What it means when a tile calls `leave` with this value, which is not 0, in a run of these sizes."""

    def size(self, dim: Dim | Buffer) -> Val:
        self.arguments.append(dim)
        with self.at_entry():
            return self._table[len(self.arguments) - 1]

    def stride(self, dim: Dim) -> Val | int:
        """0 and 1 are compiled in, since they change how a vector is loaded."""
        return dim if isinstance(dim, int) and dim in (0, 1) else self.size(dim)

    def pointer(self, view: View) -> Pointer:
        base, offset = self.size(view.buffer), self.size(view.offset)
        with self.at_entry():
            return self.at(self._bases[base], view.dtype) + offset

    def pixels(self, view: View) -> Callable[..., Pointer]:
        """From an image, a row and a column of [batch, channel, y, x] to that pixel's first channel."""
        start, strides = self.pointer(view), [self.stride(view.strides[axis]) for axis in (0, 2, 3)]
        return lambda *at: start + self.dot(at, strides)

    def constants(self, values: np.ndarray) -> Pointer:
        return self.pointer(View.of(intern(values)))

    def scratch(self, dtype: np.dtype, length: Dim) -> Pointer:
        """Aligned memory for this tile alone. It holds leftovers."""
        start = self.size(self.scratch_bytes)
        self.scratch_bytes += ceil_div(length * dtype.itemsize, ALIGNMENT) * ALIGNMENT
        with self.at_entry():
            return (self._scratch + start).as_type(dtype)

    def tiling(self, choose: Callable[..., Sequence[int]], results: int, *sizes: Dim) -> tuple[Dim, ...]:
        """The values of `choose(threads, *sizes)`, called once for each new shape. They must not affect the result."""
        key = Tiling(choose, sizes)
        if key not in self.tilings:
            self.tilings[key] = tuple(symbol(next(_tiling_symbols)) for _ in range(results))
        return self.tilings[key]

    def share(self, index: Val, each: Dim, total: Dim) -> tuple[Val, Val]:
        """The start and end of block `index`, when `total` items go `each` to a block."""
        length = self.size(each)
        return index * length, (index * length + length).at_most(self.size(total))

    def spans(self, start: Val | int, stop: Val, total: Dim | Val, widest: int) -> Iterator[tuple[Val, int]]:
        """Emits the caller's loop body once for each vector width that covering a range takes, so nothing is masked.

        `start` is a multiple of `widest`, and `stop` is too unless it is `total`.
        """
        position = self.const(start)
        if isinstance(total, int):
            widths = [widest] * (total >= widest) + [total % widest] * (total % widest > 0)
        else:
            widths = sorted({widest, min(widest, self.target.lanes), 1}, reverse=True)
        for width in widths:
            end = stop - (stop - position) % width
            with self.loop(position, end, width) as index:
                yield index, width
            position = end


def blocks(threads: int, items: int, item_cost: int, multiple: int = 1) -> tuple[int, int]:
    """(items in a block, blocks). A cost of 1 is about one cycle.

    Blocks are long enough to repay claiming one, short enough to yield within about 0.1 ms, and between those, many
    enough that no thread waits long for the last.
    """
    cost = min(max(items * item_cost // (8 * threads), _LEAST_TILE_COST), _GREATEST_TILE_COST)
    wanted = -(-items // max(cost // max(item_cost, 1), 1))
    each = -(-items // (wanted * multiple)) * multiple
    return each, -(-items // each)


_LEAST_TILE_COST = 12_000
_GREATEST_TILE_COST = 300_000
