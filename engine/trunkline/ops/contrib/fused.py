"""Chains of standard operators that ONNX Runtime's optimiser saves as one node. Our own passes fuse them again."""

from collections.abc import Callable, Sequence
from typing import Any

from trunkline.graph import Value, facts
from trunkline.graph.dims import product
from trunkline.ops.builder import Builder
from trunkline.ops.contrib import contrib
from trunkline.ops.matmul import scaled
from trunkline.ops.rules import normal_axis
from trunkline.ops.softmax import over_trailing_axes

_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}


def _adopted(name: str) -> None:
    @contrib(name)
    def standard(b: Builder, *inputs: Value | None, **attrs: Any) -> Value:
        return b.op(name, *inputs, **attrs)


for _name in ("Gelu", "Trilu", "QuantizeLinear", "DequantizeLinear", "GridSample"):
    _adopted(_name)


def plus(b: Builder, x: Value, *others: Value | None) -> Value:
    for other in filter(None, others):
        x = b.op("Add", x, other)
    return x


def in_channels_first(b: Builder, x: Value, channels_last: int, compute: Callable[[Value], Value]) -> Value:
    if not channels_last:
        return compute(x)
    y = compute(b.op("Transpose", x, perm=(0, x.rank - 1, *range(1, x.rank - 1))))
    return b.op("Transpose", y, perm=(0, *range(2, x.rank), 1))


@contrib("BiasGelu")
def bias_gelu(b: Builder, x: Value, bias: Value) -> Value:
    return b.op("Gelu", plus(b, x, bias))


@contrib("FastGelu")
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return b.op("Gelu", plus(b, x, bias), approximate="tanh")


@contrib("QuickGelu")
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return b.op("Swish", x, alpha=alpha)


@contrib("GemmFastGelu")
def gemm_fast_gelu(b: Builder, x: Value, w: Value, bias: Value | None = None) -> Value:
    return fast_gelu(b, b.op("MatMul", x, w), bias)


@contrib("BiasSplitGelu")
def bias_split_gelu(b: Builder, x: Value, bias: Value) -> Value:
    value, gate = b.multi("Split", 2, plus(b, x, bias), axis=-1, num_outputs=2)
    return b.op("Mul", value, b.op("Gelu", gate))


@contrib("BiasAdd")
def bias_add(b: Builder, x: Value, bias: Value, skip: Value) -> Value:
    return plus(b, x, bias, skip)


def _activated(b: Builder, x: Value, name: str, **parameters: float) -> Value:
    if not name:
        return x
    if name not in _ACTIVATIONS:
        raise ValueError(f"activation cannot be {name!r}")
    if name in ("ScaledTanh", "ParametricSoftplus"):
        inner = b.op("Tanh" if name == "ScaledTanh" else "Softplus", scaled(b, x, parameters["beta"]))
        return scaled(b, inner, parameters["alpha"])
    attrs: dict[str, Any] = {key: parameters[key] for key in _ACTIVATIONS[name] if key in parameters}
    return b.op(name, x, **attrs)


@contrib("FusedConv")
def fused_conv(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Value:
    y = plus(b, b.op("Conv", x, w, bias, **attrs), residual)
    if activation == "Clip":
        return b.op("Clip", y, *activation_params)
    return _activated(b, y, activation, **dict(zip(("alpha", "beta"), activation_params)))


@contrib("NhwcConv")
def nhwc_conv(b: Builder, x: Value, w: Value, bias: Value | None = None, **attrs: Any) -> Value:
    filters = b.op("Transpose", w, perm=(0, w.rank - 1, *range(1, w.rank - 1)))
    return in_channels_first(b, x, True, lambda image: b.op("Conv", image, filters, bias, **attrs))


@contrib("NhwcMaxPool")
def nhwc_max_pool(b: Builder, x: Value, **attrs: Any) -> Value:
    return in_channels_first(b, x, True, lambda image: b.op("MaxPool", image, **attrs))


@contrib("FusedGemm")
def fused_gemm(b: Builder, *inputs: Value | None, activation: str = "", **attrs: Any) -> Value:
    parameters = {key.removeprefix("activation_"): attrs.pop(key) for key in list(attrs) if "activation_" in key}
    return _activated(b, b.op("Gemm", *inputs, **attrs), activation, **parameters)


def _matrix_operand(b: Builder, x: Value, transpose: int, rows_first: int) -> Value:
    perm = [*range(1, x.rank - 1), 0, x.rank - 1] if rows_first and x.rank > 2 else list(range(x.rank))
    if transpose:
        perm[-2:] = reversed(perm[-2:])
    return x if perm == sorted(perm) else b.op("Transpose", x, perm=tuple(perm))


@contrib("FusedMatMul")
@contrib("TransposeMatMul")
def fused_matmul(
    b: Builder,
    left: Value,
    right: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    operands = _matrix_operand(b, left, transA, transBatchA), _matrix_operand(b, right, transB, transBatchB)
    return scaled(b, b.op("MatMul", *operands), alpha)


@contrib("BiasSoftmax")
def bias_softmax(
    b: Builder,
    x: Value,
    bias: Value,
    *,
    axis: int = 1,
    is_inner_broadcast: int | None = None,
    softmax_axis: int | None = None,
    broadcast_axis: int = 1,
) -> Value:
    """Early files have `softmax_axis` and `broadcast_axis` in place of the other two attributes."""
    axis = normal_axis(axis if softmax_axis is None else softmax_axis, x.rank)
    if is_inner_broadcast is None:
        shared = range(normal_axis(broadcast_axis, x.rank), axis)
    else:
        shared = _shared_axes(x, bias, axis, is_inner_broadcast)
    shape = [1 if i in shared else dim for i, dim in enumerate(x.shape)]
    facts.require_equal(bias.size, product(shape), "the bias does not fit the data")
    return over_trailing_axes(b, "Softmax", b.op("Add", x, b.op("Reshape", bias, shape, allowzero=1)), axis)


def _shared_axes(x: Value, bias: Value, axis: int, inner: int) -> range:
    """The axes of `x` along which one row of the bias is reused: the last before `axis`, or else the first."""
    padded = (1,) * (x.rank - bias.rank) + bias.shape
    candidates = [range(axis - count, axis) if inner else range(count) for count in range(axis, -1, -1)]
    for shared in candidates:
        if product(dim for i, dim in enumerate(x.shape) if i not in shared) == bias.size:
            return shared
    return next(shared for shared in candidates if all(padded[i] == 1 for i in shared))
