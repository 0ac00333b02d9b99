"""Longformer's attention, in memory that grows with the length and not with its square."""

import math

import numpy as np

from trunkline.graph import Node, Value
from trunkline.ops.attention import merge_heads, split_heads
from trunkline.ops.builder import Builder
from trunkline.ops.contrib import contrib
from trunkline.ops.registry import INTERNAL, AxisMap, op
from trunkline.ops.rules import like_input
from trunkline.ops.softmax import softmax
from trunkline.ops.widening import widen

_QUERIES_AT_ONCE = 128


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return softmax(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2]) + mask) @ v


def _one_sequence(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    global_q: np.ndarray,
    global_k: np.ndarray,
    global_v: np.ndarray,
    mask: np.ndarray,
    is_global: np.ndarray,
    window: int,
) -> np.ndarray:
    y, hubs, length = np.empty_like(q), np.flatnonzero(is_global), len(mask)
    for start in range(0, length, _QUERIES_AT_ONCE):
        end = min(start + _QUERIES_AT_ONCE, length)
        keys = np.union1d(np.arange(max(start - window, 0), min(end + window, length), like=q), hubs)
        seen = (np.abs(np.arange(start, end, like=q)[:, None] - keys) <= window) | (is_global[keys] != 0)
        y[:, start:end] = _attend(q[:, start:end], k[:, keys], v[:, keys], np.where(seen, mask[keys], -np.inf))
    for start in range(0, len(hubs), _QUERIES_AT_ONCE):
        rows = hubs[start : start + _QUERIES_AT_ONCE]
        y[:, rows] = _attend(global_q[:, rows], global_k, global_v, mask)
    y[:, mask < 0] = 0
    return y


def _rows_stay_apart(node: Node) -> list[AxisMap]:
    return [(0, *(None,) * (value.rank - 1)) for value in node.operands]


@op("WindowedAttention", domain=INTERNAL, shape=like_input, axes=_rows_stay_apart)
def windowed_attention(*inputs: np.ndarray, window: int) -> np.ndarray:
    """Six projections of [batch, heads, length, size], then the mask and the global flags, both [batch, length]."""
    batch, _, length, _ = inputs[0].shape
    if window < 1 or any(flags.shape != (batch, length) for flags in inputs[6:]):
        raise ValueError(f"window must be positive, and mask and global must have shape {[batch, length]}")
    y = np.empty_like(inputs[0], order="C")
    for row in range(batch):
        y[row] = _one_sequence(*(x[row] for x in inputs), window=window)  # type: ignore[misc]
    return y


@contrib("LongformerAttention")
def longformer_attention(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value,
    mask: Value,
    global_weight: Value,
    global_bias: Value,
    is_global: Value,
    *,
    num_heads: int,
    window: int,
) -> Value:
    def pieces(value: Value, count: int) -> list[Value]:
        return b.multi("Split", count, value, axis=-1, num_outputs=count)

    if weight.rank == 3:  # stacked weights; the first bias also holds those of the global keys and values
        weights = [b.op("Gather", stack, part) for stack in (weight, global_weight) for part in range(3)]
        biases = pieces(bias, 5)
        biases.insert(3, global_bias)
    else:
        weights, biases = pieces(weight, 3) + pieces(global_weight, 3), pieces(bias, 3) + pieces(global_bias, 3)
    projected = (b.op("Add", b.op("MatMul", widen(b, x), widen(b, w)), widen(b, c)) for w, c in zip(weights, biases))
    heads = [split_heads(b, part, num_heads) for part in projected]
    y = b.op("WindowedAttention", *heads, widen(b, mask), is_global, domain=INTERNAL, window=window)
    return b.cast(merge_heads(b, y), x.dtype)
