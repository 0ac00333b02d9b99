"""The kernel for tree ensembles. Nothing in it branches on which way a row goes.

Features first become unsigned keys in the order of their values, with NaN at whichever end a branch wants it, so every
test is one integer comparison. A block of rows then takes each tree in two stages:

- The crown, or top levels, has few tests, so all of them are made for all rows, a vector of bytes at a time. The bytes
  are bins: the rank of a key among the thresholds that crowns compare it with. A small tree is all crown.
- From the exit that it reached, a row walks the rest, in step with other rows to hide the latency of each load.

Rows that do not fill a group walk alone, through several trees in step. Either way leaves are combined in the order of
the trees, so a row's result does not depend on its batch.
"""

from collections.abc import Callable, Sequence

import numpy as np

from trunkline.graph.dims import ceil_div
from trunkline.ops.ml.forest import AGGREGATES
from trunkline.providers.cpu.jit import I64, U8, Pointer, Val, Variable
from trunkline.providers.cpu.jit.values import vector_of
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.elements import OPERATIONS
from trunkline.providers.cpu.kernels.tree_packing import PackedForest, TreeField, column_bits
from trunkline.providers.strided import View
from trunkline.weights import Weight

WALKERS = 8
"""Walks made in step. More would spill out of x86's registers."""
_SWEEP_VECTORS = 6
_STEPS_BETWEEN_CHECKS = 4
_MOST_ROWS, _MOST_COSTLY_ROWS = 384, 192
_COSTLY_ROW = 4000
_BLOCK_KEY_BYTES = 256 << 10
_I8 = np.dtype(np.int8)
_OPERATORS = {"SUM": "Add", "MIN": "Min", "MAX": "Max"}


def trees(k: Kernel, x: View, forest: PackedForest[Weight], leaves: View | None, aggregate: str, out: View) -> None:
    """`x` and `out` are row-major matrices. `leaves` is the table of leaves, if it has more than one column."""
    _Block(k, x, forest, leaves, aggregate, out).compute()


