"""Lays a forest out for `kernels.trees`, which explains what the parts are for."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from trunkline.ops.ml.forest import Forest

_MOST_CROWN_TESTS = 255
_MOST_EDGES = 255

# In cycles for each row: one step of a walk, one test of a crown, and finding one bin.
_STEP_COST, _TEST_COST, _BIN_COST = 1.6, 0.04, 8


Part = TypeVar("Part")


class PackedForest(NamedTuple, Generic[Part]):
    slots: Part
    """Two words each: a threshold's key, and `first child << column_bits | column`. The second child follows the
    first. A leaf names itself and column 0, whose key is never above anything, so the first word is free to hold its
    value, or its row of a wider table. Slot `t` is the root of tree `t`."""
    columns: Part
    """Two rows: the feature that each column of keys comes from, and the key that NaN gets there."""
    trees: Part
    """A row for each tree: see `TreeField`."""
    tests: Part
    """The crowns' tests, parents first: the row of bins to read, the last bin that stays left, and the exit that rows
    must have reached. The last two are bytes, repeated to fill a word."""
    searches: Part
    """For each row of bins: its column of keys, where its edges start, and the depth of their search tree."""
    edges: Part
    """Complete binary search trees in breadth-first order, counted from 1."""


class TreeField:
    DEPTH, FIRST_TARGET, FIRST_TEST, TESTS, FIRST_EXIT, DEPTH_BELOW_CROWN, COUNT = range(7)


class _Crowns(NamedTuple):
    """The tests at the top of each tree, in the order of the trees. Test `k` of a tree opens its exit `k + 1`."""

    branches: np.ndarray
    reached_exits: np.ndarray
    exit_links: np.ndarray
    sizes: np.ndarray
    levels: np.ndarray


def column_bits(columns: int) -> int:
    """Whole bytes where they suffice, since those come out of a word in one instruction."""
    return 8 if columns <= 1 << 8 else (columns - 1).bit_length()


def pack(forest: Forest, lanes: int) -> PackedForest[np.ndarray]:
    """The number of columns is rounded up to `lanes`."""
    sources, columns = np.unique(forest.features.astype(np.int64) * 2 + forest.nan_sides, return_inverse=True)
    columns, keys = columns + 1, _keys(forest.thresholds)
    crowns = _crowns(forest, widest_level=int(_STEP_COST / _TEST_COST))
    bin_rows, bins, searches, edges = _binned(columns[crowns.branches], keys[crowns.branches])
    if _TEST_COST * len(bins) + _BIN_COST * len(searches) > _STEP_COST * crowns.levels.sum():
        crowns = _crowns(forest, widest_level=0)
        bin_rows, bins, searches, edges = _binned(columns[:0], keys[:0])
    table = np.zeros((2, (len(sources) + lanes) // lanes * lanes), keys.dtype)
    table[:, 1 : len(sources) + 1] = (sources // 2).astype(keys.dtype), (sources % 2 * -1).astype(keys.dtype)
    tests = np.stack([bin_rows, (bins ^ 0x80) * 0x01010101, crowns.reached_exits * 0x01010101], 1)
    slots = _slots(forest, crowns.exit_links, columns, keys, column_bits(table.shape[1]))
    return PackedForest(slots, table, _tree_table(forest, crowns), tests.astype(np.uint32), searches, edges)


def _keys(thresholds: np.ndarray) -> np.ndarray:
    """Unsigned integers in the order of the numbers. NaN, which every number is above, becomes 0."""
    bits = thresholds.view(f"u{thresholds.itemsize}")
    sign = bits.dtype.type(1 << (8 * bits.itemsize - 1))
    return np.where(np.isnan(thresholds), 0, np.where(bits > sign, ~bits, bits | sign))


def _slots(forest: Forest, exit_links: np.ndarray, columns: np.ndarray, keys: np.ndarray, bits: int) -> np.ndarray:
    links = np.concatenate([forest.roots, exit_links, forest.links.ravel()]).astype(np.int64)
    word = keys.dtype if len(links) << bits <= 1 << 32 else np.dtype(np.uint64)
    leaves = forest.leaves
    payloads = leaves[:, 0].view(keys.dtype) if leaves.shape[1] == 1 else np.arange(len(leaves), dtype=keys.dtype)
    first_children = len(links) - forest.links.size + 2 * np.arange(len(columns))
    slots = np.empty((len(links), 2), word)
    slots[:, 0] = np.concatenate([keys, payloads[::-1]])[links]
    slots[:, 1] = np.arange(len(links)) << bits
    slots[links >= 0, 1] = (first_children << bits | columns)[links[links >= 0]]
    return slots


def _tree_table(forest: Forest, crowns: _Crowns) -> np.ndarray:
    count, first_tests = len(forest.roots), np.cumsum(crowns.sizes) - crowns.sizes
    table = np.empty((count, TreeField.COUNT), np.int64)
    table[:, TreeField.DEPTH] = forest.depths
    table[:, TreeField.FIRST_TARGET] = forest.first_targets
    table[:, TreeField.FIRST_TEST] = first_tests
    table[:, TreeField.TESTS] = crowns.sizes
    table[:, TreeField.FIRST_EXIT] = count + first_tests + np.arange(count)
    table[:, TreeField.DEPTH_BELOW_CROWN] = forest.depths - crowns.levels
    return table


def _crowns(forest: Forest, widest_level: int) -> _Crowns:
    """Takes whole levels from the top of each tree, for as long as testing one costs less than a step of a walk."""
    count = len(forest.roots)
    sizes, levels = np.zeros(count, int), np.zeros(count, int)
    trees, exits, links = np.arange(count), np.zeros(count, int), forest.roots.astype(int)
    tested, ended = [], []
    while trees.size:
        widths = np.bincount(trees[links >= 0], minlength=count)
        widths[(widths > widest_level) | (sizes + widths > _MOST_CROWN_TESTS)] = 0
        grows = (links >= 0) & (widths[trees] > 0)
        ended.append(np.stack([trees, exits, links])[:, ~grows])
        trees, exits, links = trees[grows], exits[grows], links[grows]
        opened = sizes[trees] + np.arange(len(trees)) - np.searchsorted(trees, trees) + 1
        tested.append(np.stack([trees, exits, links]))
        sizes, levels = sizes + widths, levels + (widths > 0)
        trees, exits, links = trees.repeat(2), np.stack([exits, opened], 1).ravel(), forest.links[links].ravel()
    tests, ends = np.concatenate(tested, 1), np.concatenate(ended, 1)
    _, reached_exits, branches = tests[:, np.argsort(tests[0], kind="stable")]
    return _Crowns(branches, reached_exits, ends[2, np.lexsort((ends[1], ends[0]))], sizes, levels)


def _binned(columns: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each test's row of bins and its own bin; then the searches and their edges. A busy column gets several rows."""
    distinct_keys, ranks = np.unique(keys, return_inverse=True)
    distinct, of_test = np.unique(columns << 32 | ranks, return_inverse=True)
    columns = distinct >> 32
    bins = (np.arange(len(distinct)) - np.searchsorted(columns, columns)) % _MOST_EDGES
    rows = np.cumsum(bins == 0) - 1
    depths = np.frexp(np.bincount(rows))[1].astype(int)
    starts = np.cumsum(1 << depths) - (1 << depths)
    # In a complete tree, the lowest set bit of a node's rank (from 1) tells its height.
    edges = np.full((1 << depths).sum(), np.iinfo(keys.dtype).max, keys.dtype)
    lowest_bit = (bins + 1) & -(bins + 1)
    edges[starts[rows] + ((1 << depths[rows]) + bins + 1) // (2 * lowest_bit)] = distinct_keys[distinct & 0xFFFFFFFF]
    return rows[of_test], bins[of_test], np.stack([columns[bins == 0], starts, depths], 1), edges
