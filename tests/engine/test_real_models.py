"""Pretrained models from both PyTorch exporters, and what ONNX Runtime's tools make of them, against ONNX Runtime.

The first run downloads and exports them into the benchmarks' cache, which takes many gigabytes.
"""

import numpy as np
import onnxruntime
import pytest

import trunkline
from benchmarks import models
from benchmarks.measure import FLOAT_TOLERANCE, relative_error

pytestmark = pytest.mark.slow

TEXT = [{"batch": 1, "length": 16}, {"batch": 3, "ragged": True}, {"batch": 2, "length": 5}]
REQUESTS = {
    "family0": TEXT,
    "distilbert": TEXT,
    "t5-encoder": TEXT,
    "gpt2": [{"length": 7}, {"past": 7}, {"batch": 2, "past": 9}, {"batch": 2, "length": 3, "past": 20}],
    "t5-first": [{"source": 9}, {"batch": 2, "length": 4, "source": 30}],
    "t5-next": [{"past": 1, "source": 9}, {"batch": 2, "past": 11, "source": 30}],
    "whisper-first": [{"length": 4}, {"batch": 2, "length": 2}],
    "whisper-next": [{"past": 4}, {"batch": 2, "past": 11}],
    "whisper-encoder": [{}],
    "vit": [{}, {"batch": 2}],
    "detr": [{"height": 160, "width": 224}, {"batch": 2, "height": 131, "width": 97}],
    "wav2vec2": [{"length": 16_000}, {"batch": 2, "length": 7_001}],
    "piper": [{"length": 3}, {"length": 20}, {"batch": 2, "length": 11}],
}
MOST_ERROR_RATIO = 1.1
SEEDS_FOR_A_MEAN = 4


def variants(*suffixes):
    pairs = ((f"{name}-{suffix}", name) for name in models.PRETRAINED for suffix in suffixes)
    return [pytest.param(variant, name, id=variant) for variant, name in pairs if variant in models.MODELS]


def session_of(engine, name):
    options = engine.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return engine.InferenceSession(str(models.path(name)), options)


def run(session, feed):
    """Exporters drop the inputs that a graph does not read."""
    return session.run(None, {port.name: feed[port.name] for port in session.get_inputs()})


def feeds_of(name, seeds=1):
    requests = REQUESTS[name.removesuffix("-dynamo").removesuffix("-script")]
    return [models.feed(name, seed=seed, **request) for request in requests for seed in range(seeds)]


@pytest.mark.parametrize(
    ("name", "original"),
    [*(pytest.param(name, name, id=name) for name in models.PRETRAINED), *variants("optimised", "fused")],
)
def test_a_float_model_gives_onnx_runtimes_answers(name, original):
    ours, theirs = session_of(trunkline, name), session_of(onnxruntime, name)
    for feed in feeds_of(original):
        assert relative_error(run(ours, feed), run(theirs, feed)) < FLOAT_TOLERANCE


@pytest.mark.parametrize(("name", "original"), variants("int8", "int4", "qdq", "fp16"))
def test_a_model_of_lower_precision_stays_as_near_its_original_as_in_onnx_runtime(name, original):
    feeds, exact = feeds_of(original, SEEDS_FOR_A_MEAN), session_of(onnxruntime, original)
    expected = [run(exact, feed)[0] for feed in feeds]

    def mean_error(engine):
        session = session_of(engine, name)
        return np.mean([np.abs(run(session, feed)[0] - wanted).mean() for feed, wanted in zip(feeds, expected)])

    ratio = mean_error(trunkline) / mean_error(onnxruntime)
    assert ratio <= MOST_ERROR_RATIO, ratio


@pytest.mark.parametrize("name", models.exports("gpt2", "t5-next", "whisper-next"))
def test_decoding_from_its_own_state_picks_onnx_runtimes_tokens_without_planning_again(name):
    ours, theirs = session_of(trunkline, name), session_of(onnxruntime, name)
    state_names = [port.name.replace("present", "past_key_values") for port in ours.get_outputs()[1:]]

    def decode(session, steps):
        feed, tokens = models.feed(name, 2, past=2), []
        for _ in range(steps):
            logits, *state = run(session, feed)
            tokens.append(logits.argmax(-1).tolist())
            feed |= dict(zip(state_names, state), input_ids=logits.argmax(-1))
            if "position_ids" in feed:
                feed["position_ids"] = feed["position_ids"] + 1
                feed["attention_mask"] = np.pad(feed["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
        return tokens

    decode(ours, 1)
    plans = list(ours._default.program.plans())
    assert decode(ours, 20) == decode(theirs, 20)
    assert list(ours._default.program.plans()) == plans
