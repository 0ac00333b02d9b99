"""Turns a file's branches, of any mode and in any order, into a `Forest`. No step loops over nodes in Python."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from trunkline.ops.ml.forest import AGGREGATES, Forest, Outcomes

_MOST_LEAF_VALUES = 1 << 28


class Mode(IntEnum):
    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


class Branches(NamedTuple):
    """Tests as files state them. Links are those of `Forest`, for a true and then a false test."""

    modes: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    missing_is_true: np.ndarray
    links: np.ndarray


class _Splits(NamedTuple):
    """The first four fields of `Forest`, in any order."""

    features: np.ndarray
    thresholds: np.ndarray
    nan_sides: np.ndarray
    links: np.ndarray


def to_forest(
    branches: Branches, members: np.ndarray, roots: np.ndarray, outcomes: Outcomes, aggregate: str, dtype: np.dtype
) -> Forest:
    """`members` holds the sets of the BRANCH_MEMBER tests, in order, each ended by NaN."""
    _check(branches, roots, outcomes)
    splits = _as_splits(branches, members, roots)
    levels = _levels(splits.links)
    order = _tree_order(splits.links, roots, levels)
    # Links to leaves are negative, so they index the end of this table.
    renumbered = np.arange(-outcomes.leaf_count - len(splits.links), 0, dtype=np.int32)
    renumbered[order] = np.arange(len(order))
    depths = _from_below(np.maximum, splits.links, levels, np.zeros(outcomes.leaf_count, np.int32), step=1)[roots]
    first_targets, leaves = _leaf_table(outcomes, splits.links, roots, levels, aggregate, dtype)
    return Forest(
        splits.features[order].astype(np.int32),
        _rounded_down(splits.thresholds[order], dtype),
        splits.nan_sides[order].astype(np.uint8),
        renumbered[splits.links[order]],
        renumbered[roots],
        depths,
        first_targets,
        leaves,
    )


def _check(branches: Branches, roots: np.ndarray, outcomes: Outcomes) -> None:
    if not roots.size:
        raise ValueError("it has no trees")
    if not 0 < outcomes.target_count <= _MOST_LEAF_VALUES:
        raise ValueError(f"it has {outcomes.target_count} targets")
    for what, values, start, stop in (
        ("branch mode", branches.modes, 0, Mode.LEAF),
        ("feature", branches.features, 0, 2**31 - 1),
        ("child", branches.links, -outcomes.leaf_count, len(branches.links)),
        ("root", roots, -outcomes.leaf_count, len(branches.links)),
        ("class or target", outcomes.targets, 0, outcomes.target_count),
    ):
        if (wrong := values[(values < start) | (values >= stop)]).size:
            raise ValueError(f"the trees name {what} {wrong[0]}, which does not exist")


def _as_splits(branches: Branches, members: np.ndarray, roots: np.ndarray) -> _Splits:
    modes, thresholds = branches.modes, branches.thresholds.astype(np.float64)
    negated = np.isin(modes, (Mode.BRANCH_GTE, Mode.BRANCH_GT, Mode.BRANCH_NEQ))
    links = np.where(negated[:, None], branches.links[:, ::-1], branches.links)
    nan_sides = (branches.missing_is_true | (modes == Mode.BRANCH_NEQ)) == negated
    bounds = np.where(np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GTE)), _just_below(thresholds), thresholds)
    bounds[negated & np.isnan(thresholds)] = np.inf
    splits = _Splits(branches.features, bounds, nan_sides, links)

    equalities = np.flatnonzero(np.isin(modes, (Mode.BRANCH_EQ, Mode.BRANCH_NEQ)))
    sets, ends = np.flatnonzero(modes == Mode.BRANCH_MEMBER), np.isnan(members)
    set_numbers = np.cumsum(ends)[~ends]
    if not len(sets) - 1 <= ends.sum() <= len(sets) or set_numbers.max(initial=-1) >= len(sets):
        raise ValueError(f"membership_values does not hold {len(sets)} sets, each ended by NaN")
    if not (tests := np.concatenate([equalities, sets])).size:
        return splits
    heads = _join_chains(splits, tests, roots)
    owners = heads[np.concatenate([equalities, sets[set_numbers]])]
    values = np.concatenate([thresholds[equalities], members[~ends].astype(np.float64)])
    return _search_sets(splits, tests[heads[tests] == tests], owners, values)


def _join_chains(splits: _Splits, tests: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Converters spell a set as a chain of equalities with one true child. The first of each takes over, in place.

    Returns the head of each branch's chain.
    """
    links, count = splits.links, len(splits.links)
    is_test, parents = np.isin(np.arange(count), tests), np.bincount(links[links >= 0], minlength=count)
    tests = tests[links[tests, 1] >= 0]
    nexts = links[tests, 1]
    joins = is_test[nexts] & (parents[nexts] == 1) & (links[nexts, 0] == links[tests, 0])
    joins &= (splits.features[nexts] == splits.features[tests]) & ~np.isin(nexts, roots)
    tests, nexts, heads = tests[joins], nexts[joins], np.arange(count)
    heads[nexts] = tests
    for _ in range(count.bit_length()):
        heads[nexts] = heads[heads[nexts]]
    lasts = np.setdiff1d(nexts, tests)
    links[heads[lasts], 1] = links[lasts, 1]
    np.logical_and.at(splits.nan_sides, heads[nexts], splits.nan_sides[nexts])
    return heads


