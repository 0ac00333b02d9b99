"""Operators that only passes make, where a pattern seen whole allows a better algorithm."""

import numpy as np

from trunkline.graph import Node, Type, facts
from trunkline.ops.registry import INTERNAL, AxisMap, op

ATTENTION = f"{INTERNAL}.Attention"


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
