"""Attention and rotary embeddings.

Every kind of attention is lowered to one spelling on [batch, heads, length, size] tensors, which a pass then fuses:
MatMul(Softmax(MatMul(Q, Transpose(K)) * scale + mask), V).
"""

import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from trunkline.graph import Graph, Value, facts
from trunkline.graph.tensors import dtype_of
from trunkline.ops.builder import Builder
from trunkline.ops.registry import lowering
from trunkline.ops.widening import wide_dtype, widen


class Attended(NamedTuple):
    """The output, and the scores after each stage. Those that nobody reads cost nothing."""

    output: Value
    scaled: Value
    capped: Value
    masked: Value
    probabilities: Value


def size_of(b: Builder, x: Value, axis: int) -> Value:
    return b.op("Gather", b.op("Shape", x), axis)


def positions(b: Builder, x: Value, axis: int) -> Value:
    return b.op("Range", 0, size_of(b, x, axis), 1)


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    if x.rank != 3 or heads < 1 or int(x.shape[2]) % heads:
        raise ValueError(f"shape {list(x.shape)} is not [batch, length, hidden] with {heads} equal heads")
    return b.op("Transpose", b.op("Reshape", x, [0, 0, heads, x.shape[2] // heads]), perm=(0, 2, 1, 3))


def merge_heads(b: Builder, x: Value) -> Value:
    return b.op("Reshape", b.op("Transpose", x, perm=(0, 2, 1, 3)), [0, 0, int(x.shape[1]) * int(x.shape[3])])


def after_past(b: Builder, past: Value | None, x: Value) -> Value:
    return b.op("Concat", past, x, axis=2) if past else x


def additive(b: Builder, allowed: Value, dtype: np.dtype, fill: float = -math.inf) -> Value:
    return b.op("Where", allowed, b.constant(0, wide_dtype(dtype)), b.constant(fill, wide_dtype(dtype)))


def summed(b: Builder, masks: Iterable[Value | None]) -> Value | None:
    present = [widen(b, mask) for mask in masks if mask]
    return reduce(lambda total, mask: b.op("Add", total, mask), present) if present else None


def for_each_row(b: Builder, values: Value) -> Value:
    """[batch] as int64 of shape [batch, 1, 1, 1]."""
    return b.op("Unsqueeze", b.cast(values, np.int64), [1, 2, 3])


def band(b: Builder, q: Value, k: Value, offset: Value | None, left: int, right: int) -> Value | None:
    """Hides keys more than `left` before or `right` after each query's position, `offset + i`. -1 is no bound."""
    queries, keys = b.op("Unsqueeze", positions(b, q, 2), [1]), positions(b, k, 2)
    queries = b.op("Add", queries, offset) if offset else queries
    bounds = []
    if left >= 0:
        bounds.append(b.op("GreaterOrEqual", keys, b.op("Sub", queries, left)))
    if right >= 0:
        bounds.append(b.op("LessOrEqual", keys, b.op("Add", queries, right) if right else queries))
    return additive(b, reduce(lambda x, y: b.op("And", x, y), bounds), q.dtype) if bounds else None


def _for_each_query_head(b: Builder, x: Value, heads: int) -> Value:
    shared = int(x.shape[1])
    if heads % shared:
        raise ValueError(f"{heads} query heads do not divide among {shared} key and value heads")
    return x if heads == shared else b.op("Gather", x, np.arange(heads) // (heads // shared), axis=1)


def attend(
    b: Builder, q: Value, k: Value, v: Value, mask: Value | None, scale: float | None = None, softcap: float = 0.0
) -> Attended:
    """The results are in float32 if the inputs are narrower."""
    q, k, v = (_for_each_query_head(b, widen(b, x), int(q.shape[1])) for x in (q, k, v))
    product = b.op("MatMul", q, b.op("Transpose", k, perm=(0, 1, 3, 2)))
    scaled = b.op("Mul", product, 1 / math.sqrt(int(q.shape[3])) if scale is None else float(scale))
    capped = b.op("Mul", b.op("Tanh", b.op("Div", scaled, softcap)), softcap) if softcap > 0 else scaled
    masked = b.op("Add", capped, b.cast(mask, capped.dtype)) if mask else capped
    probabilities = b.op("Softmax", masked, axis=-1)
    return Attended(b.op("MatMul", probabilities, b.cast(v, q.dtype)), scaled, capped, masked, probabilities)


def _given_mask(b: Builder, mask: Value, k: Value) -> Value:
    mask = additive(b, mask, k.dtype) if mask.dtype == bool else b.cast(mask, wide_dtype(k.dtype))
    if facts.guess_at_least(mask.shape[-1], k.shape[2]):
        return mask
    return b.op("Pad", mask, [0, int(k.shape[2] - mask.shape[-1])], -math.inf, [-1])


@lowering("Attention", since=23)
def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_lengths: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    q, k, v = (
        x if x.rank == 4 else split_heads(b, x, heads)
        for x, heads in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
    )
    k, v = after_past(b, past_key, k), after_past(b, past_value, v)
    offset, padding = past_key and size_of(b, past_key, 2), None
    if key_lengths:
        offset = b.op("Sub", for_each_row(b, key_lengths), size_of(b, q, 2))
        padding = additive(b, b.op("Less", positions(b, k, 2), for_each_row(b, key_lengths)), q.dtype)
    near = band(b, q, k, offset, left_window_size, 0 if is_causal else right_window_size)
    mask = summed(b, [attn_mask and _given_mask(b, attn_mask, k), near, padding])
    y, *scores = attend(b, q, k, v, mask, scale, softcap)
    if mask and (attn_mask or key_lengths or left_window_size >= 0):
        blind = b.op("Equal", b.op("ReduceMax", mask, [-1]), -math.inf)  # a query that sees no key gives zeros
        y, scores[3] = (b.op("Where", blind, 0.0, x) for x in (y, scores[3]))
    y = b.cast(y if query.rank == 4 else merge_heads(b, y), query.dtype)
    return [y, k, v, b.cast(scores[qk_matmul_output_mode], query.dtype)]


@lowering("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    *captured: Value,
    score_mod: Graph | None = None,
    prob_mod: Graph | None = None,
    scale: float | None = None,
    softmax_precision: int = 0,
) -> Value:
    dtype = dtype_of(softmax_precision) if softmax_precision else wide_dtype(q.dtype)

    def modified(x: Value, body: Graph | None) -> Value:
        return b.inline(body, [b.cast(x, dtype), *captured])[body.outputs[0]] if body else x

    scores = modified(attend(b, q, k, v, None, scale).scaled, score_mod)
    probabilities = b.cast(modified(b.op("Softmax", scores, axis=-1), prob_mod), wide_dtype(q.dtype))
    return b.cast(b.op("MatMul", probabilities, _for_each_query_head(b, widen(b, v), int(q.shape[1]))), q.dtype)


def rotated(b: Builder, x: Value, cos: Value, sin: Value, interleaved: int, width: int) -> Value:
    """Rotates the first `width` features of [batch, heads, length, size] by [batch or 1, length, width / 2] angles."""
    size, half, wide = int(x.shape[3]), width // 2, widen(b, x)
    cos, sin = (b.op("Unsqueeze", b.op("Slice", widen(b, table), [0], [half], [2]), [1]) for table in (cos, sin))
    bounds = ((0, width, 2), (1, width, 2)) if interleaved else ((0, half, 1), (half, width, 1))
    first, second = (b.op("Slice", wide, [start], [end], [3], [step]) for start, end, step in bounds)
    parts = [
        b.op("Sub", b.op("Mul", cos, first), b.op("Mul", sin, second)),
        b.op("Add", b.op("Mul", sin, first), b.op("Mul", cos, second)),
    ]
    if interleaved:
        pairs = b.op("Concat", *(b.op("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [b.op("Reshape", pairs, [0, 0, 0, width])]
    if width < size:
        parts.append(b.op("Slice", wide, [width], [size], [3]))
    return b.cast(b.op("Concat", *parts, axis=3), x.dtype)


@lowering("RotaryEmbedding", since=23)
def rotary_embedding(
    b: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.rank == 4 else split_heads(b, x, num_heads)
    if position_ids:
        cos, sin = b.op("Gather", cos, position_ids), b.op("Gather", sin, position_ids)
    y = rotated(b, heads, cos, sin, interleaved, rotary_embedding_dim or int(heads.shape[3]))
    return y if x.rank == 4 else merge_heads(b, y)
