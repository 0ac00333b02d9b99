import numpy as np
import pytest

from tests.engine.ops.nn.cases import check, floats, levels

EXACT = {"rtol": 0, "atol": 0}
PAIRS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]


def scales(*shape, size=0.02):
    return np.asarray((np.abs(floats(*shape)) + 0.5) * size, np.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize(
    ("shape", "attrs"), [((), {}), ((1,), {}), ((7,), {}), ((3,), {"axis": -1}), ((2, 2, 3), {"block_size": 4})]
)
def test_per_tensor_per_channel_and_blocked(dtype, shape, attrs):
    parameters = [scales(*shape), levels(*shape, dtype=dtype)]
    check("QuantizeLinear", [floats(2, 7, 3) * 3, *parameters], **attrs)
    check("DequantizeLinear", [levels(2, 7, 3, dtype=dtype), *parameters], **attrs, **EXACT)


def test_ties_round_to_even_before_the_zero_point_is_added():
    x = np.float32([0.5, 1.5, 2.5, -0.5, 1e9, -1e9, np.inf, -np.inf])
    check("QuantizeLinear", [x, np.float32(1), np.uint8(3)], opset=10)


@pytest.mark.parametrize("x", [floats(3, 50), np.abs(floats(9)), -np.abs(floats(9)), np.zeros(4, np.float32)])
def test_dynamic_quantize(x):
    check("DynamicQuantizeLinear", [x], outputs=3, **EXACT)


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize("columns", [(), (5,)])
def test_integer_matrix_products(left, right, columns):
    a, b = levels(2, 3, 300, dtype=left), levels(300, 5, dtype=right, bits=7)
    a_zero, b_zero = levels(dtype=left), levels(*columns, dtype=right, bits=7)
    check("MatMulInteger", [a, b, a_zero, b_zero])
    check("QLinearMatMul", [a, scales(), a_zero, b, scales(*columns), b_zero, scales(size=4), a_zero], opset=10)


def test_integer_sums_are_exact_past_float32():
    a = np.full((1, 1001), 255, np.uint8)
    check("MatMulInteger", [a, a.T.copy()], expected=[np.int32([[1001 * 255 * 255]])])


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize("filters", [(), (6,)])
def test_integer_convolutions(left, right, filters):
    x, w = levels(2, 4, 7, 6, dtype=left), levels(6, 2, 3, 3, dtype=right, bits=7)
    x_zero, w_zero = levels(dtype=left), np.full(filters, 3, right)
    attrs = {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1]}
    bias = levels(6, dtype=np.int32, bits=12)
    check("QLinearConv", [x, scales(), x_zero, w, scales(*filters), w_zero, scales(size=0.5), x_zero, bias], **attrs)
    check("ConvInteger", [x, w, x_zero, right(3)], **attrs)
