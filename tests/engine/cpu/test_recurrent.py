import threading

import numpy as np
import pytest

import trunkline
from tests.engine.cpu.fences import assert_keeps_to_its_memory
from tests.engine.graphs import plans_of, session_of
from tests.engine.support import assert_same, node_model, run_onnxruntime
from trunkline.errors import InvalidArgument, Terminated

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(op, hidden, length, batch, *, whole=False, quantised=None, **attrs):
    """With `whole`, every optional input is given. `quantised` is the dtype of the weights."""
    rng, directions, features = np.random.default_rng(0), 1 + (attrs.get("direction") == "bidirectional"), 5

    def random(*shape, scale=1.0):
        return (rng.standard_normal(shape) * scale).astype(np.float32)

    width, state = GATES[op] * hidden, (directions, batch, hidden)
    weights = [random(directions, width, depth, scale=depth**-0.5) for depth in (features, hidden)]
    optional = [random(directions, 2 * width), np.resize(np.int32([2, length, 1]), batch), random(*state)]
    optional += [random(*state), random(directions, 3 * hidden)] * (op == "LSTM")
    inputs = [random(length, batch, features), *weights, *(optional if whole else [None] * len(optional))]
    if quantised:
        zero, scale = np.full(directions, 110 * (quantised == np.uint8), quantised), hidden**-0.5 / 20
        levels = [
            np.clip(zero[0] + w.swapaxes(1, 2) / scale, -128 * (zero[0] == 0), 127).astype(quantised) for w in weights
        ]
        inputs[1:3] = levels
        inputs += [np.full(directions, scale, np.float32), zero] * 2
        op, attrs = "DynamicQuantizeLSTM", attrs | {"domain": "com.microsoft"}
    outputs, constant = 3 if "LSTM" in op else 2, (1, 2, 3, 7, 8, 9, 10, 11)
    return node_model(op, inputs, outputs=outputs, constant=constant, hidden_size=hidden, **attrs)


def runs_natively(session):
    steps = plans_of(session)[0].steps
    return any("Steps" in launch.nodes[0].op for step in steps for launch in getattr(step, "launches", ()))


LAYERS = [
    ("LSTM", 37, {"whole": True, "direction": "bidirectional", "clip": 1.5}),
    ("LSTM", 16, {"input_forget": 1, "direction": "reverse"}),
    ("GRU", 70, {"whole": True, "direction": "bidirectional", "linear_before_reset": 1}),
    (
        "GRU",
        45,
        {
            "whole": True,
            "activations": ["HardSigmoid", "Softsign"],
            "activation_alpha": [0.2],
            "activation_beta": [0.5],
        },
    ),
    ("RNN", 3, {"whole": True, "direction": "reverse", "activations": ["Relu"]}),
]


@pytest.mark.parametrize(("op", "hidden", "options"), LAYERS)
def test_cells_match_onnx_runtime(op, hidden, options, each_target):
    model, feed = layer(op, hidden, 6, 8, **options)
    session = session_of(model)
    assert_same(session.run(None, feed), run_onnxruntime(model, feed), rtol=1e-4, atol=1e-5)
    assert runs_natively(session)


@pytest.mark.parametrize(("dtype", "hidden", "batch"), [(np.int8, 64, 1), (np.uint8, 37, 7)])
def test_quantised_lstm_follows_its_definition(dtype, hidden, batch, each_integer_target):
    """Few steps, since one rounding that goes the other way changes all that follows."""
    model, feed = layer("LSTM", hidden, 3, batch, whole=True, quantised=dtype, direction="bidirectional")
    session = session_of(model)
    actual = session.run(None, feed)
    assert_same(actual, session_of(model, plain=True).run(None, feed), atol=1e-5)
    if dtype == np.uint8:  # with int8 its products saturate on some processors
        assert_same(actual, run_onnxruntime(model, feed), atol=1e-5)
    assert runs_natively(session)


@pytest.mark.parametrize(
    ("op", "batch", "options"),
    [
        ("LSTM", 1, {}),
        ("LSTM", 2, {"quantised": np.int8}),
        ("GRU", 3, {"whole": True}),
        ("RNN", 61, {"direction": "bidirectional"}),
    ],
)
def test_threads_change_no_bit(op, batch, options):
    model, feed = layer(op, 200, 150, batch, **options)
    expected = session_of(model, threads=1).run(None, feed)
    for threads in (2, 5):
        session = session_of(model, threads=threads)
        for _ in range(3):
            assert_same(session.run(None, feed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("op", "hidden", "options"), [*LAYERS, ("LSTM", 37, {"quantised": np.uint8})])
def test_steps_keep_to_their_memory(op, hidden, options, at_end, monkeypatch):
    model, feed = layer(op, hidden, 6, 8, **options)
    assert_keeps_to_its_memory(model, [feed], at_end, monkeypatch)


def test_an_empty_sequence_gives_zeros_and_a_bad_length_an_error():
    model, feed = layer("LSTM", 9, 4, 3, whole=True)
    session, empty = session_of(model), feed | {"in4": np.int32([0, 4, 0])}
    assert_same(session.run(None, empty), run_onnxruntime(model, empty), atol=1e-5)
    for lengths in ([1, 5, 1], [1, 1, -1]):
        with pytest.raises(InvalidArgument, match="between 0 and 4"):
            session.run(None, feed | {"in4": np.int32(lengths)})


def test_a_run_that_is_ended_leaves_nothing_behind():
    model, feed = layer("LSTM", 256, 3000, 1)
    session, options = session_of(model), trunkline.RunOptions()
    expected = session.run(None, feed)
    threading.Timer(0.02, setattr, (options, "terminate", True)).start()
    with pytest.raises(Terminated):
        while True:
            session.run(None, feed, options)
    assert_same(session.run(None, feed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("quantised", [None, np.uint8])
def test_packed_weights_replace_the_originals(quantised):
    model, _ = layer("LSTM", 21, 2, 1, quantised=quantised)
    session = session_of(model)
    (steps,) = (node for node in plans_of(session)[0].specialised.graph.nodes if node.op == "LSTMSteps")
    r = steps.input(1).weight
    assert r.key not in r.resident()
    given = np.frombuffer(model.graph.initializer[1].raw_data, r.dtype)
    assert_same((r.array if quantised else r.array.swapaxes(1, 2)).ravel(), given)
