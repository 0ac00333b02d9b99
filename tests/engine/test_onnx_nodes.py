"""The standard's own operator tests, through `InferenceSession` with optimisation on."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from tests.engine.support import assert_same, run

BFLOAT16_RTOL = 2**-6
"""What the standard's own test runner allows: two steps of bfloat16."""

SET_ASIDE = {
    "test_adagrad": "training",
    "test_adam": "training",
    "test_momentum": "training",
    "test_nesterov_momentum": "training",
    "test_bernoulli": "random sampling: the expected values come from one particular generator",
}
"""Name prefixes of the cases that do not count."""

ROUNDING_DECIDES = "test_attention_4d_causal_fp16_expanded"
EXCEPTIONS = {
    **{
        f"test_logsoftmax_small_log_probability_{dtype}_axis_{axis}_expanded{version}": (
            "the case's own graph takes Log(1 + tiny) in a type that rounds the sum to 1; onnx.reference fails it too"
        )
        for dtype in ("float32", "float64")
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    },
    ROUNDING_DECIDES: "2 of 192 float16 results are one step off, where the tolerance is less than a step",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the case counts taps that lie past the padding; ONNX Runtime does not, and neither do we"
    ),
}
"""The cases that fail, each with its reason. One that starts to pass fails the suite, so the list stays true."""

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # the cases compute their infinities on import
    CASES = {case.name: case for case in load_model_tests(kind="node") if not case.name.startswith(tuple(SET_ASIDE))}


def as_value(data):
    if isinstance(data, list):
        return [as_value(item) for item in data]
    if data is None:
        return None
    array = numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)
    return array.astype(object) if array.dtype.kind == "U" else array


def marked(name):
    reason = EXCEPTIONS.get(name)
    return pytest.param(
        name, marks=[pytest.mark.xfail(reason=reason, strict=name != ROUNDING_DECIDES)] if reason else []
    )


@pytest.mark.parametrize("name", [marked(name) for name in CASES])
def test_node(name):
    case = CASES[name]
    for inputs, expected in case.data_sets:
        feed = {info.name: as_value(data) for info, data in zip(case.model.graph.input, inputs)}
        for actual, wanted in zip(run(case.model, feed), as_value(list(expected)), strict=True):
            coarse = getattr(wanted, "dtype", None) == ml_dtypes.bfloat16
            assert_same(actual, wanted, rtol=max(case.rtol, BFLOAT16_RTOL) if coarse else case.rtol, atol=case.atol)


def test_at_least_99_percent_pass():
    assert EXCEPTIONS.keys() <= CASES.keys()
    assert len(EXCEPTIONS) <= len(CASES) / 100
