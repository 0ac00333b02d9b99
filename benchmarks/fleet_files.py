"""Thirty models that share no weights, built once into the benchmark cache."""

import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import models

COPIES = {
    "minilm": 5,
    "family0-dynamo": 5,
    "distilbert-dynamo": 1,
    "distilbert-script": 1,
    "minilm-int8": 1,
    "resnet50-dynamo": 1,
    "resnet18-script": 3,
    "mobilenetv2-dynamo": 3,
    "lstm-script": 2,
    "gru-script": 2,
    "mlp": 3,
    "forest": 1,
    "lightgbm": 1,
    "logreg": 1,
}


def fleet() -> list[tuple[str, Path]]:
    """Each file, with the name of the model that it is a full fine-tune of."""
    return [(name, _fine_tuned(name, index)) for name, count in COPIES.items() for index in range(count)]


def _fine_tuned(name: str, index: int) -> Path:
    """Every floating-point tensor moves a little, which is all that fine-tuning means to a runtime."""
    target = models.CACHE / "fleet" / f"{name}-{index}.onnx"
    if not target.exists():
        model, rng = onnx.load(models.path(name)), np.random.default_rng(zlib.crc32(target.name.encode()))
        for tensor in model.graph.initializer:
            array = numpy_helper.to_array(tensor)
            if array.dtype == np.float32 and array.size > 1:
                factors = rng.uniform(0.999, 1.001, array.shape[-1]).astype(np.float32)
                tensor.CopyFrom(numpy_helper.from_array(array * factors, tensor.name))
        target.parent.mkdir(exist_ok=True)
        onnx.save(model, draft := target.with_suffix(".draft"), format="protobuf")
        draft.replace(target)
    return target
