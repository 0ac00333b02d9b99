"""Full-size models with seeded weights, built from their configurations, so that nothing is downloaded."""

from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import feeds
from benchmarks.builders import pytorch

_ARCHITECTURES = {"resnet50": "resnet", "vit": "vit"}


def feed(name: str, batch: int, ragged: bool = False) -> feeds.Feed:
    rng = np.random.default_rng(0)
    return feeds.text(rng, batch, ragged=ragged, token_types=True) if name == "bert" else feeds.images(rng, batch)


def build(name: str, target: Path, exporter: str = "script") -> torch.nn.Module:
    """Writes the classifier's ONNX file, and returns it as a module that takes the feed's values in order."""
    if name == "bert":
        torch.manual_seed(0)
        model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=8))
    else:
        model = pytorch.seeded_image_model(_ARCHITECTURES[name])
    example = feed(name, 3, ragged=True)
    pytorch.export(target, exporter, model, example, ["logits"], axes=2 if name == "bert" else 1)
    return pytorch.ByName(model, list(example), ["logits"]).eval()
