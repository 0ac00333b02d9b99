"""Builds models by calling operators, and runs them with and without the compiler."""

import numpy as np
from onnx import helper

import trunkline
from tests.engine.support import assert_same, make_model


class Net:
    """`net.Add(x, 1.0)` adds a node and returns its output's name. Arrays, lists and numbers become initializers."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants = [], [], {}

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def random(self, *shape, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def model(self, *outputs):
        return make_model(self.nodes, self.inputs, outputs, self.constants)

    def __getattr__(self, op):
        def add(*inputs, **attrs):
            output = f"v{len(self.nodes)}"
            self.nodes.append(helper.make_node(op, [self._named(value) for value in inputs], [output], output, **attrs))
            return output

        return add

    def _named(self, value):
        if isinstance(value, str):
            return value
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, np.float32 if type(value) is float else None)
        return name


def session_of(model, *, threads=2, plain=False, **config):
    """With `plain`, nothing is rewritten or generated: NumPy runs each operator's definition."""
    options = trunkline.SessionOptions()
    options.intra_op_num_threads = threads
    if plain:
        options.graph_optimization_level = trunkline.GraphOptimizationLevel.ORT_DISABLE_ALL
        config["generated_kernels"] = "0"
    for key, value in config.items():
        options.add_session_config_entry(f"trunkline.{key}", value)
    return trunkline.InferenceSession(model.SerializeToString(), options)


def plans_of(session):
    return list(session._default.program.plans())


def planned_ops(session):
    return [node.op for node in plans_of(session)[0].specialised.graph.nodes]


def launches_of(session):
    """The operators that each kernel stands for. Fails if anything is left to NumPy."""
    (segment,) = plans_of(session)[0].steps
    return [[node.op for node in launch.nodes] for launch in segment.launches]


def assert_compiles_right(model, *feeds, rtol=2e-5, atol=2e-5):
    compiled, plain = session_of(model), session_of(model, plain=True)
    for feed in feeds:
        assert_same(compiled.run(None, feed), plain.run(None, feed), rtol=rtol, atol=atol)
    return compiled
