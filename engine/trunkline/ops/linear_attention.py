"""LinearAttention: a recurrence over tokens, with a matrix of state for each head."""

import math

import numpy as np

from trunkline.graph import Node, Type
from trunkline.ops.registry import AxisMap, op

_INPUTS_OF_RULE = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


def _types(node: Node) -> list[Type]:
    query, value, attrs = node.input(0), node.input(2), node.attrs
    heads, state_dtype = attrs["v_num_heads"] or attrs["kv_num_heads"], (node.optional(3) or query).dtype
    (batch, length, _), state = query.shape, (heads, query.shape[2] // attrs["q_num_heads"], value.shape[2] // heads)
    output = Type(query.dtype, (batch, length, (attrs["v_num_heads"] or attrs["q_num_heads"]) * state[2]))
    return [output, Type(state_dtype, (batch, *state)), Type(state_dtype, (batch, length, *state))]


def _rows_stay_apart(node: Node) -> list[AxisMap | None]:
    return [value and (0, *(None,) * (value.rank - 1)) for value in node.inputs]


def _in_heads(x: np.ndarray, heads: int) -> np.ndarray:
    return x.astype(np.float32, copy=False).reshape(*x.shape[:2], heads, x.shape[2] // heads)


@op("LinearAttention", since=27, shape=_types, axes=_rows_stay_apart)
def linear_attention(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    past_state: np.ndarray | None = None,
    decay: np.ndarray | None = None,
    beta: np.ndarray | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    outputs: int,
) -> tuple[np.ndarray, ...]:
    if _INPUTS_OF_RULE.get(update_rule) != (decay is not None, beta is not None):
        raise ValueError(f"update_rule {update_rule!r} does not go with the decay and beta that are given")
    heads, (batch, length, _) = v_num_heads or kv_num_heads, query.shape
    q, k = (
        np.repeat(_in_heads(x, n), heads // kv_num_heads, 2) for x, n in ((query, q_num_heads), (key, kv_num_heads))
    )
    q, v = q.reshape(batch, length, heads, q.shape[2] // heads, k.shape[3]), _in_heads(value, heads)
    state = np.zeros((batch, heads, k.shape[3], v.shape[3]), np.float32, like=query)
    if past_state is not None:
        state[...] = past_state
    y = np.empty((*q.shape[:4], v.shape[3]), np.float32, like=query)
    dtype = (query if past_state is None else past_state).dtype
    trajectory = np.empty((batch, length if outputs > 2 else 0, *state.shape[1:]), dtype, like=query)
    for t in range(length):
        if decay is not None:
            state *= np.exp(_in_heads(decay[:, t : t + 1], heads))[:, 0, :, :, None]
        update = v[:, t, :, None]
        if beta is not None:
            update = beta[:, t, :, None, None].astype(np.float32) * (update - k[:, t, :, None] @ state)
        state += k[:, t, :, :, None] * update
        y[:, t] = q[:, t] @ state
        if outputs > 2:
            trajectory[:, t] = state
    y *= scale or 1 / math.sqrt(k.shape[3])
    return y.reshape(batch, length, math.prod(y.shape[2:])).astype(query.dtype), state.astype(dtype), trajectory
