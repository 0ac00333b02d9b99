"""Small model builders, the two runtimes, and the one comparison that engine tests use."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
from onnx import helper, numpy_helper

import trunkline

OPSET = 21
IR_VERSION = 10


def assert_same(actual, expected, *, rtol=1e-5, atol=1e-6):
    """Shape, dtype, then values: floats within the tolerances (NaN equals NaN), all else exactly."""
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple), f"expected a sequence, got {type(actual)}"
        assert len(actual) == len(expected)
        for got, wanted in zip(actual, expected):
            assert_same(got, wanted, rtol=rtol, atol=atol)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[key] for key in expected], list(expected.values()), rtol=rtol, atol=atol)
    elif expected is None:
        assert actual is None
    else:
        assert isinstance(actual, np.ndarray) or not isinstance(expected, np.ndarray), f"got {type(actual)}"
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
        assert actual.dtype == expected.dtype, f"dtype {actual.dtype}, expected {expected.dtype}"
        if "float" in expected.dtype.name:
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def describe(name, value, *, symbolic=False):
    """A graph input like `value`, an array or a list of arrays. With `symbolic`, every size has a name of its own."""
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    shape = [f"{name}_{axis}" for axis in range(value.ndim)] if symbolic else value.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def make_graph(nodes, inputs, outputs, constants=None, *, symbolic=False):
    """`inputs` is a feed, or a list of `ValueInfoProto`s. `outputs` are names, or `ValueInfoProto`s."""
    if isinstance(inputs, dict):
        inputs = [describe(name, value, symbolic=symbolic) for name, value in inputs.items()]
    outputs = [helper.make_empty_tensor_value_info(info) if isinstance(info, str) else info for info in outputs]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    return helper.make_graph(nodes, "test", inputs, outputs, initializers)


def make_model(nodes, inputs, outputs, constants=None, *, opset=OPSET, symbolic=False, ml_opset=3):
    graph = make_graph(nodes, inputs, outputs, constants, symbolic=symbolic)
    versions = {node.domain: 1 for node in nodes} | {"": opset, "ai.onnx.ml": ml_opset}
    imports = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)


def node_model(op, inputs, *, outputs=1, constant=(), opset=OPSET, domain="", symbolic=False, **attrs):
    """A model of one node, and its feed. None is an absent input; positions in `constant` become initializers."""
    names = ["" if value is None else f"in{position}" for position, value in enumerate(inputs)]
    values = {name: np.asarray(v) if isinstance(v, np.generic) else v for name, v in zip(names, inputs) if name}
    constants = {f"in{position}": values[f"in{position}"] for position in constant if f"in{position}" in values}
    feed = {name: value for name, value in values.items() if name not in constants}
    node = helper.make_node(op, names, [f"out{slot}" for slot in range(outputs)], domain=domain, **attrs)
    return make_model([node], feed, node.output, constants, opset=opset, symbolic=symbolic), feed


def parse(text, *, opset=OPSET):
    """A model from a graph in ONNX's text syntax."""
    return onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}]>\n{text}')


def _session(runtime, model, optimise):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run(model, feed, *, optimise=True):
    return _session(trunkline, model, optimise).run(None, feed)


def run_onnxruntime(model, feed, *, optimise=False):
    import onnxruntime  # only here, since it crashes on import under the emulator that runs the NEON tests

    return _session(onnxruntime, model, optimise).run(None, feed)


def assert_matches_onnxruntime(model, feed, **tolerances):
    expected = run_onnxruntime(model, feed)
    for optimise in (False, True):
        assert_same(run(model, feed, optimise=optimise), expected, **tolerances)
