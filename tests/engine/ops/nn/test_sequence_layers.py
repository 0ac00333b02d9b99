import numpy as np
import pytest

from tests.engine.ops.nn.cases import check, floats, ints
from tests.engine.support import assert_same, node_model, run
from trunkline.errors import TrunklineError

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent_inputs(kind, directions):
    width = 4 * GATES[kind]
    shapes = [
        (5, 3, 2),
        (directions, width, 2),
        (directions, width, 4),
        (directions, 2 * width),
        (3,),
        (directions, 3, 4),
    ]
    shapes += [(directions, 3, 4), (directions, 12)] if kind == "LSTM" else []
    inputs = [floats(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]
    inputs[4] = ints(5, 2, 0, dtype=np.int32)
    return inputs, {"hidden_size": 4, "outputs": 3 if kind == "LSTM" else 2}


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("given", [3, 4, 8])
def test_recurrent(kind, direction, given):
    inputs, options = recurrent_inputs(kind, 2 if direction == "bidirectional" else 1)
    check(kind, inputs[:given], opset=7 if given == 4 else 14, direction=direction, **options)


@pytest.mark.parametrize(
    ("kind", "attrs"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.3}),
        ("RNN", {"clip": 0.3, "activations": ["Relu"]}),
        ("LSTM", {"clip": 0.3}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "LeakyRelu"],
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4],
            },
        ),
    ],
)
def test_recurrent_options(kind, attrs):
    inputs, options = recurrent_inputs(kind, 1)
    check(kind, inputs, **options, **attrs)


def test_batch_first_layout():
    inputs, options = recurrent_inputs("LSTM", 2)
    y, *states = run(*node_model("LSTM", inputs, direction="bidirectional", **options))
    swapped = [x.swapaxes(0, 1).copy() if position in (0, 5, 6) else x for position, x in enumerate(inputs)]
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    check("LSTM", swapped, direction="bidirectional", layout=1, expected=expected, **options)


def test_lengths_beyond_the_input_are_refused():
    inputs, options = recurrent_inputs("GRU", 1)
    with pytest.raises(TrunklineError, match="sequence_lens"):
        run(*node_model("GRU", [*inputs[:4], ints(6, 1, 1, dtype=np.int32)], **options))


@pytest.mark.parametrize("mask", [None, floats(2, 1, 3, 7), floats(3, 7) > -1])
@pytest.mark.parametrize("causal", [0, 1])
def test_grouped_attention_with_a_past(mask, causal):
    inputs = [floats(2, 3, 16), floats(2, 3, 8), floats(2, 3, 12), mask, floats(2, 2, 4, 4), floats(2, 2, 4, 6)]
    options = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": causal}
    check("Attention", inputs, data=range(6), opset=23, outputs=3, **options)


def test_a_query_that_sees_nothing_gives_zeros():
    q, mask = floats(1, 1, 2, 4), np.array([[True, False], [False, False]])
    [y] = run(*node_model("Attention", [q, q, q, mask], opset=23))
    assert_same(y[0, 0], np.stack([q[0, 0, 0], np.zeros(4, np.float32)]))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_partial_rotary_embedding(interleaved):
    inputs = [floats(2, 3, 16), floats(9, 2), floats(9, 2, seed=1), ints([0, 4, 8], [1, 1, 2])]
    check("RotaryEmbedding", inputs, opset=23, num_heads=2, rotary_embedding_dim=4, interleaved=interleaved)
