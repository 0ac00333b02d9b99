"""Operators that draw random numbers. They are never folded, and never merged with their twins."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from trunkline.graph import Node, Type, Value
from trunkline.graph.tensors import dtype_of
from trunkline.ops import limits, rules
from trunkline.ops.builder import Builder
from trunkline.ops.generators import retyped_like_input
from trunkline.ops.registry import INTERNAL, lowering, op
from trunkline.ops.rules import widened

Array = np.ndarray
_shared: "np.random.Generator | None" = None  # quoted, since NumPy imports `random` when it is first named


def set_seed(seed: int) -> None:
    """Makes the draws of nodes without a `seed` attribute repeatable, for the whole process."""
    global _shared
    _shared = np.random.default_rng(seed % 2**64)


def _generator(seed: float | None) -> "np.random.Generator":
    if seed is None:
        return _shared or np.random.default_rng()  # new entropy each time, so that forked workers differ
    return np.random.default_rng(int(np.float64(seed).view(np.uint64)))


def _stated_type(node: Node) -> Type:
    return Type(dtype_of(node.attrs["dtype"]), node.attrs["shape"])


@op("RandomNormal", shape=_stated_type, pure=False)
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Array:
    return _normal(shape, dtype_of(dtype), mean, scale, seed)


@op("RandomNormalLike", shape=retyped_like_input, pure=False)
def random_normal_like(
    x: Array, *, dtype: int | None = None, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Array:
    return _normal(x.shape, dtype_of(dtype) if dtype else x.dtype, mean, scale, seed)


def _normal(shape: Sequence[int], dtype: np.dtype, mean: float, scale: float, seed: float | None) -> Array:
    return _generator(seed).normal(mean, abs(scale), limits.check_tensor(shape, np.float64)).astype(dtype)


@op("RandomUniform", shape=_stated_type, pure=False)
def random_uniform(
    *, shape: Sequence[int], dtype: int = TensorProto.FLOAT, low: float = 0, high: float = 1, seed: float | None = None
) -> Array:
    return _uniform(shape, dtype_of(dtype), low, high, seed)


@op("RandomUniformLike", shape=retyped_like_input, pure=False)
def random_uniform_like(
    x: Array, *, dtype: int | None = None, low: float = 0, high: float = 1, seed: float | None = None
) -> Array:
    return _uniform(x.shape, dtype_of(dtype) if dtype else x.dtype, low, high, seed)


def _uniform(shape: Sequence[int], dtype: np.dtype, low: float, high: float, seed: float | None) -> Array:
    values = _generator(seed).uniform(low, high, limits.check_tensor(shape, np.float64)).astype(dtype)
    return np.minimum(values, np.nextafter(dtype.type(high), dtype.type(low)))  # rounding must not reach `high`


@op("Bernoulli", shape=retyped_like_input, pure=False)
def bernoulli(probabilities: Array, *, dtype: int | None = None, seed: float | None = None) -> Array:
    drawn = _generator(seed).random(probabilities.shape) < widened(probabilities)
    return drawn.astype(dtype_of(dtype) if dtype else probabilities.dtype)


def _multinomial_type(node: Node) -> Type:
    return Type(dtype_of(node.attrs["dtype"]), (node.input(0).shape[0], node.attrs["sample_size"]))


@op("Multinomial", shape=_multinomial_type, pure=False)
def multinomial(
    logits: Array, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Array:
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError(f"the input must have shape [batch, classes], not {list(logits.shape)}")
    logits = logits.astype(np.float64)
    totals = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
    if np.isnan(totals).any():
        raise ValueError("each row needs a finite logit, and none that is NaN or +inf")
    # With each row's number added, one sorted search serves all rows.
    rows = np.arange(len(logits))[:, None]
    draws = rows + _generator(seed).random(limits.check_tensor((len(logits), sample_size), np.float64))
    found = np.searchsorted((rows + totals / totals[:, -1:]).ravel(), draws, side="right")
    return np.minimum(found - rows * logits.shape[1], logits.shape[1] - 1).astype(dtype_of(dtype))


@lowering("Dropout", since=10, pure=False)
def dropout(
    b: Builder,
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    outputs: int,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[Value]:
    if training and not (training.weight and not training.array.any()):
        return b.multi("Dropout", 2, x, rate or np.float32(ratio), training, domain=INTERNAL, seed=seed)
    return [x, b.op("ConstantOfShape", b.op("Shape", x), value=np.ones(1, bool))] if outputs > 1 else [x]


@lowering("Dropout", until=9)
def dropout_with_float_mask(b: Builder, x: Value, *, outputs: int, ratio: float = 0.5) -> list[Value]:
    _, *masks = b.multi("Dropout", outputs, x)
    return [x, *(b.op("CastLike", mask, x) for mask in masks)]


def _dropout_types(node: Node) -> list[Type]:
    return [rules.like_input(node), Type(rules.BOOL, node.input(0).shape)]


@op("Dropout", domain=INTERNAL, shape=_dropout_types, pure=False)
def training_dropout(x: Array, rate: Array, training: Array, *, seed: int | None = None) -> tuple[Array, Array]:
    if not rules.scalar(training):
        return x, np.ones(x.shape, bool)
    if not 0 <= (ratio := rules.scalar(rate)) < 1:
        raise ValueError(f"ratio {ratio} is outside [0, 1)")
    # A seed means the stream that the standard's own examples use.
    kept = (_generator(None) if seed is None else np.random.RandomState(seed % 2**32)).random(x.shape) >= ratio
    return (widened(x) * kept / (1 - ratio)).astype(x.dtype), kept
