"""Inputs for one-node tests, and the comparison that also puts shape rules to the test."""

import numpy as np
from onnx import helper

from tests.engine.support import assert_same, node_model, run, run_onnxruntime


def floats(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def levels(*shape, dtype=np.uint8, seed=0, bits=8):
    """Weights get 7 bits: without VNNI, ONNX Runtime's 8-bit products saturate."""
    low = -(2 ** (bits - 1)) if np.dtype(dtype).kind == "i" else 0
    return np.random.default_rng([seed, *shape]).integers(low, low + 2**bits, shape).astype(dtype)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def models(op, inputs, *, data=(0,), attributes=None, **options):
    """With fixed sizes, with named sizes, and with only `data` fed. Each also gives the `Shape` of its outputs,
    which the engine takes from its shape rules and not from the result."""
    parameters = [position for position in range(len(inputs)) if position not in data]
    for symbolic, constant in ((False, ()), (True, ()), (True, parameters)):
        model, feed = node_model(op, inputs, symbolic=symbolic, constant=constant, **options)
        model.graph.node[0].attribute.extend(helper.make_attribute(*pair) for pair in (attributes or {}).items())
        for name in [info.name for info in model.graph.output]:
            model.graph.node.append(helper.make_node("Shape", [name], [f"{name}_shape"]))
            model.graph.output.append(helper.make_empty_tensor_value_info(f"{name}_shape"))
        yield model, feed


def check(op, inputs, *, expected=None, rtol=1e-4, atol=1e-5, **options):
    """Against ONNX Runtime, unless `expected` lists the outputs."""
    variants = list(models(op, inputs, **options))
    if expected is None:
        expected = run_onnxruntime(*variants[0])
    else:
        expected = [*expected, *(np.array(output.shape, np.int64) for output in expected)]
    for (model, feed), optimise in zip(variants, (True, False, True)):
        assert_same(run(model, feed, optimise=optimise), expected, rtol=rtol, atol=atol)


def check_to_one_level(op, inputs, **options):
    """For quantised outputs where ONNX Runtime rounds a rearranged formula, so that a near tie may fall either way."""
    for model, feed in models(op, inputs, **options):
        (actual, shape), (expected, expected_shape) = run(model, feed), run_onnxruntime(model, feed)
        assert_same(shape, expected_shape)
        assert actual.dtype == expected.dtype
        difference = np.abs(actual.astype(int) - expected)
        assert difference.max() <= 1
        assert difference.mean() <= 0.01
