"""The one form that every tree ensemble takes: a single kind of test, checked links, and a table of leaves."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trunkline.graph import Node, Type, facts
from trunkline.ops.limits import check_tensor
from trunkline.ops.registry import INTERNAL, AxisMap, op

FOREST = f"{INTERNAL}.Forest"
AGGREGATES: dict[str, tuple[np.ufunc, float]] = {
    "SUM": (np.add, 0.0),
    "MIN": (np.minimum, np.inf),
    "MAX": (np.maximum, -np.inf),
}
"""How leaves combine, and the value that changes nothing."""

_WALKS_AT_ONCE = 1 << 16


class Forest(NamedTuple):
    """The operator's constant inputs. A link is a branch's index, or `~index` of a leaf.

    A number takes a branch's first link if it is at most the threshold, and otherwise its second. Branches are sorted
    by tree and then by level, and link only forwards, though several may link to one.
    """

    features: np.ndarray
    thresholds: np.ndarray
    nan_sides: np.ndarray
    """Which of its two links each branch gives to NaN."""
    links: np.ndarray
    roots: np.ndarray
    depths: np.ndarray
    """The most branches on any path through each tree."""
    first_targets: np.ndarray
    """The column of the result at which each tree's rows of `leaves` begin."""
    leaves: np.ndarray


@dataclass(frozen=True)
class Outcomes:
    """A file's leaves: entry `i` gives `weights[i]` to target `targets[i]` at leaf `leaves[i]`."""

    leaf_count: int
    target_count: int
    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def _forest_type(node: Node) -> Type:
    x, features = node.input(0), node.input(1).array
    needed = int(features.max(initial=-1)) + 1
    facts.require_at_least(x.shape[1], needed, f"the trees read feature {needed - 1}, but the input has {x.shape[1]}")
    return Type(x.dtype, (x.shape[0], node.attrs["targets"]))


def _rows_stay(node: Node) -> list[AxisMap | None]:
    return [(0, None), *((None,) * value.rank for value in node.operands[1:])]


@op("Forest", domain=INTERNAL, shape=_forest_type, axes=_rows_stay)
def forest(x: np.ndarray, *tensors: np.ndarray, targets: int, aggregate: str) -> np.ndarray:
    """Leaves are combined in the order of the trees, so that a row's result never depends on its batch."""
    trees, (combine, neutral) = Forest(*tensors), AGGREGATES[aggregate]
    if trees.features.max(initial=-1) >= x.shape[1]:
        raise ValueError(f"the trees read feature {trees.features.max()}, but the input has {x.shape[1]}")
    result = np.full(check_tensor((len(x), targets), x.dtype), neutral, x.dtype)
    width, step = trees.leaves.shape[1], max(_WALKS_AT_ONCE // max(len(trees.roots), 1), 256)
    for start in range(0, len(x), step):
        for first, reached in zip(trees.first_targets.tolist(), _leaves_reached(trees, x[start : start + step])):
            block = result[start : start + step, first : first + width]
            combine(block, trees.leaves[reached], out=block)
    return result


def _leaves_reached(trees: Forest, x: np.ndarray) -> np.ndarray:
    """Indexed by tree, then row."""
    at = np.repeat(trees.roots, len(x))
    walking = np.flatnonzero(at >= 0)
    while walking.size:
        branches = at[walking]
        values = x[walking % len(x), trees.features[branches]]
        sides = np.where(np.isnan(values), trees.nan_sides[branches], ~(values <= trees.thresholds[branches]))
        at[walking] = reached = trees.links[branches, sides]
        walking = walking[reached >= 0]
    return ~at.reshape(-1, len(x))
