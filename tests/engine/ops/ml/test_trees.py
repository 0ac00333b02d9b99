import numpy as np
import pytest
from onnx import numpy_helper

from tests.engine.ops.ml.support import EDGES, MODES, assert_matches_peer, load, one_node, random_trees, run, run_peer
from tests.engine.support import assert_same
from trunkline.errors import InvalidArgument, InvalidGraph


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def regressor(x, attrs, targets=1, **more):
    return one_node("TreeEnsembleRegressor", [x], n_targets=targets, **attrs, **more)


@pytest.mark.parametrize("modes", [*([mode] for mode in MODES), MODES], ids=str)
def test_every_mode_on_ties_infinities_and_missing_values(rng, modes):
    x = rng.choice(EDGES, (300, 5))
    assert_matches_peer(regressor(x, random_trees(rng, "target", modes=modes)), x)


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
def test_other_input_types(rng, dtype):
    x = rng.integers(-3, 4, (100, 5)).astype(dtype)
    if dtype == np.float64:
        x = rng.choice(EDGES.astype(dtype), x.shape) * rng.choice([1, 1 + 1e-12, 1 - 1e-12], x.shape)
    attrs = random_trees(rng, "class", targets=3)
    assert_matches_peer(one_node("TreeEnsembleClassifier", [x], 2, classlabels_int64s=[4, 5, 6], **attrs), x)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("targets", "by_tree"), [(1, False), (3, False), (3, True), (9, True)])
def test_aggregates(rng, aggregate, targets, by_tree):
    x, attrs = rng.choice(EDGES, (50, 5)), random_trees(rng, "target", trees=11, targets=targets, by_tree=by_tree)
    base = rng.normal(size=targets).tolist()
    assert_matches_peer(regressor(x, attrs, targets, aggregate_function=aggregate, base_values=base), x)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"])
@pytest.mark.parametrize("targets", [1, 3])
def test_regressor_transforms(rng, transform, targets):
    x, attrs = rng.choice(EDGES, (50, 5)), random_trees(rng, "target", targets=targets, least_weight=0.6)
    assert_matches_peer(regressor(x, attrs, targets, post_transform=transform), x, tolerance=1e-4)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize("least_weight", [0, -1])
@pytest.mark.parametrize("base", [{}, {"base_values": [0.05]}], ids=["plain", "base"])
def test_binary_classifier(rng, transform, least_weight, base):
    x, attrs = rng.choice(EDGES, (80, 5)), random_trees(rng, "class", least_weight=least_weight) | base
    model = one_node("TreeEnsembleClassifier", [x], 2, classlabels_int64s=[7, 3], post_transform=transform, **attrs)
    assert_matches_peer(model, x)


@pytest.mark.parametrize("by_tree", [False, True])
@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX"])
def test_classifier_with_string_labels(rng, by_tree, transform):
    x, attrs = rng.choice(EDGES, (80, 5)), random_trees(rng, "class", trees=12, targets=4, by_tree=by_tree)
    model = one_node(
        "TreeEnsembleClassifier", [x], 2, classlabels_strings=list("aébc"), post_transform=transform, **attrs
    )
    assert_matches_peer(model, x)
    assert load(model).batching().rows_independent


def test_a_vector_is_one_row_and_a_batch_may_be_empty(rng):
    x, attrs = rng.choice(EDGES, (3, 5)), random_trees(rng, "target")
    assert_same(run(load(regressor(x[0], attrs)), x[0]), run_peer(regressor(x, attrs), x[:1]))
    assert run(load(regressor(x, attrs)), x[:0])[0].shape == (0, 1)


def stumps(**changes):
    """x0 is 1, 2 or 3, as LightGBM's converter spells it: three tests that share their true child."""
    return {
        "nodes_treeids": [0] * 5,
        "nodes_nodeids": [0, 1, 2, 3, 4],
        "nodes_modes": ["BRANCH_EQ"] * 3 + ["LEAF"] * 2,
        "nodes_featureids": [0] * 5,
        "nodes_values": [1.0, 2.0, 3.0, 0.0, 0.0],
        "nodes_truenodeids": [3, 3, 3, 0, 0],
        "nodes_falsenodeids": [1, 2, 4, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [3, 4],
        "target_ids": [0, 0],
        "target_weights": [10.0, 20.0],
    } | changes


def test_branches_may_share_a_child():
    x = np.array([[0], [1], [2], [2.5], [3], [np.nan]], np.float32)
    assert run(load(regressor(x, stumps())), x)[0].ravel().tolist() == [20, 10, 10, 20, 10, 20]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"nodes_falsenodeids": [1, 2, 0, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [1, 1, 4, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [3, 9, 3, 0, 0]}, "tree 0 has no node 9"),
        ({"nodes_nodeids": [0, 1, 1, 3, 4]}, "two nodes with id 1"),
        ({"nodes_featureids": [0, -1, 0, 0, 0]}, "feature -1"),
        ({"nodes_featureids": [0, 2**32, 0, 0, 0]}, "feature 4294967296"),
        ({"nodes_featureids": [0, 6, 0, 0, 0]}, "read feature 6, but the input has 2"),
        ({"nodes_modes": ["BRANCH_EQ", "SIDEWAYS", "BRANCH_EQ", "LEAF", "LEAF"]}, "SIDEWAYS"),
        ({"nodes_values": [1.0]}, "nodes_values has 1 entries"),
        ({"target_ids": [0, 1]}, "target 1"),
        ({"target_nodeids": [3, 5]}, "tree 0 has no node 5"),
        ({"base_values": [1.0, 2.0]}, "2 base values"),
    ],
)
def test_a_damaged_ensemble_is_refused_at_load(damage, message):
    with pytest.raises(InvalidGraph, match=message):
        load(regressor(np.zeros((1, 2), np.float32), stumps(**damage)))


