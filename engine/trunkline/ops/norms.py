"""Normalisations, all written as reductions and elementwise operators, which fuse into one kernel."""

from collections.abc import Sequence

import numpy as np

from trunkline.graph import Node, Type, Value
from trunkline.graph.tensors import dtype_of
from trunkline.ops.builder import Builder
from trunkline.ops.pooling import spatial_axes
from trunkline.ops.registry import AxisMap, lowering, op
from trunkline.ops.rules import normal_axis, widened
from trunkline.ops.widening import widen


def moments(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the centred values and their variance: two passes, so that a large mean cancels nothing."""
    mean = b.op("ReduceMean", x, axes)
    centred = b.op("Sub", x, mean)
    return mean, centred, _mean_square(b, centred, axes)


def _mean_square(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return b.op("ReduceMean", b.op("Mul", x, x), axes)


def _inverse_deviation(b: Builder, variance: Value, epsilon: float) -> Value:
    return b.op("Reciprocal", b.op("Sqrt", b.op("Add", variance, float(epsilon))))


def standardised(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    _, centred, variance = moments(b, widen(b, x), axes)
    return b.op("Mul", centred, _inverse_deviation(b, variance, epsilon))


def affine(b: Builder, x: Value, scale: Value, bias: Value | None, dtype: np.dtype) -> Value:
    y = b.op("Mul", x, b.cast(scale, x.dtype))
    return b.cast(b.op("Add", y, b.cast(bias, x.dtype)) if bias else y, dtype)


def per_channel(b: Builder, values: Value, rank: int) -> Value:
    """[channels] reshaped to broadcast along axis 1."""
    return b.op("Reshape", values, [-1, *[1] * (rank - 2)]) if rank > 2 and values.rank == 1 else values


def _trailing_axes(x: Value, axis: int) -> list[int]:
    return list(range(normal_axis(axis, x.rank), x.rank))


@lowering("LayerNormalization")  # below opset 17 it is ONNX Runtime's own, with the same meaning
def layer_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> list[Value]:
    mean, centred, variance = moments(b, widen(b, x), _trailing_axes(x, axis))
    inverse = _inverse_deviation(b, variance, epsilon)
    y = affine(b, b.op("Mul", centred, inverse), scale, bias, x.dtype)
    return [y, *(b.cast(statistic, dtype_of(stash_type)) for statistic in (mean, inverse)[: outputs - 1])]


@lowering("RMSNormalization", since=23)
@lowering("SimplifiedLayerNormalization")
def rms_normalization(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, outputs: int
) -> list[Value]:
    wide = widen(b, x)
    inverse = _inverse_deviation(b, _mean_square(b, wide, _trailing_axes(x, axis)), epsilon)
    y = affine(b, b.op("Mul", wide, inverse), scale, None, scale.dtype)
    return [y, b.cast(inverse, dtype_of(stash_type))] if outputs > 1 else [y]


@lowering("InstanceNormalization")
def instance_normalization(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    y = standardised(b, x, spatial_axes(x), epsilon)
    return affine(b, y, per_channel(b, scale, x.rank), per_channel(b, bias, x.rank), x.dtype)


def _in_groups(b: Builder, x: Value, groups: int) -> Value:
    return b.op("Reshape", x, [0, groups, -1])


@lowering("GroupNormalization", since=21)
def group_normalization(
    b: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = b.op("Reshape", standardised(b, _in_groups(b, x, num_groups), [2], epsilon), b.op("Shape", x))
    return affine(b, y, per_channel(b, scale, x.rank), per_channel(b, bias, x.rank), x.dtype)


@lowering("GroupNormalization", since=18, until=20)
def group_normalization_with_one_scale_a_group(
    b: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    y = b.op("InstanceNormalization", _in_groups(b, x, num_groups), scale, bias, epsilon=epsilon)
    return b.op("Reshape", y, b.op("Shape", x))


@lowering("BatchNormalization", since=7)
def batch_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    wide, running = widen(b, x), []
    if training_mode:
        current_mean, _, current_variance = moments(b, wide, [0, *range(2, x.rank)])
        current = [b.op("Reshape", statistic, [-1]) for statistic in (current_mean, current_variance)]
        for old, new in zip((mean, variance), current):
            blend = b.op("Add", b.op("Mul", b.cast(old, wide.dtype), momentum), b.op("Mul", new, 1 - momentum))
            running.append(b.cast(blend, old.dtype))
        mean, variance = current
    scale, bias, mean, variance = (b.cast(value, wide.dtype) for value in (scale, bias, mean, variance))
    factor = b.op("Div", scale, b.op("Sqrt", b.op("Add", variance, float(epsilon))))
    offset = b.op("Sub", bias, b.op("Mul", mean, factor))
    return [affine(b, wide, per_channel(b, factor, x.rank), per_channel(b, offset, x.rank), x.dtype), *running]


@lowering("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    b: Builder, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    _, centred, variance = moments(b, widen(b, x), list(axes))
    return b.cast(b.op("Div", centred, b.op("Add", b.op("Sqrt", variance), float(epsilon))), x.dtype)


@lowering("LpNormalization")
def lp_normalization(b: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    wide = widen(b, x)
    norm = b.op(f"ReduceL{p}", wide, [axis])
    return b.cast(b.op("Div", wide, b.op("Where", b.op("Equal", norm, 0.0), 1.0, norm)), x.dtype)


def _lrn_axes(node: Node) -> list[AxisMap]:
    return [(0, None, *range(2, node.input(0).rank))]


@op("LRN", shape=lambda node: Type(node.input(0).dtype, node.input(0).shape), axes=_lrn_axes)
def lrn(x: np.ndarray, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> np.ndarray:
    wide = widened(x)
    squares = np.pad(wide * wide, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    total = np.lib.stride_tricks.sliding_window_view(squares, size, 1).sum(-1)
    return (wide / (bias + alpha / size * total) ** beta).astype(x.dtype, copy=False)
