from functools import partial

import ml_dtypes
import numpy as np
import pytest

from tests.engine.ops.nn import cases
from tests.engine.ops.nn.cases import floats, ints, levels
from tests.engine.support import node_model, run_onnxruntime

check = partial(cases.check, domain="com.microsoft")
check_to_one_level = partial(cases.check_to_one_level, domain="com.microsoft")
BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def parameters(dtype, scale):
    return [np.float32(scale), dtype(9 if dtype is np.int8 else 121)]


def quantized(*shape, dtype, scale=0.031, seed=0):
    return [levels(*shape, dtype=dtype, seed=seed), *parameters(dtype, scale)]


@BYTES
@pytest.mark.parametrize(
    ("op", "scale", "attrs"),
    [
        ("QLinearSigmoid", 1 / 128, {}),
        ("QLinearLeakyRelu", 0.027, {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", 0.007, {}),
        ("QLinearGlobalAveragePool", 0.007, {"channels_last": 1}),
    ],
)
def test_exact_unary(op, scale, attrs, dtype):
    check(op, [*quantized(2, 8, 6, 7, dtype=dtype), *parameters(dtype, scale)], **attrs)


@BYTES
@pytest.mark.parametrize(
    ("op", "scale", "attrs"),
    [
        ("QLinearSoftmax", 1 / 256, {"attributes": {"opset": 13}, "axis": 1}),
        ("QLinearSoftmax", 1 / 256, {"attributes": {"opset": 11}, "axis": 2}),
        ("QLinearAveragePool", 0.02193, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}),
        ("QLinearAveragePool", 0.02193, {"kernel_shape": [3, 2], "channels_last": 1, "count_include_pad": 1}),
    ],
)
def test_rounded_unary(op, scale, attrs, dtype):
    check_to_one_level(op, [*quantized(2, 8, 6, 7, dtype=dtype), *parameters(dtype, scale)], **attrs)


@BYTES
def test_missing_zero_points_are_zero(dtype):
    x, x_scale, y_scale = levels(50, dtype=dtype), np.float32(0.05), np.float32(1 / 200)
    model = node_model("QLinearSigmoid", [x, x_scale, dtype(0), y_scale, dtype(0)], domain="com.microsoft")
    check("QLinearSigmoid", [x, x_scale, None, y_scale], expected=run_onnxruntime(*model))


def test_reduce_mean():
    x, scale, zero = quantized(4, 7, dtype=np.uint8)
    expected = np.rint(x.mean(1)).astype(np.uint8)
    check("QLinearReduceMean", [x, scale, zero, scale, zero], axes=[1], keepdims=0, expected=[expected])


@BYTES
@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
def test_binary(op, dtype):
    left, right = quantized(4, 9, 30, dtype=dtype), quantized(9, 1, dtype=dtype, scale=0.0173)
    check_to_one_level(op, [*left, *right, *parameters(dtype, 0.0437)])


@BYTES
def test_concat_and_where(dtype):
    left, right = quantized(4, 30, dtype=dtype), quantized(4, 30, dtype=dtype, scale=0.0173, seed=1)
    check("QLinearConcat", [*left[1:], *left, *right], axis=1, data=(2, 5))
    check("QLinearWhere", [floats(4, 30) > 0, *left, *right, *parameters(dtype, 0.029)])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16])
def test_quantize_and_dequantize(dtype):
    scale, zero = np.float32([0.01, 0.02, 0.03]), levels(3, dtype=dtype)
    check("QuantizeLinear", [floats(2, 3, 4), scale, zero], axis=1)
    check("DequantizeLinear", [levels(2, 3, 4, dtype=dtype), scale, zero], axis=1)


def weights(*shape, dtype, columns):
    scale = np.asarray(np.abs(floats(*columns)) * 0.01 + 0.005, np.float32)
    return levels(*shape, dtype=dtype, bits=7), scale, np.full(columns, 0 if dtype is np.int8 else 64, dtype)