def _tiling(threads: int, rows: int, row_cost: int, row_bytes: int, sweep_rows: int) -> tuple[int, int]:
    """(rows in a block, blocks). Every block reads the whole forest, so it is long unless threads would idle.

    A run can only pause between blocks, so those of a large forest are shorter.
    """
    most = min(max(_BLOCK_KEY_BYTES // row_bytes, WALKERS), _MOST_ROWS if row_cost < _COSTLY_ROW else _MOST_COSTLY_ROWS)
    worth_a_thread, _ = blocks(threads, rows, row_cost, WALKERS)
    each = min(max(worth_a_thread, -(-rows // threads)), most)
    multiple = sweep_rows if each >= sweep_rows else WALKERS
    each = -(-each // multiple) * multiple
    return each, -(-rows // each)


class _Block:
    def __init__(
        self, k: Kernel, x: View, forest: PackedForest[Weight], leaves: View | None, aggregate: str, out: View
    ) -> None:
        self.k, self.aggregate, self.dtype = k, aggregate, out.dtype
        self.forest = PackedForest(*(k.pointer(View.of(part)) for part in forest))
        self.leaves = k.pointer(leaves) if leaves else None
        self.key_dtype, self.columns = forest.columns.dtype, forest.columns.shape[1]
        self.tree_count, self.search_count = k.size(forest.trees.shape[0]), k.size(forest.searches.shape[0])
        self.targets, self.bits = int(out.shape[1]), column_bits(self.columns)
        self.sweep_rows = 4 * k.target.lanes * _SWEEP_VECTORS

        row_cost = int(forest.trees.array[:, TreeField.DEPTH_BELOW_CROWN].sum()) + 3 * forest.trees.shape[0]
        row_bytes = self.columns * self.key_dtype.itemsize
        block, k.tiles = k.tiling(_tiling, 2, x.shape[0], row_cost + self.columns, row_bytes, self.sweep_rows)
        first, last = k.share(k.tile, block, x.shape[0])
        self.rows, self.block, self.x_stride = last - first, k.size(block), k.size(x.shape[1])
        self.x = k.pointer(x).as_type(self.key_dtype) + first * self.x_stride
        self.out = k.pointer(out) + first * self.targets

        swept = ceil_div(block, self.sweep_rows) * self.sweep_rows
        self.keys = k.scratch(self.key_dtype, block * self.columns)
        self.bins = k.scratch(_I8, swept * forest.searches.shape[0])
        self.exits = k.scratch(U8, swept)
        # Trees that serve one target each add to a run of rows, so their totals are kept transposed.
        self.transposed = leaves is None and self.targets > 1
        self.totals = k.scratch(self.dtype, block * self.targets) if self.transposed else self.out

    def compute(self) -> None:
        k = self.k
        with k.loop(0, self.rows) as row:
            self._make_keys(row)
            with k.loop(0, self.targets) as target:
                self._total(row, target).store(AGGREGATES[self.aggregate][1])
        grouped = self.rows - self.rows % WALKERS
        with k.when(grouped > 0):
            self._make_bins(grouped)
            with k.loop(0, self.tree_count) as tree:
                self._rows_together(self.forest.trees + tree * TreeField.COUNT, grouped)
        with k.loop(grouped, self.rows) as row:
            self._row_alone(row)
        if self.transposed:
            with k.loop(0, self.rows) as row, k.loop(0, self.targets) as target:
                self.out[row * self.targets + target] = self._total(row, target).load()

    def _total(self, row: Val, target: Val) -> Pointer:
        return self.totals + (target * self.block + row if self.transposed else row * self.targets + target)

    def _make_keys(self, row: Val) -> None:
        lanes, features = self.k.target.lanes, self.x + row * self.x_stride
        signed, sign_bit = np.dtype(f"i{self.key_dtype.itemsize}"), 8 * self.key_dtype.itemsize - 1
        keys = self.keys + row * self.columns
        with self.k.loop(0, self.columns, lanes) as column:
            sources = self.forest.columns + column
            bits = features.gather(sources.load(lanes).bits_as(signed))
            flips = (bits.bits_as(signed) >> sign_bit).bits_as(self.key_dtype) | (1 << sign_bit)
            values = bits.bits_as(self.dtype)
            keys[column] = values.equals(values).select(bits ^ flips, (sources + self.columns).load(lanes))
        keys[0] = 0

    def _make_bins(self, rows: Val) -> None:
        """Bins are signed, because vectors of bytes compare that way, and lie in one piece for each sweep."""
        k = self.k
        with k.loop(0, self.search_count) as search:
            column, start, depth = (self.forest.searches[search * 3 + field] for field in range(3))
            edges, bias = self.forest.edges + start, (k.const(1) << depth) + 128
            with k.loop(0, rows, WALKERS) as row:
                keys = self.keys + (row * self.columns + column)
                places = [k.variable(1) for _ in range(WALKERS)]
                with k.loop(0, depth):
                    for lane, place in enumerate(places):
                        place.value += place.value + (keys[lane * self.columns] > edges[place.value]).to(I64)
                within = row % self.sweep_rows
                bins = self.bins + ((row - within) * self.search_count + search * self.sweep_rows + within)
                for lane, place in enumerate(places):
                    bins[lane] = (place.value - bias).to(_I8)

    def _rows_together(self, tree: Pointer, rows: Val) -> None:
        k = self.k
        with k.loop(0, rows, self.sweep_rows) as row:
            self._sweep(tree, row)
        first_exit, depth, target = (
            tree[field] for field in (TreeField.FIRST_EXIT, TreeField.DEPTH_BELOW_CROWN, TreeField.FIRST_TARGET)
        )
        if self.leaves is None:
            with k.when(depth.equals(0)), k.loop(0, rows, WALKERS) as row:
                values = (self.forest.slots + 2 * first_exit).as_type(self.dtype)
                stride = 2 * self.forest.slots.dtype.itemsize // self.dtype.itemsize
                found = [values[self.exits[row + lane].to(I64) * stride] for lane in range(WALKERS)]
                self._combine(self._total(row, target), vector_of(found))
        with k.when(depth.differs(0) | (self.leaves is not None)), k.loop(0, rows, WALKERS) as row:
            places = [k.variable(first_exit + self.exits[row + lane].to(I64)) for lane in range(WALKERS)]
            keys = self.keys + row * self.columns
            self._walk(places, [keys + lane * self.columns for lane in range(WALKERS)], depth)
            if self.leaves is None:
                self._combine(self._total(row, target), vector_of([self._value(place.value) for place in places]))
            else:
                self._each(places, k.const(WALKERS), lambda lane, place: self._add_leaf(row + lane, target, place))

    def _sweep(self, tree: Pointer, first_row: Val) -> None:
        """A row that has reached a test's exit, and is above its bin, moves on to the exit that the test opens."""
        k, lanes = self.k, 4 * self.k.target.lanes
        bins, tests = self.bins + first_row * self.search_count, self.forest.tests + tree[TreeField.FIRST_TEST] * 3
        opened, *exits = (k.variable(0, _I8, lanes) for _ in range(1 + _SWEEP_VECTORS))
        with k.loop(0, tree[TreeField.TESTS] * 3, 3) as test:
            line = bins + tests[test].to(I64) * self.sweep_rows
            last_left, reached = ((tests + test)[field].splat(lanes // 4).bits_as(_I8) for field in (1, 2))
            opened.value += 1
            for vector, exit in enumerate(exits):
                moves = exit.value.equals(reached) & ((line + vector * lanes).load(lanes) > last_left)
                exit.value = moves.select(opened.value, exit.value)
        for vector, exit in enumerate(exits):
            (self.exits + first_row)[vector * lanes] = exit.value.bits_as(U8)

    def _row_alone(self, row: Val) -> None:
        k = self.k
        with k.loop(0, self.tree_count, WALKERS) as first:
            count, table = (self.tree_count - first).at_most(WALKERS), self.forest.trees + first * TreeField.COUNT
            depth = k.variable(0)
            with k.loop(0, count) as lane:
                depth.value = depth.value.at_least(table[lane * TreeField.COUNT + TreeField.DEPTH])
            places = [k.variable(first + (count - 1).at_most(lane)) for lane in range(WALKERS)]
            self._walk(places, [self.keys + row * self.columns] * WALKERS, depth.value)
            targets = table + TreeField.FIRST_TARGET
            self._each(places, count, lambda lane, place: self._add_leaf(row, targets[lane * TreeField.COUNT], place))

    def _walk(self, places: Sequence[Variable], keys: Sequence[Pointer], depth: Val) -> None:
        """Steps until all are at leaves. Asking costs a misprediction, so it is only done while far from `depth`."""
        k, mask, slots = self.k, (1 << self.bits) - 1, self.forest.slots
        left = k.variable(depth)
        with k.while_(lambda: left.value > 0):
            burst = (left.value > 2 * _STEPS_BETWEEN_CHECKS).select(_STEPS_BETWEEN_CHECKS, left.value)
            with k.loop(0, burst):
                for place, row_keys in zip(places, keys):
                    slot = slots + 2 * place.value
                    link = slot[1].to(I64)
                    above = row_keys[link & mask].to(slots.dtype) > slot[0]
                    place.value = (link >> self.bits) + above.to(I64)
            left.value -= burst
            with k.when(left.value > 0):
                links = k.const(0, slots.dtype)
                for place in places:
                    links |= slots[2 * place.value + 1]
                left.value = (links & mask).equals(0).select(0, left.value)

    def _each(self, places: Sequence[Variable], count: Val, visit: Callable[[Val, Val], None]) -> None:
        reached = self.k.array(I64, len(places))
        for index, place in enumerate(places):
            reached[index] = place.value
        with self.k.loop(0, count) as lane:
            visit(lane, reached[lane])

    def _value(self, place: Val) -> Val:
        return (self.forest.slots + 2 * place).as_type(self.dtype).load()

    def _add_leaf(self, row: Val, target: Val, place: Val) -> None:
        totals = self._total(row, target)
        if self.leaves is None:
            self._combine(totals, self._value(place))
            return
        leaf = self.leaves + self.forest.slots[2 * place].to(I64) * self.targets
        for start, lanes in self.k.spans(0, self.k.const(self.targets), self.targets, 2 * self.k.target.lanes):
            self._combine(totals + start, (leaf + start).load(lanes))

    def _combine(self, totals: Pointer, values: Val) -> None:
        totals.store(OPERATIONS[_OPERATORS[self.aggregate]](totals.load(values.lanes), values))
