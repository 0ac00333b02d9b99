import tracemalloc
from functools import partial

import numpy as np
import pytest
from scipy.special import softmax

from tests.engine.ops.nn import cases
from tests.engine.ops.nn.cases import floats, ints, levels
from tests.engine.support import node_model, run

check = partial(cases.check, domain="com.microsoft")
X, WEIGHTS, BIAS = floats(2, 5, 8), floats(8, 24) / 2, floats(24)
PADDING = np.int32([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]])
MASKS = {
    "none": None,
    "ends": np.int32([3, 5]),
    "ends and starts": np.int32([4, 5, 0, 2]),
    "keys": PADDING,
    "pairs": np.int32(floats(2, 5, 5) > 0) | np.eye(5, dtype=np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_masks(mask):
    check("Attention", [X, WEIGHTS, BIAS, MASKS[mask]], num_heads=2, data=(0, 3))
    if mask != "ends and starts":
        check("MultiHeadAttention", [X, -X, X * 2, BIAS, MASKS[mask]], num_heads=2, data=(0, 1, 2, 4))


def test_attention_options():
    check("Attention", [X, WEIGHTS, BIAS, None, None, floats(1, 2, 5, 5)], num_heads=2, scale=0.1)
    check("Attention", [X, WEIGHTS, BIAS, PADDING], num_heads=2, qkv_hidden_sizes=[6, 6, 12], mask_filter_value=-2.0)


@pytest.mark.parametrize("past", [0, 3])
def test_causal_attention_with_a_past(past):
    mask, state = np.hstack([np.ones((2, past), np.int32), PADDING]), floats(2, 2, 2, past, 4)
    options = {"num_heads": 2, "unidirectional": 1, "data": range(9)}
    check("Attention", [X, WEIGHTS, BIAS, mask, state], outputs=2, **options)
    check("MultiHeadAttention", [X, -X, X * 2, BIAS, mask, None, state[0], state[1]], outputs=3, **options)


def test_cross_attention():
    memory, cached = floats(2, 7, 8), floats(2, 2, 7, 4)
    check("MultiHeadAttention", [X, memory, -memory, BIAS, None, floats(2, 1, 5, 7)], num_heads=2)
    check("MultiHeadAttention", [X, cached, -cached, BIAS], num_heads=2)


def test_packed_inputs():
    q, k, v = (floats(2, 5, 8, seed=seed) for seed in range(3))
    expected = run(*node_model("MultiHeadAttention", [q, k, v], domain="com.microsoft", num_heads=2))
    packed = np.stack([x.reshape(2, 5, 2, 4) for x in (q, k, v)], axis=3)
    check("MultiHeadAttention", [packed], num_heads=2, expected=expected)
    check("MultiHeadAttention", [q, packed[:, :, :, 1:].copy()], num_heads=2, expected=expected)


@pytest.mark.parametrize("columns", [(), (24,)])
def test_quantized_attention(columns):
    scale, zero = np.asarray(np.abs(floats(*columns)) / 100), np.zeros(columns, np.int8)
    inputs = [levels(2, 5, 8), levels(8, 24, dtype=np.int8, bits=7), BIAS, np.float32(0.02), scale, PADDING]
    check("QAttention", [*inputs, np.uint8(128), zero], num_heads=2, data=(0, 5))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [ints(2), ints([0, 1, 2, 3, 4], [4, 4, 8, 1, 0])])
def test_rotary_embedding(interleaved, positions):
    tables = [floats(9, 2), floats(9, 2, seed=1)]
    check("RotaryEmbedding", [X, positions, *tables], interleaved=interleaved)
    check(
        "RotaryEmbedding",
        [floats(2, 3, 5, 8), positions, *tables],
        rotary_embedding_dim=4,
        num_heads=3,
        interleaved=interleaved,
    )


def longformer_inputs(length):
    mask, is_global = np.zeros((2, length), np.float32), np.zeros((2, length), np.int32)
    mask[0, -5:], is_global[0, [0, 9]] = -10000, 1
    return [floats(2, length, 8), WEIGHTS, BIAS, mask, floats(8, 24, seed=1) / 2, floats(24, seed=1), is_global]


def dense_longformer(x, weight, bias, mask, global_weight, global_bias, is_global, window):
    def attention(w, b, seen):
        q, k, v = (x @ w + b).reshape(*x.shape[:2], 3, 2, 4).transpose(2, 0, 3, 1, 4)
        scores = np.where(seen, q @ k.swapaxes(2, 3) / 2 + mask[:, None, None], -np.inf)
        return (softmax(scores, axis=-1) @ v).swapaxes(1, 2).reshape(x.shape)

    index = np.arange(x.shape[1])
    local = attention(weight, bias, (np.abs(index[:, None] - index) <= window) | (is_global[:, None, None] == 1))
    y = np.where(is_global[..., None], attention(global_weight, global_bias, True), local)
    return np.where(mask[..., None] < 0, 0, y)


@pytest.mark.parametrize("length", [16, 272])
def test_longformer_in_both_layouts(length):
    x, weight, bias, mask, global_weight, global_bias, is_global = inputs = longformer_inputs(length)
    options = {"num_heads": 2, "window": 4, "expected": [dense_longformer(*inputs, window=4)]}
    check("LongformerAttention", inputs, **options)
    weight, global_weight = (np.stack(np.split(w, 3, axis=1)) for w in (weight, global_weight))
    stacked = [x, weight, np.hstack([bias, global_bias[8:]]), mask, global_weight, global_bias[:8], is_global]
    check("LongformerAttention", stacked, **options)


def test_longformer_never_holds_all_scores():
    length = 8192
    model = node_model("LongformerAttention", longformer_inputs(length), domain="com.microsoft", num_heads=2, window=4)
    tracemalloc.start()
    try:
        run(*model)
        assert tracemalloc.get_traced_memory()[1] < length * length // 2
    finally:
        tracemalloc.stop()
