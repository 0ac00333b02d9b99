"""Operators that keep rows apart must let the engine prove it; the others must not."""

import numpy as np
import pytest

import trunkline
from tests.engine.ops.nn.cases import floats, ints, levels
from tests.engine.support import assert_same, node_model

IMAGE, TOKENS = floats(3, 4, 6, 6), floats(3, 5, 4)
MICROSOFT = {"domain": "com.microsoft"}
SCALE, ZERO = np.float32(0.1), np.uint8(7)

APART = [
    ("MatMul", [TOKENS, floats(4, 2)], {}),
    ("Gemm", [floats(3, 4), floats(2, 4), floats(2)], {"transB": 1}),
    ("Einsum", [TOKENS, floats(5, 4, 2)], {"equation": "bij,ijk->bk"}),
    ("Conv", [IMAGE, floats(2, 4, 3, 3), floats(2)], {}),
    ("ConvTranspose", [IMAGE, floats(4, 2, 3, 3)], {}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 2]}),
    ("GlobalAveragePool", [IMAGE], {}),
    ("Resize", [IMAGE, None, np.float32([1, 1, 2, 2])], {"mode": "linear"}),
    ("LRN", [IMAGE], {"size": 3}),
    ("Softmax", [TOKENS], {"opset": 11}),
    ("ArgMax", [TOKENS], {"axis": 1, "keepdims": 0}),
    ("ReduceL2", [TOKENS, ints(1)], {}),
    ("GroupNormalization", [IMAGE, floats(4), floats(4)], {"num_groups": 2}),
    ("QuantizeLinear", [IMAGE, np.full(4, SCALE), np.full(4, ZERO)], {}),
    ("QLinearConv", [levels(3, 2, 5), SCALE, ZERO, levels(2, 2, 3), SCALE, ZERO, np.float32(9), ZERO], {}),
    ("MatMulInteger", [levels(3, 4), levels(4, 2), ZERO, levels(2)], {}),
    ("LSTM", [TOKENS, floats(1, 8, 4), floats(1, 8, 2)], {"layout": 1, "outputs": 3, "hidden_size": 2}),
    ("STFT", [floats(3, 20, 1), np.int64(4), floats(8)], {}),
    ("Attention", [TOKENS, floats(4, 12), floats(12)], {"num_heads": 2, **MICROSOFT}),
]
MIXED = [
    ("Softmax", [TOKENS], {"axis": 0}),
    ("ReduceMean", [TOKENS, ints(0)], {}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "outputs": 2}),
    ("Resize", [IMAGE, None, np.float32([2, 1, 1, 1])], {}),
    ("LSTM", [TOKENS, floats(1, 8, 4), floats(1, 8, 2)], {"hidden_size": 2}),
    ("MeanVarianceNormalization", [IMAGE], {}),
    ("DynamicQuantizeMatMul", [TOKENS, levels(4, 2), SCALE], MICROSOFT),
]


def session_with_a_batch_axis(op, inputs, options):
    model, _ = node_model(op, inputs, constant=range(1, len(inputs)), **options)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    return trunkline.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(("op", "inputs", "options"), APART, ids=[case[0] for case in APART])
def test_rows_are_proven_apart(op, inputs, options):
    session = session_with_a_batch_axis(op, inputs, options)
    assert session.batching().rows_independent, session.batching().reason
    together = session.run(None, {"in0": inputs[0]})
    assert_same(session.run(None, {"in0": inputs[0][1:2]}), [output[1:2] for output in together], atol=1e-5)


@pytest.mark.parametrize(("op", "inputs", "options"), MIXED, ids=[case[0] for case in MIXED])
def test_mixing_rows_is_noticed(op, inputs, options):
    assert not session_with_a_batch_axis(op, inputs, options).batching().rows_independent
