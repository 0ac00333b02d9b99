"""Operators on 8-bit tensors. Products stay in integers; the others dequantise, compute and quantise."""

from typing import Any

import numpy as np

from trunkline.graph import Value
from trunkline.ops.builder import Builder
from trunkline.ops.contrib import contrib
from trunkline.ops.contrib.fused import in_channels_first, plus
from trunkline.ops.matmul import scaled, transposed_matrix
from trunkline.ops.pooling import spatial_axes
from trunkline.ops.quantize import combined_scale, requantized, single
from trunkline.ops.recurrent import steps_attributes, summed_biases
from trunkline.ops.registry import INTERNAL
from trunkline.ops.softmax import over_trailing_axes


def _real(b: Builder, x: Value | None, scale: Value | None, zero_point: Value | None) -> Value:
    return b.op("DequantizeLinear", x, scale, zero_point)


def _quantized(b: Builder, y: Value, dtype: np.dtype, scale: Value, zero_point: Value | None) -> Value:
    return b.op("QuantizeLinear", y, scale, zero_point or b.constant(0, dtype))


def _unary(name: str) -> None:
    @contrib(f"QLinear{name}")
    def lower(
        b: Builder,
        x: Value,
        x_scale: Value,
        x_zero_point: Value | None,
        y_scale: Value,
        y_zero_point: Value | None = None,
        *,
        channels_last: int = 0,
        **attrs: Any,
    ) -> Value:
        def compute(x: Value) -> Value:
            real = _real(b, x, x_scale, x_zero_point)
            if name == "ReduceMean":
                y = b.op(name, real, list(attrs["axes"]), keepdims=attrs["keepdims"])
            elif name == "Softmax" and attrs.pop("opset") < 13:
                y = over_trailing_axes(b, name, real, attrs.get("axis", -1))
            else:
                y = b.op(name, real, **attrs)
            return _quantized(b, y, x.dtype, y_scale, y_zero_point)

        return in_channels_first(b, x, channels_last, compute)


def _binary(name: str) -> None:
    @contrib(f"QLinear{name}")
    def lower(
        b: Builder,
        left: Value,
        left_scale: Value,
        left_zero_point: Value | None,
        right: Value,
        right_scale: Value,
        right_zero_point: Value | None,
        y_scale: Value,
        y_zero_point: Value | None = None,
    ) -> Value:
        y = b.op(name, _real(b, left, left_scale, left_zero_point), _real(b, right, right_scale, right_zero_point))
        return _quantized(b, y, left.dtype, y_scale, y_zero_point)


for _name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "ReduceMean"):
    _unary(_name)
for _name in ("Add", "Mul"):
    _binary(_name)


@contrib("QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    *,
    channels_last: int = 0,
) -> Value:
    axes = [axis - bool(channels_last) for axis in spatial_axes(x)]
    sums = b.op("ReduceSum", b.op("DequantizeLinear", x, np.float32(1), x_zero_point), axes)
    count = b.cast(b.op("ReduceProd", b.op("Gather", b.op("Shape", x), axes), keepdims=0), np.float32)
    return requantized(b, sums, b.op("Div", x_scale, b.op("Mul", y_scale, count)), y_zero_point)


@contrib("QLinearConcat")
def qlinear_concat(b: Builder, y_scale: Value, y_zero_point: Value, *triples: Value, axis: int) -> Value:
    parts = (_real(b, *triples[start : start + 3]) for start in range(0, len(triples), 3))
    return b.op("Concat", *(b.op("QuantizeLinear", part, y_scale, y_zero_point) for part in parts), axis=axis)


@contrib("QLinearWhere")
def qlinear_where(b: Builder, condition: Value, *rest: Value) -> Value:
    return b.op("QuantizeLinear", b.op("Where", condition, _real(b, *rest[:3]), _real(b, *rest[3:6])), *rest[6:])


@contrib("QLinearConv")
def qlinear_conv(b: Builder, x: Value, *rest: Value | None, channels_last: int = 0, **attrs: Any) -> Value:
    return in_channels_first(b, x, channels_last, lambda image: b.op("QLinearConv", image, *rest, **attrs))


@contrib("QGemm")
def quantized_gemm(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero_point: Value,
    right: Value,
    right_scale: Value,
    right_zero_point: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    operands = transposed_matrix(b, left, transA), transposed_matrix(b, right, transB)
    sums = plus(b, b.op("MatMulInteger", *operands, left_zero_point, right_zero_point), bias)
    factor = combined_scale(b, scaled(b, left_scale, alpha), right_scale)
    if y_scale and y_zero_point:
        return requantized(b, sums, b.op("Div", factor, single(b, y_scale)), y_zero_point)
    return b.op("Mul", b.cast(sums, np.float32), factor)


@contrib("MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: Builder,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero_point: Value | None = None,
    right_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """Both scales broadcast against the output, so a vector always scales columns."""
    sums = b.op("MatMulInteger", left, right, left_zero_point, right_zero_point)
    y = b.op("Mul", b.cast(sums, np.float32), combined_scale(b, left_scale, right_scale))
    return b.cast(plus(b, y, bias and b.cast(bias, np.float32)), right_scale.dtype)


@contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: Builder, x: Value, w: Value, w_scale: Value, w_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    quantized, scale, zero_point = b.multi("DynamicQuantizeLinear", 3, x)
    return matmul_integer_to_float(b, quantized, w, scale, w_scale, zero_point, w_zero_point, bias)


@contrib("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    **attrs: Any,
) -> list[Value]:
    directions, features, width = map(int, w.shape)

    def for_each_column(parameter: Value) -> Value:
        return b.op("Expand", b.op("Reshape", parameter, [directions, -1]), [directions, width])

    def flat(parameter: Value) -> Value:
        return b.op("Reshape", parameter, [directions * width])

    weights = b.op("Reshape", b.op("Transpose", w, perm=(1, 0, 2)), [features, directions * width])
    parameters = flat(for_each_column(w_scale)), flat(for_each_column(w_zero_point))
    gates = dynamic_quantize_matmul(b, x, weights, *parameters, bias and flat(summed_biases(b, bias)))
    inputs = (b.op("Reshape", gates, [0, 0, directions, width]), r, lengths, initial_h, initial_c, peepholes)
    parameters = for_each_column(r_scale), for_each_column(r_zero_point)
    y, *states = b.multi("LSTMSteps", 3, *inputs, *parameters, domain=INTERNAL, **steps_attributes("LSTM", **attrs))
    return [b.op("Transpose", y, perm=(0, 2, 1, 3)), *states]
