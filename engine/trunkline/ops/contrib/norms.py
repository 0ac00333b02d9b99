"""Normalisations fused with what comes before them."""

import numpy as np

from trunkline.graph import Value
from trunkline.ops.attention import positions
from trunkline.ops.builder import Builder
from trunkline.ops.contrib import contrib
from trunkline.ops.contrib.fused import in_channels_first, plus
from trunkline.ops.widening import widen

_EPSILON = 1e-12


@contrib("SkipLayerNormalization")
def skip_layer_normalization(
    b: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Value]:
    total = _sum_in_float(b, x, bias, skip)
    y, mean, inverse = b.multi("LayerNormalization", 3, total, gamma, beta, epsilon=epsilon)
    return [b.cast(y, x.dtype), mean, inverse, b.cast(total, x.dtype)]


@contrib("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    b: Builder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = _EPSILON
) -> list[Value]:
    total = _sum_in_float(b, x, bias, skip)
    y, inverse = b.multi("SimplifiedLayerNormalization", 2, total, gamma, epsilon=epsilon)
    no_mean = b.op("ConstantOfShape", b.op("Shape", inverse))
    return [b.cast(y, x.dtype), no_mean, inverse, b.cast(total, x.dtype)]


def _sum_in_float(b: Builder, first: Value, *others: Value | None) -> Value:
    return plus(b, widen(b, first), *(other and widen(b, other) for other in others))


@contrib("GroupNorm")
def group_norm(
    b: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    def normalise(image: Value) -> Value:
        return b.op("GroupNormalization", image, gamma, beta, num_groups=groups, epsilon=epsilon)

    y = in_channels_first(b, x, channels_last, normalise)
    return b.op("Swish", y) if activation else y


@contrib("SkipGroupNorm")
def skip_group_norm(
    b: Builder, x: Value, gamma: Value, beta: Value, skip: Value, bias: Value | None = None, **attrs: int
) -> list[Value]:
    pixels = [1, 2] if attrs.get("channels_last", 1) else [2, 3]
    skip = b.op("Unsqueeze", skip, pixels) if skip.rank == 2 else skip
    total = plus(b, x, skip, bias and b.op("Unsqueeze", bias, [axis - 1 for axis in pixels]))
    return [group_norm(b, total, gamma, beta, **attrs), total]


def _mask_lengths(b: Builder, ids: Value, mask: Value | None) -> Value:
    if mask is None:
        return b.op("ConstantOfShape", b.op("Shape", ids, end=1), value=np.zeros(1, np.int32))
    return b.op("ReduceSum", b.cast(b.op("Equal", mask, 1.0), np.int32), [1], keepdims=0)


@contrib("EmbedLayerNormalization")
def embed_layer_normalization(
    b: Builder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Value]:
    total = _sum_in_float(
        b,
        b.op("Gather", words, ids),
        b.op("Gather", places, position_ids or positions(b, ids, 1)),
        segment_ids and b.op("Gather", segments, segment_ids),
    )
    y = b.op("LayerNormalization", total, gamma, beta, epsilon=epsilon)
    return [b.cast(y, words.dtype), _mask_lengths(b, ids, mask), b.cast(total, words.dtype)]


@contrib("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    b: Builder, ids: Value, segment_ids: Value | None, *rest: Value | None, epsilon: float = _EPSILON
) -> list[Value]:
    """`rest` is five tensors (words, places, segments, gamma, beta), the mask, their scales and their zero points."""
    tensors, mask, scales, zero_points = rest[:5], rest[5], rest[6:11], rest[11:]
    looked_up = (ids, positions(b, ids, 1), segment_ids)
    rows = [indices and b.op("Gather", table, indices) for table, indices in zip(tensors, looked_up)]
    words, places, segments, gamma, beta = (
        x and b.op("DequantizeLinear", x, *parameters)
        for x, *parameters in zip((*rows, *tensors[3:]), scales, zero_points, strict=True)
    )
    y = b.op("LayerNormalization", plus(b, b.op("Add", words, places), segments), gamma, beta, epsilon=epsilon)
    return [y, _mask_lengths(b, ids, mask)]
