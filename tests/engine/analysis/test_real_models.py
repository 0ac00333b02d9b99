"""The verdicts on real exports, from both of PyTorch's exporters and from scikit-learn."""

import itertools

import pytest

import trunkline as rt
from benchmarks import models

pytestmark = pytest.mark.slow


def exports(*architectures):
    return [
        "-".join(parts) for parts in itertools.product(["tiny"], architectures, ("eager", "sdpa"), models.EXPORTERS)
    ]


def verdict_on(name):
    return rt.InferenceSession(models.path(name)).batching()


@pytest.mark.parametrize("name", [*exports("bert", "distilbert", "roberta"), "minilm"])
def test_encoders_merge_at_any_length(name):
    verdict = verdict_on(name)
    assert (verdict.reason, verdict.padding.mask, verdict.padding.free) == ("", "attention_mask", True)
    assert verdict.covers(models.feed(name, 3, length=17))


@pytest.mark.parametrize("name", [*exports("gpt2", "vit"), "resnet18-dynamo", "lstm-script", "forest", "lightgbm"])
def test_other_models_merge_at_equal_shapes(name):
    verdict = verdict_on(name)
    assert (verdict.rows_independent, verdict.padding) == (True, None)


@pytest.mark.parametrize("name", ["minilm-int8", "lstm-int8"])
def test_dynamically_quantised_models_do_not_merge(name):
    verdict = verdict_on(name)
    assert verdict.rows_mix
    assert "quantises dynamically" in verdict.reason
