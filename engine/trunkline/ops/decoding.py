"""Operators that decode bytes: images, and weights in GGUF's formats. Both need the `decoders` extra."""

import importlib
import io
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from trunkline import errors
from trunkline.graph import Node, Type, facts
from trunkline.graph.tensors import dtype_of
from trunkline.ops.limits import check_tensor
from trunkline.ops.registry import op

# The standard's list. Pillow knows more, some of which run other programs.
_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise errors.NotImplemented(f"this model needs {name}: pip install 'trunkline[decoders]'") from None


def _image_type(node: Node) -> Type:
    _library("PIL.Image")
    return Type(np.dtype(np.uint8), (facts.fresh(), facts.fresh(), _CHANNELS[node.attrs["pixel_format"]]))


@op("ImageDecoder", since=20, shape=_image_type)
def image_decoder(encoded: np.ndarray, *, pixel_format: str = "RGB") -> np.ndarray:
    """What cannot be decoded gives an empty image, as the standard asks."""
    pillow, channels = _library("PIL.Image"), _CHANNELS[pixel_format]
    try:
        with pillow.open(io.BytesIO(encoded.tobytes()), formats=_IMAGE_FORMATS) as image:
            shape = check_tensor((image.height, image.width, channels), np.uint8)
            pixels = np.array(image.convert("L" if channels == 1 else "RGB")).reshape(shape)
    except pillow.DecompressionBombError as error:
        raise errors.ResourceExhausted(str(error)) from None
    except (OSError, SyntaxError):
        return np.empty((0, 0, channels), np.uint8)
    return np.ascontiguousarray(pixels[..., ::-1]) if pixel_format == "BGR" else pixels


def _packed_type(node: Node) -> Type:
    _library("gguf")
    return Type(dtype_of(node.attrs["output_dtype"]), node.attrs["shape"])


@op("DequantizePacked", since=29, shape=_packed_type)
def dequantize_packed(x: np.ndarray, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> np.ndarray:
    gguf, (family, _, name) = _library("gguf"), format.partition(":")
    kind = gguf.GGMLQuantizationType.__members__.get(name.upper()) if family == "gguf" else None
    if kind is None:
        raise errors.NotImplemented(f"DequantizePacked cannot decode format {format!r}")
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    if shape[-1] % elements or x.shape != (math.prod(shape) // elements * size,):
        raise ValueError(f"{x.size} bytes of {format} do not make a tensor of shape {list(shape)}")
    try:
        y = gguf.dequantize(x.reshape(-1, size), kind) if x.size else x
    except NotImplementedError:
        raise errors.NotImplemented(f"DequantizePacked cannot decode format {format!r}") from None
    return y.reshape(shape).astype(dtype_of(output_dtype), copy=False)
