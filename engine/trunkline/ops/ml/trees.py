"""The three tree ensemble operators, each lowered to `Forest` and a little arithmetic."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from trunkline.graph import Value
from trunkline.ops.builder import Builder
from trunkline.ops.ml import ML, scores
from trunkline.ops.ml.branches import Branches, Mode, to_forest
from trunkline.ops.ml.forest import AGGREGATES, Outcomes
from trunkline.ops.registry import INTERNAL, lowering

Attributes = Mapping[str, Any]

_EMPTY = np.zeros(0, np.int64)
_MODES = {mode.name: mode.value for mode in Mode}
_AGGREGATE_NAMES = dict(enumerate(["AVERAGE", "SUM", "MIN", "MAX"]))
_TRANSFORM_NAMES = dict(enumerate(["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]))


@lowering("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    b: Builder, x: Value, *, n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", **attrs: Any
) -> Value:
    rows = _rows(b, x)
    total = _combined(b, rows, *_read_by_id(attrs, "target", n_targets), aggregate_function)
    total = _plus_base(b, total, _array(attrs, "base_values"))
    return b.cast(scores.transform_targets(b, total, post_transform), np.float32)


@lowering("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(
    b: Builder,
    x: Value,
    *,
    classlabels_int64s: np.ndarray | None = None,
    classlabels_strings: np.ndarray | None = None,
    post_transform: str = "NONE",
    **attrs: Any,
) -> list[Value]:
    rows, labels = _rows(b, x), scores.class_labels(classlabels_int64s, classlabels_strings)
    branches, roots, outcomes = _read_by_id(attrs, "class", len(labels))
    base = _array(attrs, "base_values")
    if len(labels) == 2 and any((outcomes.targets == only).all() for only in (0, 1)):
        # Whichever class the file names, its one score is the second's.
        single = replace(outcomes, target_count=1, targets=np.zeros_like(outcomes.targets))
        score = _plus_base(b, _combined(b, rows, branches, roots, single, "SUM"), base[-1:])
        is_probability = bool((outcomes.weights >= 0).all())
        label = scores.label_above(b, score, 0.5 if is_probability else 0.0, labels)
        pair = scores.both_classes(b, score, post_transform, is_probability=is_probability)
        return [label, b.cast(pair, np.float32)]
    total = _plus_base(b, _combined(b, rows, branches, roots, outcomes, "SUM"), base)
    return [scores.label_of_best(b, total, labels), b.cast(scores.transform(b, total, post_transform), np.float32)]


@lowering("TreeEnsemble", domain=ML)
def tree_ensemble(
    b: Builder, x: Value, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **attrs: Any
) -> Value:
    rows = _rows(b, x)
    names = ("modes", "featureids", "splits", "truenodeids", "falsenodeids", "trueleafs", "falseleafs")
    modes, features, thresholds, *children = _columns(attrs, *(f"nodes_{name}" for name in names))
    ids, are_leaves = np.stack(children[:2], 1), np.stack(children[2:], 1) != 0
    roots = _array(attrs, "tree_roots")
    if min(ids.min(initial=0), roots.min(initial=0)) < 0:
        raise ValueError("the trees name a negative node")
    branches = Branches(modes, features, thresholds, _missing_is_true(attrs), np.where(are_leaves, ~ids, ids))
    targets, weights = _columns(attrs, "leaf_targetids", "leaf_weights")
    outcomes = Outcomes(len(targets), n_targets, np.arange(len(targets)), targets, weights)
    aggregate = _AGGREGATE_NAMES.get(aggregate_function, str(aggregate_function))
    total = _combined(b, rows, branches, roots, outcomes, aggregate, _array(attrs, "membership_values"))
    transform = _TRANSFORM_NAMES.get(post_transform, str(post_transform))
    return b.cast(scores.transform_targets(b, total, transform), x.dtype)


def _rows(b: Builder, x: Value) -> Value:
    return b.cast(scores.as_rows(b, x), scores.working_dtype(x))


def _combined(
    b: Builder,
    rows: Value,
    branches: Branches,
    roots: np.ndarray,
    outcomes: Outcomes,
    aggregate: str,
    members: np.ndarray = _EMPTY,
) -> Value:
    if aggregate == "AVERAGE":
        return b.op("Div", _combined(b, rows, branches, roots, outcomes, "SUM", members), float(len(roots)))
    if aggregate not in AGGREGATES:
        raise ValueError(f"aggregate_function {aggregate!r} is not known")
    forest = to_forest(branches, members, roots, outcomes, aggregate, rows.dtype)
    total = b.op("Forest", rows, *forest, domain=INTERNAL, targets=outcomes.target_count, aggregate=aggregate)
    if aggregate == "SUM":
        return total
    unscored = b.op("Equal", total, AGGREGATES[aggregate][1])
    return b.op("Where", unscored, 0.0, total)


def _plus_base(b: Builder, total: Value, base: np.ndarray) -> Value:
    if base.size not in (0, 1, total.shape[1]):
        raise ValueError(f"it has {base.size} base values for {total.shape[1]} scores")
    return b.op("Add", total, base.astype(total.dtype)) if base.any() else total


def _read_by_id(attrs: Attributes, prefix: str, target_count: int) -> tuple[Branches, np.ndarray, Outcomes]:
    """The older operators list branches and leaves together, and name each by a tree's id and an id within it."""
    names = ("treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids")
    trees, ids, mode_names, features, thresholds, *children = _columns(attrs, *(f"nodes_{name}" for name in names))
    modes = np.fromiter(map(_MODES.get, mode_names, repeat(-1)), np.int8, len(mode_names))
    if (modes < 0).any():
        raise ValueError(f"branch mode {mode_names[modes.argmin()]!r} is not known")
    is_leaf, index = modes == Mode.LEAF, _NodeIndex(trees, ids)
    link_to = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    inner = np.flatnonzero(~is_leaf)
    links = np.stack([link_to[index.find(trees[inner], child[inner])] for child in children], 1)
    branches = Branches(modes[inner], features[inner], thresholds[inner], _missing_is_true(attrs)[inner], links)
    roots = link_to[np.sort(np.unique(trees, return_index=True)[1])]

    names = ("treeids", "nodeids", "ids", "weights")  # type: ignore[assignment]
    leaf_trees, leaf_ids, targets, weights = _columns(attrs, *(f"{prefix}_{name}" for name in names))
    leaves = ~link_to[index.find(leaf_trees, leaf_ids)]
    kept = leaves >= 0  # old converters also give weights to branches
    return branches, roots, Outcomes(int(is_leaf.sum()), target_count, leaves[kept], targets[kept], weights[kept])


