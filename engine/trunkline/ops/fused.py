"""Operators that only passes make, where a pattern seen whole allows a better algorithm."""

from itertools import pairwise

import numpy as np

from trunkline.graph import Node, Type, facts
from trunkline.ops.registry import INTERNAL, AxisMap, op

ATTENTION = f"{INTERNAL}.Attention"
PACKED_ATTENTION = f"{INTERNAL}.PackedAttention"


def _attention_type(node: Node) -> Type:
    query, key, value, *masks = node.operands
    leading = facts.broadcast(query.shape[:2], key.shape[:2], value.shape[:2], *(mask.shape[:2] for mask in masks))
    return Type(query.dtype, (*leading, query.shape[2], value.shape[3]))


def _attention_axes(node: Node) -> list[AxisMap | None]:
    per_query, per_key = (0, 1, 2, None), (0, 1, None, None)
    return [per_query, per_key, per_key, *(mask and per_query for mask in node.inputs[3:])]


@op("Attention", domain=INTERNAL, shape=_attention_type, axes=_attention_axes)
def attention(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: np.ndarray | None = None,
    factor: np.ndarray | None = None,
    *,
    scale: float,
    zero_nan: bool = False,
) -> np.ndarray:
    """softmax(query key' * scale * factor + bias) value, all of rank 4: [batch, head, position, feature or key].

    With `zero_nan`, a query whose softmax is NaN, as when every key is masked by -inf, gives zeros.
    """
    scores = query @ key.swapaxes(2, 3) * query.dtype.type(scale)
    scores = scores if factor is None else scores * factor
    scores = scores if bias is None else scores + bias
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(axis=-1, keepdims=True)
    return (np.where(np.isnan(weights), weights.dtype.type(0), weights) if zero_nan else weights) @ value


def _tokens_type(node: Node) -> list[Type]:
    batch, length = node.input(0).shape
    return [Type(np.dtype(np.int64), dims) for dims in ((facts.fresh(),), (batch + 1,), (batch, length))]


@op("PackTokens", domain=INTERNAL, shape=_tokens_type)
def pack_tokens(keep: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lays end to end the tokens that `keep` marks, at least one a row, and those at `positions`.

    Gives their flat indices, where each row starts (and the last ends), and every token's new place. A dropped token
    gets a place within its own row, so that no row ever sees another's values.
    """
    keep = keep.copy()
    keep[:, positions] = True
    counted = keep.cumsum(dtype=np.int64).reshape(keep.shape)
    offsets = np.concatenate([[0], counted[:, -1]])
    return np.flatnonzero(keep), offsets, np.maximum(counted - 1, offsets[:-1, None])


@op(
    "PackedAttention",
    domain=INTERNAL,
    shape=lambda n: Type(n.input(0).dtype, (*n.input(0).shape[:3], n.input(2).shape[3])),
)
def packed_attention(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: np.ndarray,
    offsets: np.ndarray,
    places: np.ndarray,
    *,
    scale: float,
    zero_nan: bool = False,
) -> np.ndarray:
    """Attention within each row that `PackTokens` packed: [1, head, token, feature], and `bias` [1, 1, 1, token].

    Of `places` only the shape matters, which bounds a row's length.
    """
    rows = [slice(start, stop) for start, stop in pairwise(offsets.tolist())]
    parts = [
        attention(query[:, :, row], key[:, :, row], value[:, :, row], bias[..., row], scale=scale, zero_nan=zero_nan)
        for row in rows
    ]
    return np.concatenate(parts, axis=2)
