import io
import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from PIL import Image

from tests.engine.ops.nn.cases import levels
from tests.engine.support import assert_same, node_model, run

FORMATS = re.findall(r"\| (gguf:\w+) \| \w+ \| (\d+) \| (\d+) \|", onnx.defs.get_schema("DequantizePacked").doc)


@pytest.mark.parametrize(("name", "elements", "size"), FORMATS)
def test_every_packed_format_of_the_standard(name, elements, size):
    data = levels(2 * int(size))
    model, feed = node_model("DequantizePacked", [data], opset=29, format=name, shape=[2, int(elements)])
    with np.errstate(all="ignore"):
        assert_same(run(model, feed), ReferenceEvaluator(model).run(None, feed))


def encoded(pixels, format):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return np.frombuffer(file.getvalue(), np.uint8)


def test_a_lossless_image_comes_back_whole():
    pixels = levels(5, 7, 3)
    assert_same(run(*node_model("ImageDecoder", [encoded(pixels, "PNG")], pixel_format="BGR")), [pixels[..., ::-1]])


@pytest.mark.parametrize("data", [levels(40), encoded(levels(50, 70, 3), "PNG")[:200], encoded(levels(5, 7, 3), "GIF")])
def test_damaged_and_unlisted_formats_give_an_empty_image(data):
    assert_same(run(*node_model("ImageDecoder", [data])), [np.empty((0, 0, 3), np.uint8)])