def _search_sets(splits: _Splits, tests: np.ndarray, owners: np.ndarray, values: np.ndarray) -> _Splits:
    """Each of `tests` takes its first link for any of its `values`. It becomes a balanced search among their edges."""
    owners, values = np.unique(np.stack([owners, values + 0.0])[:, ~np.isnan(values)], axis=1)
    owners, edges = np.repeat(owners.astype(int), 2), np.stack([_just_below(values), values], 1).ravel()
    count = len(splits.links)
    links = np.concatenate([splits.links, np.zeros((len(edges), 2), splits.links.dtype)])
    thresholds = np.concatenate([splits.thresholds, edges])
    # The test itself only sorts out NaN: every number passes it, into the search.
    thresholds[tests] = np.inf
    links[tests, 1] = splits.links[tests, splits.nan_sides[tests].astype(int)]
    parents, sides, test = tests, np.zeros(len(tests), int), tests
    low, high = np.searchsorted(owners, tests), np.searchsorted(owners, tests, "right")
    while parents.size:
        # Past an odd number of edges, a value is inside the set.
        done, middle = low == high, (low + high) // 2
        links[parents, sides] = np.where(done, splits.links[test, 1 - low % 2], count + middle)
        low, middle, high, test = (array[~done] for array in (low, middle, high, test))
        parents, sides, test = np.tile(count + middle, 2), np.repeat([0, 1], len(middle)), np.tile(test, 2)
        low, high = np.r_[low, middle + 1], np.r_[middle, high]
    nan_sides = np.r_[splits.nan_sides, np.ones(len(edges), bool)]
    nan_sides[tests] = True
    return _Splits(np.r_[splits.features, splits.features[owners]], thresholds, nan_sides, links)


def _just_below(thresholds: np.ndarray) -> np.ndarray:
    """NaN below minus infinity, since no number is at most NaN."""
    return np.where(thresholds == -np.inf, np.nan, np.nextafter(thresholds, -np.inf))


def _rounded_down(thresholds: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A test of a `dtype` value against the result always agrees with the exact test."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(dtype)
        return np.where(nearest > thresholds, np.nextafter(nearest, dtype.type(-np.inf)), nearest)


def _levels(links: np.ndarray) -> list[np.ndarray]:
    """The branches in groups, each linked to only from earlier groups."""
    waiting = np.bincount(links[links >= 0], minlength=len(links))
    levels, level = [], np.flatnonzero(waiting == 0)
    while level.size:
        levels.append(level)
        children = links[level].ravel()
        children, counts = np.unique(children[children >= 0], return_counts=True)
        waiting[children] -= counts
        level = children[waiting[children] == 0]
    if waiting.any():
        raise ValueError("a tree has a cycle")
    return levels


def _tree_order(links: np.ndarray, roots: np.ndarray, levels: list[np.ndarray]) -> np.ndarray:
    """The branches that a root leads to. One that trees share goes with the last of them."""
    trees = np.full(len(links) + 1, -1)
    np.maximum.at(trees, np.maximum(roots, -1), np.arange(len(roots)))
    for level in levels:
        np.maximum.at(trees, np.maximum(links[level], -1).ravel(), np.repeat(trees[level], 2))
    by_level = np.concatenate([np.zeros(0, int), *levels])
    by_level = by_level[trees[by_level] >= 0]
    return by_level[np.argsort(trees[by_level], kind="stable")]


def _from_below(
    combine: np.ufunc, links: np.ndarray, levels: list[np.ndarray], of_leaves: np.ndarray, step: int = 0
) -> np.ndarray:
    """Carries a value from the leaves up to every branch. Index the result by link."""
    values = np.concatenate([np.zeros(len(links), of_leaves.dtype), of_leaves[::-1]])
    for level in reversed(levels):
        values[level] = combine(values[links[level, 0]], values[links[level, 1]]) + step
    return values


def _leaf_table(
    outcomes: Outcomes, links: np.ndarray, roots: np.ndarray, levels: list[np.ndarray], aggregate: str, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """One column if every tree serves a single target, as in boosting, and otherwise one for each target."""
    lowest, highest = np.full(outcomes.leaf_count, outcomes.target_count - 1), np.zeros(outcomes.leaf_count, int)
    np.minimum.at(lowest, outcomes.leaves, outcomes.targets)
    np.maximum.at(highest, outcomes.leaves, outcomes.targets)
    first = _from_below(np.minimum, links, levels, lowest)[roots]
    single = bool((_from_below(np.maximum, links, levels, highest)[roots] <= first).all())
    width = 1 if single else outcomes.target_count
    if outcomes.leaf_count * width > _MOST_LEAF_VALUES:
        raise ValueError(f"its leaves times its targets pass the limit of {_MOST_LEAF_VALUES}")
    combine, neutral = AGGREGATES[aggregate]
    table = np.full(outcomes.leaf_count * width, neutral, dtype)
    combine.at(table, outcomes.leaves * width + (0 if single else outcomes.targets), outcomes.weights.astype(dtype))
    return (first * single).astype(np.int32), table.reshape(-1, width)
