"""Every element type that an operator's schema allows gives that type back, with the right values."""

import pickle

import numpy as np
import onnx
import pytest

from tests.engine.graphs import session_of
from tests.engine.support import assert_same, node_model, run
from trunkline.graph.tensors import dtype_of

OPSET = onnx.defs.onnx_opset_version()
X = object()
"""Stands for the data, in each element type."""
VALUES = np.array([[1, 2, 4], [4, 1, 1]], np.float64)
FIRST = np.array([0])

UNARY = "Abs Neg Sqrt Exp Erf Tanh Sigmoid Floor Round Sign Reciprocal Relu LeakyRelu Elu Gelu Softplus HardSwish Clip"
UNARY += " IsNaN IsInf Identity Transpose Flatten Squeeze Shape Size NonZero Unique Trilu EyeLike Dropout Shrink"
BINARY = "Add Sub Mul Div Mod Max Min Sum Mean Equal Less GreaterOrEqual PRelu"
CALLS = {
    **{op: ([X], {}) for op in UNARY.split()},
    **{op: ([X, X], {}) for op in BINARY.split()},
    "Pow": ([X, np.array([2])], {}),
    "Reshape": ([X, np.array([-1])], {}),
    "Unsqueeze": ([X, FIRST], {}),
    "Expand": ([X, np.array([2, 1, 1])], {}),
    "Tile": ([X, np.array([2, 1])], {}),
    "Slice": ([X, FIRST, FIRST + 1], {}),
    "Split": ([X], {"num_outputs": 2, "outputs": 2}),
    "Concat": ([X, X], {"axis": 0}),
    "Pad": ([X, np.array([0, 1, 0, 1])], {"mode": "edge"}),
    "Gather": ([X, FIRST], {}),
    "GatherND": ([X, FIRST], {}),
    "GatherElements": ([X, FIRST[None]], {}),
    "ScatterND": ([X, np.array([[1], [0]]), X], {}),
    "Compress": ([X, np.array([False, True])], {}),
    "CumSum": ([X, np.int64(1)], {}),
    "TopK": ([X, np.array([2])], {}),
    "ReverseSequence": ([X, np.array([2, 1, 2])], {}),
    "Cast": ([X], {"to": onnx.TensorProto.DOUBLE}),
}
INEXACT = {"float16": 2e-3, "bfloat16": 1e-2}


def allowed_dtypes(op):
    names = onnx.defs.get_schema(op).inputs[0].types
    types = (onnx.TensorProto.DataType.Value(name[7:-1].upper()) for name in sorted(names) if name.startswith("tensor"))
    return [dtype for dtype in map(dtype_of, types) if dtype.kind != "c"]


def holding(values, dtype):
    return values.astype(np.int64).astype(str).astype(object) if dtype.kind == "O" else values.astype(dtype)


@pytest.mark.parametrize("op", CALLS)
def test_each_type_agrees_with_double(op):
    inputs, options = CALLS[op]

    def result(data):
        return run(*node_model(op, [data if x is X else x for x in inputs], opset=OPSET, **options))[0]

    for dtype in allowed_dtypes(op):
        if dtype.kind == "O" and op in ("Trilu", "NonZero"):
            continue  # they depend on what counts as zero, which for strings is ""
        data = holding(VALUES, dtype)
        exact = result(data.astype(np.float64))
        expected = holding(exact, dtype) if exact.dtype == np.float64 and op != "Cast" else exact
        assert_same(result(data), expected, rtol=INEXACT.get(dtype.name, 1e-5))


@pytest.mark.parametrize(
    ("op", "x", "to", "expected"),
    [("Cast", np.int64([2**40 + 1]), 11, np.float64([2**40 + 1])), ("BitCast", np.array([True]), 2, np.uint8([1]))],
)
def test_an_array_that_was_pickled_is_cast_like_any_other(op, x, to, expected):
    model, feed = node_model(op, [pickle.loads(pickle.dumps(x))], opset=26, to=to)
    assert_same(session_of(model, plain=True).run(None, feed), [expected], rtol=0, atol=0)