@BYTES
@pytest.mark.parametrize("columns", [(), (1,), (5,)])
def test_products(dtype, columns):
    (a, a_scale, a_zero), (w, w_scale, w_zero) = (
        quantized(2, 3, 40, dtype=np.uint8),
        weights(40, 5, dtype=dtype, columns=columns),
    )
    check("MatMulIntegerToFloat", [a, w, a_scale, w_scale, a_zero, w_zero, floats(5)])
    check("MatMulIntegerToFloat", [a, w, a_scale, w_scale])
    check("DynamicQuantizeMatMul", [floats(2, 3, 40), w, w_scale, w_zero, floats(5)])
    gemm = [a[0], a_scale, a_zero, w.T.copy(), w_scale, w_zero, levels(5, dtype=np.int32, bits=12)]
    check("QGemm", gemm, transB=1, alpha=0.5)
    check("QGemm", [*gemm, *parameters(np.uint8, 0.3)], transB=1)


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_a_vector_of_input_scales_follows_onnx_runtime(shape):
    w, w_scale, _ = weights(8, 4, dtype=np.int8, columns=())
    check("MatMulIntegerToFloat", [levels(4, 8), w, np.abs(floats(*shape)), w_scale])


def test_channels_last_conv():
    inputs = [*quantized(2, 6, 5, 4, dtype=np.uint8), *weights(3, 4, 3, 3, dtype=np.int8, columns=(3,))]
    check("QLinearConv", [*inputs, *parameters(np.uint8, 0.2)], channels_last=1, pads=[1, 1, 1, 1])


@BYTES
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantize_lstm(dtype, direction, per_channel):
    count = 2 if direction == "bidirectional" else 1
    columns = (count, 16) if per_channel else (count,)
    (w, *w_parameters), (r, *r_parameters) = (weights(count, n, 16, dtype=dtype, columns=columns) for n in (6, 4))
    state = floats(count, 3, 4)
    inputs = [
        floats(5, 3, 6),
        w,
        r,
        floats(count, 32),
        None,
        state,
        -state,
        floats(count, 12),
        *w_parameters,
        *r_parameters,
    ]
    check("DynamicQuantizeLSTM", inputs, direction=direction, hidden_size=4, outputs=3)
    inputs[4] = np.int32([5, 2, 3])
    # ONNX Runtime lets a row that has ended sway the others' scale for one more step: a difference below one level.
    check("DynamicQuantizeLSTM", inputs, direction=direction, hidden_size=4, outputs=3, atol=1 / 255)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
def test_matmul_n_bits(bits, zeros):
    packed, scales = levels(5, 3, 2 * bits), floats(5, 3) / 2**bits
    zero_points = zeros and levels(5, -(-3 * bits // 8))
    check(
        "MatMulNBits",
        [floats(2, 3, 40), packed, scales, zero_points, None, floats(5)],
        K=40,
        N=5,
        block_size=16,
        bits=bits,
    )


def test_matmul_n_bits_with_float_zero_points_or_reordered_rows():
    inputs, attrs = [floats(3, 32), levels(5, 2, 8), floats(10) / 16], {"K": 32, "N": 5, "block_size": 16}
    check("MatMulNBits", [*inputs, floats(10) + 8], **attrs)
    check("MatMulNBits", [*inputs, None, np.arange(32, dtype=np.int32) % 2], **attrs)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [False, True])
def test_gather_of_packed_bytes(bits, zeros):
    inputs = [levels(6, 4 * bits), ints([5, 0], [-1, 2]), floats(6, 2), levels(6, bits // 4) if zeros else None]
    check("GatherBlockQuantized", inputs, bits=bits, block_size=16, data=(1,))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("axis", [0, 1])
def test_gather_of_4_bit_values(dtype, axis):
    inputs = [levels(6, 32, bits=3).astype(dtype), ints([5, 0], [-1, 2]), floats(6, 2)]
    model, feed = node_model(
        "GatherBlockQuantized", inputs, constant=(0, 2), domain="com.microsoft", block_size=16, gather_axis=axis
    )
    check("GatherBlockQuantized", inputs, block_size=16, gather_axis=axis, expected=run_onnxruntime(model, feed))
