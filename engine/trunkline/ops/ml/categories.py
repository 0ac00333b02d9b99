"""Operators that look values up among constant keys."""

from typing import Any

import numpy as np

from trunkline.graph import Value
from trunkline.ops.builder import Builder
from trunkline.ops.ml import ML
from trunkline.ops.ml.table import POSITION, Table
from trunkline.ops.registry import INTERNAL, lowering

_UNUSED = "_Unused"
_DEFAULTS = {"O": ("default_string", _UNUSED), "i": ("default_int64", -1), "f": ("default_float", -0.0)}


@lowering("OneHotEncoder", domain=ML)
def one_hot_encoder(
    b: Builder,
    x: Value,
    *,
    cats_int64s: np.ndarray | None = None,
    cats_strings: np.ndarray | None = None,
    zeros: int = 1,
) -> Value:
    strings = x.dtype == object
    categories = cats_strings if strings else cats_int64s
    if categories is None or not categories.size:
        raise ValueError(f"it has no categories for {'string' if strings else 'numeric'} input")
    x = x if strings else b.cast(x, np.int64)
    position = b.op("Find", x, domain=INTERNAL, keys=Table(categories, strict=not zeros))
    hits = b.op("Equal", b.op("Unsqueeze", position, [x.rank]), np.arange(categories.size, dtype=POSITION))
    return b.cast(hits, np.float32)


@lowering("CategoryMapper", domain=ML)
def category_mapper(
    b: Builder,
    x: Value,
    *,
    cats_int64s: np.ndarray,
    cats_strings: np.ndarray,
    default_int64: int = -1,
    default_string: str = _UNUSED,
) -> Value:
    # Reversed, since the last of repeated keys wins here.
    if x.dtype == object:
        return _look_up(b, x, cats_strings[::-1], cats_int64s[::-1], default_int64)
    return _look_up(b, x, cats_int64s[::-1], cats_strings[::-1], default_string)


@lowering("LabelEncoder", domain=ML, until=1)
def label_encoder_1(b: Builder, x: Value, *, classes_strings: np.ndarray, **defaults: Any) -> Value:
    return category_mapper(b, x, cats_int64s=np.arange(len(classes_strings)), cats_strings=classes_strings, **defaults)


@lowering("LabelEncoder", domain=ML, since=2)
def label_encoder(b: Builder, x: Value, **attrs: Any) -> Value:
    keys, values = _one_of(attrs, "keys"), _one_of(attrs, "values")
    default = attrs.get("default_tensor", attrs.get(*_DEFAULTS[values.dtype.kind]))
    return _look_up(b, x, keys, values, default)


def _one_of(attrs: dict[str, Any], prefix: str) -> np.ndarray:
    names = [name for kind in ("tensor", "strings", "int64s", "floats") if (name := f"{prefix}_{kind}") in attrs]
    if not names:
        raise ValueError(f"it has no {prefix}")
    return max((attrs[name].ravel() for name in names), key=len)


def _look_up(b: Builder, x: Value, keys: np.ndarray, values: np.ndarray, default: Any) -> Value:
    if len(keys) != len(values):
        raise ValueError(f"it has {len(keys)} keys, but {len(values)} values")
    with_default = np.append(values, np.asarray(default, values.dtype).reshape(1))
    return b.op("Gather", with_default, b.op("Find", x, domain=INTERNAL, keys=Table(keys)))
