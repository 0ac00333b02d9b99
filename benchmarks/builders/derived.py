"""Models that start from an existing ONNX file: downloads, and the output of ONNX Runtime's quantisers."""

import shutil
from pathlib import Path

import onnx
import onnxruntime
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


def quantise_dynamically(target: Path, source: str, sparing: tuple[str, ...] = ()) -> None:
    """`sparing` holds prefixes of the names of nodes that stay as they are."""
    model = onnx.load(models.path(source))
    spared = [node.name for node in model.graph.node if node.name.startswith(sparing)]
    # The quantiser stops at filters that the graph computes, as it does under weight normalisation.
    stored = {tensor.name for tensor in model.graph.initializer}
    spared += [node.name for node in model.graph.node if node.op_type == "Conv" and node.input[1] not in stored]
    quantization.quantize_dynamic(model, target, nodes_to_exclude=spared)


def quantise_blockwise(target: Path, source: str) -> None:
    """Four-bit weights, in MatMulNBits."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(models.path(source)), block_size=32, is_symmetric=True)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


def optimise(target: Path, source: str) -> None:
    """What a session saves at the highest level that does not depend on the processor."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(models.path(source), options)


def fuse_transformer(target: Path, source: str, architecture: str) -> None:
    """The output of the separate optimiser for transformers, which Optimum and Olive call."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(models.path(source)), architecture, opt_level=0).save_model_to_file(str(target))


def halve(target: Path, source: str) -> None:
    """float16 inside, behind the original inputs and outputs."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    halved = convert_float_to_float16(onnx.load(models.path(source)), keep_io_types=True)
    OnnxModel(halved).save_model_to_file(str(target))