class _NodeIndex:
    def __init__(self, trees: np.ndarray, ids: np.ndarray) -> None:
        if not trees.size:
            raise ValueError("it has no trees")
        keys = self._key(trees, ids)
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        if (twice := self._order[1:][np.diff(self._keys) == 0]).size:
            raise ValueError(f"tree {trees[twice[0]]} has two nodes with id {ids[twice[0]]}")

    def find(self, trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        keys = self._key(trees, ids)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        if (absent := np.flatnonzero(self._keys[places] != keys)).size:
            raise ValueError(f"tree {trees[absent[0]]} has no node {ids[absent[0]]}")
        return self._order[places]

    @staticmethod
    def _key(trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if (trees.astype(np.int32) != trees).any() or (ids.astype(np.int32) != ids).any():
            raise ValueError("the id of a tree or node does not fit in 32 bits")
        return (trees << 32) + ids


def _array(attrs: Attributes, name: str) -> np.ndarray:
    return np.ravel(attrs.get(f"{name}_as_tensor", attrs.get(name, _EMPTY)))


def _columns(attrs: Attributes, *names: str) -> list[np.ndarray]:
    columns = [_array(attrs, name) for name in names]
    for name, column in zip(names, columns):
        if len(column) != len(columns[0]):
            raise ValueError(f"{name} has {len(column)} entries, but {names[0]} has {len(columns[0])}")
    return columns


def _missing_is_true(attrs: Attributes) -> np.ndarray:
    name = "nodes_missing_value_tracks_true"
    if not _array(attrs, name).size:
        return np.zeros(_array(attrs, "nodes_modes").size, bool)
    return _columns(attrs, "nodes_modes", name)[1] != 0
