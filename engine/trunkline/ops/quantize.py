"""Quantisation, and the two integer products that every quantised operator is lowered onto."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx.numpy_helper import saturate_cast

from trunkline.graph import Node, Type, Value, facts
from trunkline.graph.dims import ceil_div
from trunkline.graph.tensors import dtype_of
from trunkline.ops.builder import Builder
from trunkline.ops.conv import batch_axis_only, conv_dims, convolve
from trunkline.ops.matmul import matmul_axes, matmul_dims, multiply
from trunkline.ops.norms import per_channel
from trunkline.ops.registry import AxisMap, lowering, op
from trunkline.ops.rules import all_but, common_dtype, normal_axis, widened, with_size
from trunkline.ops.windows import window

_UINT8, _INT32, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.float32)


def quantization_axis(node: Node) -> int | None:
    """The axis along which the scale of a QuantizeLinear or DequantizeLinear node varies, if any."""
    return None if node.input(1).size == 1 else normal_axis(node.attrs["axis"], node.input(0).rank)


def _check_parameters(node: Node) -> None:
    x, scale, zero_point = node.input(0), node.input(1), node.optional(2)
    if zero_point:
        facts.require_equal(zero_point.size, scale.size, "the scale and the zero point differ in size")
    if (axis := quantization_axis(node)) is None:
        return
    block = node.attrs["block_size"]
    expected = (
        [ceil_div(dim, block) if i == axis else dim for i, dim in enumerate(x.shape)] if block else [x.shape[axis]]
    )
    if scale.rank != len(expected):
        raise ValueError(f"the scale has shape {list(scale.shape)}, but needs one value or shape {expected}")
    for size, needed in zip(scale.shape, expected):
        facts.require_equal(size, needed, "the scale does not fit the input")


def _parameter_axes(node: Node) -> list[AxisMap | None]:
    axis, rank = quantization_axis(node), node.input(0).rank
    if axis is None or node.attrs["block_size"]:
        own = all_but(rank) if axis is None else all_but(rank, axis)
        return [own, *(v and ((None,) * v.rank if axis is None else own) for v in node.inputs[1:])]
    return [all_but(rank), *(value and (axis,) for value in node.inputs[1:])]


def _spread(parameter: np.ndarray, x: np.ndarray, axis: int, block_size: int) -> np.ndarray:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normal_axis(axis, x.ndim)
    if block_size:
        return np.take(parameter, np.arange(x.shape[axis], like=x) // block_size, axis)
    return parameter.reshape(x.shape[axis], *(1,) * (x.ndim - axis - 1))


def _quantized_dtype(zero_point: Value | np.ndarray | None, output_dtype: int) -> np.dtype:
    return zero_point.dtype if zero_point is not None else dtype_of(output_dtype) if output_dtype else _UINT8


def _quantize_type(node: Node) -> Type:
    _check_parameters(node)
    return Type(_quantized_dtype(node.optional(2), node.attrs["output_dtype"]), node.input(0).shape)


def _dequantize_type(node: Node) -> Type:
    _check_parameters(node)
    common_dtype(node.operands[::2])
    output_dtype = node.attrs["output_dtype"]
    return Type(dtype_of(output_dtype) if output_dtype else node.input(1).dtype, node.input(0).shape)


@op("QuantizeLinear", since=10, shape=_quantize_type, axes=_parameter_axes)
def quantize_linear(
    x: np.ndarray,
    scale: np.ndarray,
    zero_point: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> np.ndarray:
    dtype, working = _quantized_dtype(zero_point, output_dtype), dtype_of(precision) if precision else _FLOAT32
    y = widened(x.astype(working, copy=False) / _spread(scale, x, axis, block_size).astype(working))
    offset = None if zero_point is None else _spread(zero_point, x, axis, block_size).astype(y.dtype)
    if "float" in dtype.name:
        y = y if offset is None else y + offset
        return saturate_cast(y, dtype) if saturate or dtype.name[:6] != "float8" else y.astype(dtype)
    limits, y = ml_dtypes.iinfo(dtype), np.rint(y) if offset is None else np.rint(y) + offset
    return np.fmin(np.fmax(y, limits.min), limits.max).astype(dtype)  # NaN saturates low, as in ONNX Runtime


@op("DequantizeLinear", since=10, shape=_dequantize_type, axes=_parameter_axes)
def dequantize_linear(
    x: np.ndarray,
    scale: np.ndarray,
    zero_point: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> np.ndarray:
    y = x.astype(np.float32)
    if zero_point is not None:
        y -= _spread(zero_point, x, axis, block_size).astype(np.float32)
    y *= _spread(scale, x, axis, block_size).astype(np.float32)
    return y.astype(dtype_of(output_dtype) if output_dtype else scale.dtype, copy=False)


def _dynamic_types(node: Node) -> list[Type]:
    return [Type(_UINT8, node.input(0).shape), Type(_FLOAT32, ()), Type(_UINT8, ())]


@op("DynamicQuantizeLinear", since=11, shape=_dynamic_types)  # no axis rule: one scale depends on every element
def dynamic_quantize_linear(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    low, high = (np.minimum(x.min(), 0), np.maximum(x.max(), 0)) if x.size else (np.float32(0), np.float32(0))
    scale = np.where(high == low, 1, (high - low) / 255).astype(np.float32)
    zero_point = quantize_linear(np.asarray(-low, like=x), scale)
    return quantize_linear(x, scale, zero_point), scale, zero_point


def _check_integer_operands(node: Node) -> None:
    for position in (0, 1):
        operand, zero_point = node.input(position), node.optional(position + 2)
        if common_dtype([operand, zero_point or operand]) not in (np.int8, np.uint8):
            raise ValueError(f"the operands must be int8 or uint8, not {operand.dtype}")


def _matmul_integer_type(node: Node) -> Type:
    _check_integer_operands(node)
    for position, own_axis, inner_axis in ((0, -2, -1), (1, -1, -2)):
        operand, zero_point = node.input(position), node.optional(position + 2)
        if zero_point and zero_point.size != 1:
            if operand.rank < max(zero_point.rank, 2):
                raise ValueError("a zero point has too many axes")
            whole = with_size(operand.shape, operand.rank + inner_axis, 1)
            for size, needed in zip(zero_point.shape[::-1], [whole[own_axis]] if zero_point.rank == 1 else whole[::-1]):
                if size != 1:
                    facts.require_equal(size, needed, "a zero point needs one value, or one for each row or column")
    return Type(_INT32, matmul_dims(node))


def _matmul_integer_axes(node: Node) -> list[AxisMap | None]:
    maps: list[AxisMap | None] = [*matmul_axes(node)]
    for own, own_axis, zero_point in zip(matmul_axes(node), (-2, -1), node.inputs[2:]):
        if zero_point is None or zero_point.size == 1:
            maps.append(zero_point and (None,) * zero_point.rank)
        else:
            maps.append((own[own_axis],) if zero_point.rank == 1 else own[-zero_point.rank :])
    return maps


def _centred(x: np.ndarray, zero_point: np.ndarray | None, trailing: int) -> np.ndarray:
    """In float64, where BLAS is both exact and much faster than NumPy's integer loops."""
    y = x.astype(np.float64)
    if zero_point is not None:
        vector = zero_point.reshape(-1, *(1,) * trailing) if zero_point.ndim == 1 else zero_point
        y -= zero_point.reshape(()) if zero_point.size == 1 else vector
    return y


