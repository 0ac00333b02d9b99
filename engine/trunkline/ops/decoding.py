"""Operators that decode bytes: images, and weights in GGUF's formats. Both need the `decoders` extra."""

import importlib
import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import TypeAlias

import numpy as np

from trunkline import errors
from trunkline.graph import Node, Type, facts
from trunkline.graph.tensors import dtype_of
from trunkline.ops.contrib.blockwise import unpack_bits
from trunkline.ops.limits import check_tensor
from trunkline.ops.registry import op

Format: TypeAlias = tuple[int, int, Callable[[np.ndarray], np.ndarray]]
"""The elements and bytes of a block, and a function from rows of bytes to rows of elements."""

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


def _scale(blocks: np.ndarray, dtype: str = "<f2") -> np.ndarray:
    return blocks[:, : np.dtype(dtype).itemsize].copy().view(dtype).astype(np.float32)


def _fields(blocks: np.ndarray, bits: int) -> np.ndarray:
    return unpack_bits(blocks[:, 2:], bits=bits).astype(np.float32)


_FORMATS_THAT_GGUF_LACKS: dict[str, Format] = {
    "gguf:q8_1": (32, 36, lambda blocks: _scale(blocks) * blocks[:, 4:].view(np.int8)),
    "gguf:q8_k": (256, 292, lambda blocks: _scale(blocks, "<f4") * blocks[:, 4:260].view(np.int8)),
    "gguf:q1_0": (128, 18, lambda blocks: _scale(blocks) * (2 * _fields(blocks, 1) - 1)),
    "gguf:q2_0": (64, 18, lambda blocks: _scale(blocks) * (_fields(blocks, 2) - 1)),
}


def _format(name: str) -> Format:
    if name in _FORMATS_THAT_GGUF_LACKS:
        return _FORMATS_THAT_GGUF_LACKS[name]
    gguf = _library("gguf")
    for kind, (elements, size) in gguf.GGML_QUANT_SIZES.items():
        if name == f"gguf:{kind.name.lower()}" and elements > 1:
            return elements, size, partial(gguf.dequantize, qtype=kind)
    raise ValueError(f"format cannot be {name!r}")


def _packed_type(node: Node) -> Type:
    _format(node.attrs["format"])
    return Type(dtype_of(node.attrs["output_dtype"]), node.attrs["shape"])


@op("DequantizePacked", since=29, shape=_packed_type)
def dequantize_packed(x: np.ndarray, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> np.ndarray:
    elements, size, decode = _format(format)
    if shape[-1] % elements or x.shape != (math.prod(shape) // elements * size,):
        raise ValueError(f"{x.size} bytes of {format} do not make a tensor of shape {list(shape)}")
    y = decode(x.reshape(-1, size)) if x.size else x
    return y.reshape(shape).astype(dtype_of(output_dtype), copy=False)
