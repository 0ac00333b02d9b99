"""Activations, written in elementwise primitives so that they fuse like any other chain."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from trunkline.graph import Value
from trunkline.graph.facts import ShapeError
from trunkline.ops.builder import Builder
from trunkline.ops.registry import lowering
from trunkline.ops.widening import widen

_FLOAT_MAX = float(np.finfo(np.float32).max)


def _rounded_once(activation: Callable[..., Value]) -> Callable[..., Value]:
    """Computes float16 and its kin in float32, so that the steps of a formula do not each round."""

    @functools.wraps(activation)
    def lower(b: Builder, x: Value, **attrs: Any) -> Value:
        return b.cast(activation(b, widen(b, x), **attrs), x.dtype)

    return lower


@lowering("Relu")
def relu(b: Builder, x: Value) -> Value:
    return b.op("Max", x, 0.0)


@lowering("Clip", since=11)
def clip(b: Builder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """A bound that is absent is the type's largest finite number, so infinities are clipped too."""
    largest = None if x.dtype.kind in "iu" else float(ml_dtypes.finfo(x.dtype).max)
    for name, bound, default in (("Max", low, largest and -largest), ("Min", high, largest)):
        if bound:
            x = b.op(name, x, bound if bound.type.dims == () else b.op("Reshape", bound, []))
        elif default:
            x = b.op(name, x, default)
    return x


@lowering("Clip", until=10)
def clip_by_attributes(b: Builder, x: Value, *, min: float = -_FLOAT_MAX, max: float = _FLOAT_MAX) -> Value:
    with np.errstate(over="ignore"):
        return b.op("Min", b.op("Max", x, float(min)), float(max))


@lowering("LeakyRelu")
@_rounded_once
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.op("Where", b.op("Less", x, 0.0), b.op("Mul", x, float(alpha)), x)


@lowering("PRelu")
def parametric_relu(b: Builder, x: Value, slope: Value) -> Value:
    return b.op("Where", b.op("Less", x, 0.0), b.op("Mul", x, slope), x)


@lowering("ThresholdedRelu")
@_rounded_once
def thresholded_relu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.op("Where", b.op("Greater", x, float(alpha)), x, 0.0)


def _exponential_below_zero(b: Builder, x: Value, exponent: Value, alpha: float) -> Value:
    below = b.op("Mul", b.op("Sub", b.op("Exp", exponent), 1.0), float(alpha))
    return b.op("Where", b.op("Less", x, 0.0), below, x)


@lowering("Elu")
@_rounded_once
def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return _exponential_below_zero(b, x, x, alpha)


@lowering("Selu")
@_rounded_once
def selu(b: Builder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return b.op("Mul", _exponential_below_zero(b, x, x, alpha), float(gamma))


@lowering("Celu")
@_rounded_once
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return _exponential_below_zero(b, x, b.op("Div", x, float(alpha)), alpha)


@lowering("HardSigmoid")
@_rounded_once
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.op("Clip", b.op("Add", b.op("Mul", x, float(alpha)), float(beta)), 0.0, 1.0)


@lowering("HardSwish")
@_rounded_once
def hard_swish(b: Builder, x: Value) -> Value:
    return b.op("Mul", x, b.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))


@lowering("Softplus")
@_rounded_once
def softplus(b: Builder, x: Value) -> Value:
    return b.op("Add", b.op("Max", x, 0.0), b.op("Log1p", b.op("Exp", b.op("Neg", b.op("Abs", x)))))


@lowering("Softsign")
@_rounded_once
def softsign(b: Builder, x: Value) -> Value:
    return b.op("Div", x, b.op("Add", b.op("Abs", x), 1.0))


@lowering("Mish")
@_rounded_once
def mish(b: Builder, x: Value) -> Value:
    return b.op("Mul", x, b.op("Tanh", b.op("Softplus", x)))


@lowering("Swish")
@_rounded_once
def swish(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.op("Mul", x, b.op("Sigmoid", x if alpha == 1 else b.op("Mul", x, float(alpha))))


@lowering("Gelu")
@_rounded_once
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "none":
        gate = b.op("Erf", b.op("Mul", x, math.sqrt(0.5)))
    elif approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        gate = b.op("Tanh", b.op("Mul", x, b.op("Add", b.op("Mul", b.op("Mul", x, x), 0.044715 * scale), scale)))
    else:
        raise ShapeError(f"approximate {approximate!r} is neither 'none' nor 'tanh'")
    return b.op("Mul", b.op("Mul", x, 0.5), b.op("Add", gate, 1.0))


@lowering("Shrink")
def shrink(b: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = x if x.dtype == np.float64 else b.cast(x, np.float32)
    above = b.op("Where", b.op("Greater", real, float(lambd)), b.op("Sub", real, float(bias)), 0.0)
    return b.cast(b.op("Where", b.op("Less", real, -float(lambd)), b.op("Add", real, float(bias)), above), x.dtype)
