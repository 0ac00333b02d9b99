"""The attention operators that ONNX Runtime's optimiser and quantisers write."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trunkline.graph import Value, facts
from trunkline.ops.attention import (
    Attended,
    additive,
    after_past,
    attend,
    band,
    for_each_row,
    merge_heads,
    positions,
    rotated,
    size_of,
    split_heads,
    summed,
)
from trunkline.ops.builder import Builder
from trunkline.ops.contrib import contrib
from trunkline.ops.contrib.fused import plus
from trunkline.ops.contrib.qlinear import matmul_integer_to_float

_MASKED = -10000.0


def _visible(b: Builder, mask: Value, k: Value) -> Value:
    """A mask of ones and zeros; or each row's end, perhaps followed by each row's start."""
    if mask.rank in (2, 3):
        return b.op("Greater", b.op("Unsqueeze", mask, [1, 2][: 4 - mask.rank]), 0.0)
    if mask.rank != 1:
        raise ValueError(f"the mask must have rank 1, 2 or 3, not {mask.rank}")
    keys, batch, count = positions(b, k, 2), k.shape[0], mask.shape[0]
    if count != 2 * batch and facts.guess_at_least(batch, count):
        return b.op("Less", keys, for_each_row(b, mask))
    if int(count - 2 * batch):
        raise ValueError(f"a mask of rank 1 needs one or two values for each of {batch} rows, not {count}")
    ends, starts = (for_each_row(b, half) for half in b.multi("Split", 2, mask, num_outputs=2))
    return b.op("And", b.op("Less", keys, ends), b.op("GreaterOrEqual", keys, starts))


def _attended(
    b: Builder,
    heads: Sequence[Value],
    past: Sequence[Value | None],
    mask: Value | None,
    bias: Value | None,
    *,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
) -> tuple[Value, Value, Value, Attended]:
    """The output with its heads merged, all keys, all values, and the scores."""
    q, k, v = heads[0], after_past(b, past[0], heads[1]), after_past(b, past[1], heads[2])
    causal = band(b, q, k, past[0] and size_of(b, past[0], 2), -1, 0 if unidirectional else -1)
    padding = mask and additive(b, _visible(b, mask, k), q.dtype, mask_filter_value)
    result = attend(b, q, k, v, summed(b, [bias, padding, causal]), scale or None)
    return b.cast(merge_heads(b, result.output), q.dtype), k, v, result


def _self_attention(
    b: Builder,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
    **attrs: Any,
) -> list[Value]:
    if do_rotary or past_present_share_buffer:
        raise ValueError("do_rotary and past_present_share_buffer are not supported")
    widths = list(qkv_hidden_sizes) or [int(projected.shape[2]) // 3] * 3
    heads = [split_heads(b, part, num_heads) for part in b.multi("Split", 3, projected, widths, axis=2)]
    y, k, v, _ = _attended(b, heads, [past and b.op("Gather", past, i) for i in (0, 1)], mask, bias, **attrs)
    return [y, b.op("Concat", *(b.op("Unsqueeze", x, [0]) for x in (k, v)), axis=0)] if outputs > 1 else [y]


@contrib("Attention")
def attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    outputs: int,
    **attrs: Any,
) -> list[Value]:
    projected = plus(b, b.op("MatMul", x, weights), bias)
    return _self_attention(b, projected, mask, past, attention_bias, outputs=outputs, **attrs)


@contrib("QAttention")
def quantized_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero_point: Value | None = None,
    weights_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    outputs: int,
    **attrs: Any,
) -> list[Value]:
    projected = matmul_integer_to_float(b, x, weights, x_scale, weights_scale, x_zero_point, weights_zero_point, bias)
    return _self_attention(b, projected, mask, past, None, outputs=outputs, **attrs)


def _unpacked(b: Builder, x: Value) -> list[Value]:
    """[batch, length, heads, parts, size] as `parts` tensors of [batch, length, hidden]."""
    hidden = int(x.shape[2]) * int(x.shape[4])
    return [b.op("Reshape", b.op("Gather", x, part, axis=3), [0, 0, hidden]) for part in range(int(x.shape[3]))]


@contrib("MultiHeadAttention")
def multi_head_attention(
    b: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    **attrs: Any,
) -> list[Value]:
    if past_length or cache_indirection:
        raise ValueError("past_sequence_length and cache_indirection are not supported")
    parts = [part for x in filter(None, (query, key, value)) for part in (_unpacked(b, x) if x.rank == 5 else [x])]
    if len(parts) != 3:
        raise ValueError("the inputs must hold a query, a key and a value")
    heads, start = [], 0
    for part in parts:
        if part.rank == 3:  # keys and values that come in heads are from a cache, and have their bias already
            end = start + int(part.shape[2])
            part, start = split_heads(b, plus(b, part, bias and b.op("Slice", bias, [start], [end])), num_heads), end
        heads.append(part)
    y, k, v, scores = _attended(b, heads, (past_key, past_value), mask, attention_bias, **attrs)
    return [y, k, v, b.cast(scores.masked, y.dtype)]


@contrib("RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """Positions of rank 1 hold only the first one. ONNX Runtime ignores `scale` too."""
    width = rotary_embedding_dim or 2 * int(cos.shape[1])
    heads = x if x.rank == 4 else split_heads(b, x, num_heads or int(x.shape[2]) // width)
    if position_ids.rank < 2:
        position_ids = b.op("Add", b.op("Unsqueeze", positions(b, heads, 2), [0]), b.cast(position_ids, np.int64))
    y = rotated(b, heads, b.op("Gather", cos, position_ids), b.op("Gather", sin, position_ids), interleaved, width)
    return y if x.rank == 4 else merge_heads(b, y)