def test_an_input_too_narrow_is_refused_at_run_time():
    model = regressor(np.zeros((1, 2), np.float32), stumps(nodes_featureids=[0, 6, 0, 0, 0]))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
    session = load(model)
    assert run(session, np.ones((1, 7), np.float32))[0] == 10
    with pytest.raises(InvalidArgument, match="feature 6"):
        run(session, np.ones((1, 6), np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(4))
def test_membership(dtype, seed):
    rng = np.random.default_rng(seed)
    sets = [rng.choice(EDGES[:-1], size) for size in rng.integers(1, 12, 3)]
    missing, x = rng.integers(2, size=3), rng.choice(EDGES, (200, 3)).astype(dtype)
    tensors = {
        "nodes_modes": np.full(3, 6, np.uint8),
        "nodes_splits": np.zeros(3, dtype),
        "membership_values": np.concatenate([[*values, np.nan] for values in sets]).astype(dtype),
        "leaf_weights": np.arange(4, dtype=dtype),
    }
    attrs = {name: numpy_helper.from_array(array) for name, array in tensors.items()} | {
        "tree_roots": [0],
        "nodes_featureids": [0, 1, 2],
        "nodes_missing_value_tracks_true": missing.tolist(),
        "nodes_truenodeids": [1, 0, 2],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 3],
        "nodes_falseleafs": [0, 1, 1],
        "leaf_targetids": [0] * 4,
    }
    inside = [np.isin(x[:, i], sets[i]) | (np.isnan(x[:, i]) & (missing[i] == 1)) for i in range(3)]
    expected = np.where(inside[0], np.where(inside[1], 0, 1), np.where(inside[2], 2, 3))
    for generated_kernels in (False, True):
        (y,) = run(load(one_node("TreeEnsemble", [x], version=5, n_targets=1, **attrs), generated_kernels), x)
        np.testing.assert_array_equal(y, expected.astype(dtype)[:, None], strict=True)


def test_trees_that_are_only_leaves(rng):
    x = rng.choice(EDGES, (20, 5))
    assert_matches_peer(regressor(x, random_trees(rng, "target", branches=0)), x)


@pytest.mark.parametrize("seed", range(6))
def test_chains_of_equalities_and_their_near_misses(seed):
    """A link of the chain may test another feature, have another true child, or be reached from elsewhere too."""
    rng, count = np.random.default_rng(seed), 24
    seldom = rng.random((3, count)) < 0.15
    true_children = np.where(seldom[0], np.minimum(np.arange(count) + 3, count), count + 1 + seldom[1])
    attrs = {
        "nodes_treeids": [0] * (count + 3),
        "nodes_nodeids": list(range(count + 3)),
        "nodes_modes": ["BRANCH_EQ"] * count + ["LEAF"] * 3,
        "nodes_featureids": [*seldom[2].astype(int).tolist(), 0, 0, 0],
        "nodes_values": rng.integers(0, 40, count + 3).astype(float).tolist(),
        "nodes_missing_value_tracks_true": (rng.random(count + 3) < 0.05).astype(int).tolist(),
        "nodes_truenodeids": [*true_children.tolist(), 0, 0, 0],
        "nodes_falsenodeids": [*range(1, count + 1), 0, 0, 0],
        "target_treeids": [0] * 3,
        "target_nodeids": [count, count + 1, count + 2],
        "target_ids": [0] * 3,
        "target_weights": [0.0, 1.0, 2.0],
    }

    def walk(row, node=0):
        while node < count:
            value = row[attrs["nodes_featureids"][node]]
            missing = np.isnan(value) and attrs["nodes_missing_value_tracks_true"][node]
            node = true_children[node] if missing or value == attrs["nodes_values"][node] else node + 1
        return node - count

    x = rng.choice([*range(40), 2.5, np.nan, np.nan], (400, 2)).astype(np.float32)
    assert run(load(regressor(x, attrs)), x)[0].ravel().tolist() == list(map(walk, x))
