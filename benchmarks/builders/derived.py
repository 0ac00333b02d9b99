"""Models that start from an existing ONNX file: downloads, and the output of ONNX Runtime's quantisers."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download
from onnxruntime import quantization

from benchmarks import models


def download(target: Path, repository: str, filename: str) -> None:
    shutil.copyfile(hf_hub_download(repository, filename), target)


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, source: str) -> None:
        self._feeds = (models.feed(source, seed=seed) for seed in range(8))

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def quantise_statically(target: Path, source: str, form: str) -> None:
    """Unsigned activations and signed per-channel weights, in the "QDQ" or "QOperator" form."""
    quantization.quantize_static(
        models.path(source),
        target,
        _Calibration(source),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
    )


def quantise_dynamically(target: Path, source: str) -> None:
    quantization.quantize_dynamic(models.path(source), target)
