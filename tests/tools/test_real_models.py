"""Our int8 models against those of ONNX Runtime's quantiser, both run by it, on real texts and photographs."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime import quantization
from sklearn.datasets import load_sample_images

from benchmarks import models
from tests.tools.support import report
from trunkline.tools.measure import difference

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def error_of(path, original, feeds):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or sums may saturate without VNNI
    sessions = [onnxruntime.InferenceSession(each, options) for each in (path, original)]
    return difference(*([session.run(None, feed)[0] for feed in feeds] for session in sessions))


def sentences():
    from huggingface_hub import hf_hub_download
    from sklearn.datasets import load_breast_cancer, load_digits, load_iris
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    prose = " ".join(" ".join(load().DESCR.split()) for load in (load_iris, load_digits, load_breast_cancer))
    texts = [text for text in prose.split(". ") if len(text) > 60 and "==" not in text][:24]
    rows = (np.array([encoding.ids]) for encoding in tokenizer.encode_batch(texts))
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in rows]


def crops(count, seed):
    rng, photos = np.random.default_rng(seed), load_sample_images().images
    corners = zip(rng.integers(200, size=count), rng.integers(400, size=count))
    pixels = np.array([photos[n % 2][top : top + 224, left : left + 224] for n, (top, left) in enumerate(corners)])
    return ((pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype(np.float32).transpose(0, 3, 1, 2)


def test_minilm_is_at_least_as_accurate(tmp_path):
    source, ours, theirs = models.path("minilm"), tmp_path / "ours.onnx", tmp_path / "theirs.onnx"
    report("quantize", source, ours, "--seconds", 0)
    feeds = sentences()
    own = error_of(ours, source, feeds).rms
    for per_channel in (False, True):
        quantization.quantize_dynamic(source, theirs, per_channel=per_channel)
        print(f"{per_channel=}: ours {own:.4f}, theirs {(other := error_of(theirs, source, feeds).rms):.4f}")
        assert own <= other
        assert ours.stat().st_size <= 1.01 * theirs.stat().st_size


class Reader(quantization.CalibrationDataReader):
    def __init__(self, images):
        self.feeds = ({"pixel_values": image[None]} for image in images)

    def get_next(self):
        return next(self.feeds, None)


def test_resnet50_is_at_least_as_accurate(tmp_path):
    source, ours, theirs = models.path("resnet50-script"), tmp_path / "ours.onnx", tmp_path / "theirs.onnx"
    np.save(tmp_path / "images.npy", calibration := crops(8, seed=0))
    report("quantize", source, ours, "--calibration", tmp_path / "images.npy", "--seconds", 0)
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(source, theirs, Reader(calibration), per_channel=True, **types)
    feeds = [{"pixel_values": image[None]} for image in crops(16, seed=1)]
    own, other = (error_of(path, source, feeds) for path in (ours, theirs))
    print(f"ours {own}, theirs {other}")
    assert own.rms <= other.rms
    assert ours.stat().st_size <= 1.01 * theirs.stat().st_size
