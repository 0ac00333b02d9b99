from functools import partial

import numpy as np
import pytest
from scipy.special import erf, softmax

from tests.engine.ops.nn import cases
from tests.engine.ops.nn.cases import floats, ints
from tests.engine.support import node_model, run_onnxruntime

check = partial(cases.check, domain="com.microsoft")
X, ROW = floats(2, 3, 8), floats(8)


def standard(op, inputs, **attrs):
    return run_onnxruntime(*node_model(op, inputs, **attrs))[0]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, ROW], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, ROW], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
        ("Trilu", [X, np.int64(1)], {"upper": 0}),
        ("Trilu", [X], {}),
        ("GridSample", [floats(1, 2, 4, 4), floats(1, 3, 3, 2)], {}),
        ("TransposeMatMul", [X, floats(2, 4, 8)], {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [X, floats(2, 3, 4)], {"transA": 1}),
        ("FusedMatMul", [X, ROW], {"transB": 1}),
        ("FusedMatMul", [floats(5, 2, 3, 4), floats(6, 2, 3, 4)], {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ("FusedGemm", [X[0], floats(4, 8), floats(4)], {"transB": 1, "activation": "Relu"}),
        ("FusedGemm", [X[0], floats(8, 4)], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
        ("FusedGemm", [X[0], floats(8, 4)], {"activation": "Selu", "activation_alpha": 0.3, "activation_gamma": 2.0}),
        (
            "FusedGemm",
            [X[0], floats(8, 4)],
            {"activation": "ScaledTanh", "activation_alpha": 3.0, "activation_beta": 0.2},
        ),
        ("NhwcMaxPool", [cases.levels(1, 5, 5, 3)], {"kernel_shape": [2, 2]}),
    ],
)
def test_against_onnx_runtime(op, inputs, attrs):
    check(op, inputs, **attrs)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Sigmoid", []), ("LeakyRelu", [0.2]), ("Clip", [0.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_conv(activation, parameters):
    inputs = [floats(2, 3, 5, 5), floats(4, 3, 3, 3), floats(4), floats(2, 4, 3, 3)]
    attrs = {"activation": activation} | ({"activation_params": parameters} if parameters else {})
    check("FusedConv", inputs, **attrs)
    check("FusedConv", inputs[:2], pads=[1, 1, 1, 1], **attrs)


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
def test_skip_norms(skip):
    inputs = [X, floats(*skip, seed=1), ROW, floats(8, seed=2), floats(8, seed=3)]
    check("SkipLayerNormalization", inputs)
    check("SkipLayerNormalization", inputs[:3], epsilon=0.1)
    check("SkipSimplifiedLayerNormalization", inputs[:4])


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_norms_give_their_statistics_and_sum(op):
    check(op, [X, floats(2, 3, 8, seed=1), ROW, floats(8, seed=2)], outputs=4)


IDS, SEGMENTS, MASK = np.int32([[[4, 0, 9], [1, 1, 7]], [[0, 0, 1], [0, 1, 1]], [[1, 1, 0], [1, 1, 1]]])


def test_embed_layer_normalization():
    words, places, segments, beta = floats(10, 8), floats(6, 8), floats(2, 8), floats(8, seed=1)
    op = "EmbedLayerNormalization"
    check(op, [IDS, SEGMENTS, words, places, segments, ROW, beta, MASK], outputs=3)
    check(op, [IDS, None, words, places, None, ROW, beta, None, ints([5, 3, 1], dtype=np.int32)], outputs=2)


@pytest.mark.parametrize("segmented", [False, True])
def test_quantized_embed_layer_normalization(segmented):
    tensors = [cases.levels(*shape, seed=seed) for seed, shape in enumerate([(10, 8), (6, 8), (2, 8), (8,), (8,)])]
    scales, zeros = [np.float32(0.01 * n) for n in range(1, 6)], [np.uint8(100 + n) for n in range(5)]
    if not segmented:
        tensors[2] = scales[2] = zeros[2] = None
    check(
        "QEmbedLayerNormalization", [IDS, SEGMENTS if segmented else None, *tensors, MASK, *scales, *zeros], outputs=2
    )


@pytest.mark.parametrize(
    ("bias_shape", "attrs", "row_of"),
    [
        ((2, 1, 4, 5), {"axis": 2, "is_inner_broadcast": 1}, lambda row: row // 3),
        ((2, 20), {"axis": -2, "is_inner_broadcast": 1}, lambda row: row // 3),
        ((3, 4, 5), {"axis": 2, "is_inner_broadcast": 0}, lambda row: row % 3),
        ((2, 3, 4, 5), {"axis": 2, "is_inner_broadcast": 0}, lambda row: row),
        ((2, 1, 4, 5), {"softmax_axis": 2, "broadcast_axis": 1}, lambda row: row // 3),
    ],
)
def test_bias_softmax(bias_shape, attrs, row_of):
    x, bias = floats(2, 3, 4, 5), floats(*bias_shape, seed=1)
    expected = softmax(x.reshape(6, 20) + bias.reshape(-1, 20)[row_of(np.arange(6))], axis=1).reshape(x.shape)
    check("BiasSoftmax", [x, bias], expected=[expected], **attrs)


def test_gelus_without_a_cpu_kernel():
    w, (value, gate) = floats(8, 8), np.split(X + ROW, 2, axis=-1)
    check("GemmFastGelu", [X, w, ROW], expected=[standard("Gelu", [X @ w + ROW], approximate="tanh")])
    check("BiasSplitGelu", [X, ROW], expected=[value * gate * (1 + erf(gate / 2**0.5)) / 2])
    check("BiasAdd", [X, ROW, X], expected=[X + ROW + X])


def test_channels_last_operators_without_a_cpu_kernel():
    first, last = (0, 3, 1, 2), (0, 2, 3, 1)
    x, w, skip, beta = floats(2, 4, 5, 8), floats(3, 2, 2, 8), floats(2, 8), floats(8, seed=1)
    check("NhwcConv", [x, w], expected=[standard("Conv", [x.transpose(first), w.transpose(first)]).transpose(last)])

    total = x + skip[:, None, None] + beta
    y = standard("GroupNormalization", [total.transpose(first), ROW, beta], num_groups=2).transpose(last)
    check("GroupNorm", [total, ROW, beta], groups=2, activation=1, expected=[y / (1 + np.exp(-y))])
    check("SkipGroupNorm", [x, ROW, beta, skip, beta], groups=2, activation=0, outputs=2, expected=[y, total])
