"""One-node models, random tree ensembles, and comparison with ONNX Runtime."""

import numpy as np
from onnx import helper

import trunkline
from tests.engine.support import assert_same, make_model, run_onnxruntime

ML = "ai.onnx.ml"
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
EDGES = np.array([0.0, -0.0, 1e-45, -1e-45, 1, -1, 0.5, 2, 3, -2.5, 0.1, 3e38, np.inf, -np.inf, np.nan], np.float32)
"""Thresholds and inputs both come from here, so that they tie often."""


def strings(values):
    return np.array(values, object)


def one_node(op, inputs, outputs=1, domain=ML, version=3, **attrs):
    """`inputs` are sample arrays, whose first axis becomes the batch, or value infos."""
    names, results = [f"x{i}" for i in range(len(inputs))], [f"y{i}" for i in range(outputs)]
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]][: x.ndim])
        if isinstance(x, np.ndarray)
        else helper.make_value_info(name, x)
        for name, x in zip(names, inputs)
    ]
    node = helper.make_node(op, names, results, domain=domain, **attrs)
    return make_model([node], infos, results, opset=20, ml_opset=version)


def load(model, generated_kernels=True):
    options = trunkline.SessionOptions()
    options.add_session_config_entry("trunkline.generated_kernels", str(int(generated_kernels)))
    return trunkline.InferenceSession(model.SerializeToString(), options)


def run(session, *inputs):
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


def run_peer(model, *inputs):
    return run_onnxruntime(model, {info.name: x for info, x in zip(model.graph.input, inputs, strict=True)})


def assert_matches_peer(model, *inputs, tolerance=1e-5):
    expected = run_peer(model, *inputs)
    for generated_kernels in (False, True):
        assert_same(run(load(model, generated_kernels), *inputs), expected, rtol=tolerance, atol=tolerance)


def random_trees(rng, prefix, *, trees=7, branches=9, features=5, targets=1, by_tree=False, **choices):
    """Attributes of an older tree operator. `choices`: modes, thresholds, least_weight, and chains for deep trees."""
    nodes, weights = [], []
    for tree in range(trees):
        children, open_ids = {}, [0]
        for count in range(branches if tree % 5 else rng.integers(branches + 1)):
            parent = open_ids.pop(
                -rng.integers(1, 3) % len(open_ids) if choices.get("chains") else rng.integers(count + 1)
            )
            children[parent] = [2 * count + 1, 2 * count + 2]
            open_ids += children[parent]
        for node in range(2 * len(children) + 1):
            mode = rng.choice(choices.get("modes", MODES)) if node in children else "LEAF"
            test = rng.integers(features), rng.choice(choices.get("thresholds", EDGES)), rng.integers(2)
            nodes.append((tree, node, mode, *test, *children.get(node, (0, 0))))
        for leaf in open_ids:
            for target in [tree % targets] if by_tree else range(targets):
                weights.append((tree, leaf, target, rng.uniform(choices.get("least_weight", -1), 1) / trees))
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    attrs = {f"nodes_{name}": column for name, column in zip(names.split(), zip(*nodes))}
    attrs |= {
        f"{prefix}_{name}": column for name, column in zip(("treeids", "nodeids", "ids", "weights"), zip(*weights))
    }
    return {name: np.array(column).tolist() for name, column in attrs.items()}
