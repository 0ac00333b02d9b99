"""The generated tree kernel gives the same bits as the NumPy definition, whichever way a row goes through it."""

import numpy as np
import pytest

from tests.engine.ops.ml.support import EDGES, MODES, load, one_node, random_trees, run
from trunkline.providers.cpu import provider
from trunkline.providers.cpu.jit.compiler import object_code
from trunkline.providers.cpu.jit.function import NAME
from trunkline.providers.cpu.jit.target import TARGETS, runnable_targets
from trunkline.providers.cpu.kernels import tree_packing, trees
from trunkline.providers.cpu.kernels.tree_packing import TreeField
from trunkline.providers.cpu.lowering import registry
from trunkline.providers.cpu.lowering import trees as lowering
from trunkline.weights import intern

MANY = np.random.default_rng(0).normal(size=3000).astype(np.float32)
ORDERED = {"modes": MODES[:4], "thresholds": MANY}

# name: (forest, input dtype, aggregate, whether trees are all crown, part crown or have none)
CASES = {
    "boosting": ({"trees": 60, "branches": 20}, np.float32, "SUM", "all"),
    "one_target_a_tree": ({"trees": 45, "targets": 7, "by_tree": True}, np.float32, "MAX", "all"),
    "many_classes": ({"trees": 30, "targets": 37}, np.float32, "SUM", "all"),
    "doubles": ({"trees": 40, "branches": 30, "targets": 3}, np.float64, "MIN", "part"),
    "several_rows_of_bins": ({"trees": 40, "branches": 60, "features": 2, **ORDERED}, np.float32, "SUM", "all"),
    "large": ({"trees": 12, "branches": 700, "features": 3, **ORDERED}, np.float32, "AVERAGE", "part"),
    "deep": ({"trees": 4, "branches": 400, "chains": True, "modes": ["BRANCH_NEQ"]}, np.float64, "SUM", "part"),
    "wide": ({"trees": 9, "branches": 90, "features": 900, "targets": 2, **ORDERED}, np.float32, "SUM", "none"),
}


def build(name):
    forest, dtype, aggregate, _ = CASES[name]
    rng = np.random.default_rng(1)
    values = np.r_[forest.get("thresholds", EDGES), np.tile(EDGES, 20)].astype(dtype)
    x = rng.choice(values, (901, forest.get("features", 5)))
    attrs = random_trees(rng, "target", **forest) | {"n_targets": forest.get("targets", 1)}
    return one_node("TreeEnsembleRegressor", [x], aggregate_function=aggregate, **attrs), x


@pytest.fixture
def crowns(monkeypatch):
    """How much of each forest that is lowered lies in crowns."""
    seen, emit = [], lowering.trees

    def spy(k, x, forest, *rest):
        below = forest.trees.array[:, TreeField.DEPTH_BELOW_CROWN].any()
        seen.append("all" if not below else "part" if forest.tests.shape[0] else "none")
        emit(k, x, forest, *rest)

    monkeypatch.setattr(lowering, "trees", spy)
    return seen


@pytest.mark.parametrize("name", CASES)
def test_every_batch_size_gives_the_definitions_bits(name, crowns):
    model, x = build(name)
    (expected,), session = run(load(model, generated_kernels=False), x), load(model)
    for rows in (1, 7, 8, 29, 193, 901):
        np.testing.assert_array_equal(run(session, x[-rows:])[0], expected[-rows:], strict=True)
    assert set(crowns) == {CASES[name][3]}


@pytest.mark.parametrize("target", [target.name for target in runnable_targets()])
@pytest.mark.parametrize("name", ["large", "doubles"])
def test_every_target(name, target, monkeypatch):
    monkeypatch.setenv("TRUNKLINE_CPU_TARGET", target)
    model, x = build(name)
    np.testing.assert_array_equal(run(load(model), x), run(load(model, generated_kernels=False), x))


@pytest.mark.parametrize(("target", "machine"), [("avx512", 62), ("neon", 183)])
def test_compiles_for_other_processors(target, machine, monkeypatch):
    objects = []

    def compile_only(kernel):
        objects.append(object_code(kernel.text().replace(NAME, "@kernel"), kernel.target))
        return 0

    monkeypatch.setattr(provider, "current_target", lambda: TARGETS[target])
    monkeypatch.setattr(registry, "load", compile_only)
    load(build("doubles")[0])
    assert {code[18] for code in objects} == {machine}  # ELF's e_machine


@pytest.mark.parametrize("name", ["boosting", "large", "many_classes"])
def test_links_that_need_long_words(name, monkeypatch):
    """A forest of millions of nodes on thousands of features, in effect."""
    for module in (tree_packing, trees):
        monkeypatch.setattr(module, "column_bits", lambda columns: 31)
    monkeypatch.setattr(lowering, "derive", lambda transform, sources, make: intern(make()))
    model, x = build(name)
    np.testing.assert_array_equal(run(load(model), x), run(load(model, generated_kernels=False), x))
