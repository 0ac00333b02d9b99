"""Operators that make or read maps."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np

from trunkline.graph import OPAQUE, Node, Type, facts
from trunkline.ops.limits import check_tensor
from trunkline.ops.ml import ML
from trunkline.ops.ml.scores import class_labels
from trunkline.ops.registry import AxisMap, op

_MOST_SPELLED_OUT = 16
_CAST_TO = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}


def _zip_map_axes(node: Node) -> list[AxisMap | None]:
    return [(0, None) if node.input(0).rank == 2 else (None,) * node.input(0).rank]


@op("ZipMap", domain=ML, shape=lambda node: OPAQUE, axes=_zip_map_axes)
def zip_map(
    x: np.ndarray, *, classlabels_int64s: np.ndarray | None = None, classlabels_strings: np.ndarray | None = None
) -> list[dict[Any, float]]:
    labels = class_labels(classlabels_int64s, classlabels_strings).tolist()
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ValueError(f"scores of shape {list(x.shape)} do not fit {len(labels)} class labels")
    if x.size == len(labels):
        return [dict(zip(labels, x.ravel().tolist()))]
    if len(labels) > _MOST_SPELLED_OUT:
        return list(map(dict, map(zip, repeat(labels), x.tolist())))
    return _zipper(len(labels))(x.T.tolist(), *labels)


@cache
def _zipper(count: int) -> Callable[..., list[dict[Any, float]]]:
    """A dictionary written out builds several times faster than `dict(zip(...))`. Only `count` is in the source."""
    keys, values, items = ("".join(map(part.format, range(count))) for part in ("k{0},", "v{0},", "k{0}:v{0},"))
    return eval(f"lambda columns, {keys}: [{{{items}}} for {values} in zip(*columns)]")


@op("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Mapping[Any, Any], *, int64_vocabulary: np.ndarray | None = None, string_vocabulary: np.ndarray | None = None
) -> np.ndarray:
    vocabulary = string_vocabulary if string_vocabulary is not None else int64_vocabulary
    if vocabulary is None:
        raise ValueError("it has no vocabulary")
    dtype = _dtype_of_values(x)
    return np.array([list(map(x.get, vocabulary.tolist(), repeat("" if dtype == object else 0)))], dtype)


def _cast_map_type(node: Node) -> Type:
    width = node.attrs["max_map"] if node.attrs["map_form"] == "SPARSE" else facts.fresh()
    return Type(np.dtype(_CAST_TO[node.attrs["cast_to"]]), (1, width))


@op("CastMap", domain=ML, shape=_cast_map_type)
def cast_map(
    x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> np.ndarray:
    if map_form == "SPARSE" and min(x, default=0) < 0:
        raise ValueError("a key is negative")
    check_tensor((max_map,), object)
    keys = range(max_map) if map_form == "SPARSE" else sorted(x)
    if cast_to == "TO_STRING":
        texts = {key: value if isinstance(value, str) else f"{value:f}" for key, value in x.items()}
        return np.array([[texts.get(key, "0.f") for key in keys]], object)
    return np.array([[x.get(key, 0) for key in keys]], _CAST_TO[cast_to])


def _dtype_of_values(x: Mapping[Any, Any]) -> np.dtype:
    """Python's own floats stand for float32, as in ONNX Runtime."""
    sample = next(iter(x.values()), 0.0)
    if isinstance(sample, np.ndarray | np.number):
        return sample.dtype
    return np.dtype(object if isinstance(sample, str) else np.float32)