@op("MatMulInteger", since=10, shape=_matmul_integer_type, axes=_matmul_integer_axes)
def matmul_integer(
    a: np.ndarray, b: np.ndarray, a_zero_point: np.ndarray | None = None, b_zero_point: np.ndarray | None = None
) -> np.ndarray:
    return multiply(_centred(a, a_zero_point, 1), _centred(b, b_zero_point, 0)).astype(np.int64).astype(np.int32)


def _conv_integer_type(node: Node) -> Type:
    _check_integer_operands(node)
    dims = conv_dims(node)
    if x_zero_point := node.optional(2):
        facts.require_equal(x_zero_point.size, 1, "the input needs a single zero point")
    if (w_zero_point := node.optional(3)) and w_zero_point.size != 1:
        facts.require_equal(w_zero_point.size, dims[1], "the weights need one zero point, or one a filter")
    return Type(_INT32, dims)


@op("ConvInteger", since=10, shape=_conv_integer_type, axes=batch_axis_only)
def conv_integer(
    x: np.ndarray,
    w: np.ndarray,
    x_zero_point: np.ndarray | None = None,
    w_zero_point: np.ndarray | None = None,
    *,
    group: int = 1,
    **attrs: object,
) -> np.ndarray:
    geometry = window(x.shape[2:], w.shape[2:], attrs)
    y = convolve(_centred(x, x_zero_point, 0), _centred(w, w_zero_point, w.ndim - 1), geometry, group)
    return y.astype(np.int64).astype(np.int32)


def combined_scale(b: Builder, left: Value, right: Value) -> Value:
    return b.op("Mul", single(b, b.cast(left, np.float32)), single(b, b.cast(right, np.float32)))


def single(b: Builder, parameter: Value) -> Value:
    """Files give a lone scale as a scalar or as a vector of one; only the scalar never adds an axis."""
    return b.op("Reshape", parameter, []) if parameter.rank and parameter.size == 1 else parameter


def requantized(b: Builder, sums: Value, factor: Value, zero_point: Value) -> Value:
    """One multiplication by the ratio of the scales, so that ties round as in ONNX Runtime."""
    return b.op("QuantizeLinear", b.op("Mul", b.cast(sums, np.float32), factor), 1.0, zero_point)


def scale_ratio(b: Builder, left: Value, right: Value, output: Value) -> Value:
    return b.op("Div", combined_scale(b, left, right), single(b, b.cast(output, np.float32)))


@lowering("QLinearMatMul", since=10)
def qlinear_matmul(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero_point: Value,
    right: Value,
    right_scale: Value,
    right_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    if left_scale.rank == 1 and left_scale.size != 1:
        left_scale = b.op("Unsqueeze", left_scale, [1])
    if "float" in left.dtype.name or "float" in right.dtype.name:
        operands = ((left, left_zero_point), (right, right_zero_point))
        sums = b.op("MatMul", *(b.op("Sub", b.cast(x, np.float32), b.cast(zero, np.float32)) for x, zero in operands))
    else:
        sums = b.op("MatMulInteger", left, right, left_zero_point, right_zero_point)
    return requantized(b, sums, scale_ratio(b, left_scale, right_scale, y_scale), y_zero_point)


@lowering("QLinearConv", since=10)
def qlinear_conv(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    **attrs: Any,
) -> Value:
    sums = b.op("ConvInteger", x, w, x_zero_point, w_zero_point, **attrs)
    if bias:
        sums = b.op("Add", sums, per_channel(b, bias, x.rank))
    return requantized(b, sums, per_channel(b, scale_ratio(b, x_scale, w_scale, y_scale), x.rank), y_zero_point)
