"""Operators that look values up among constant keys."""

from typing import Any

import numpy as np

from trunkline.graph import Node, Type, Value
from trunkline.ops.builder import Builder
from trunkline.ops.limits import check_tensor
from trunkline.ops.ml import ML
from trunkline.ops.ml.table import Table
from trunkline.ops.registry import INTERNAL, AxisMap, lowering, op

_UNUSED = "_Unused"
_DEFAULTS = {"O": ("default_string", _UNUSED), "i": ("default_int64", -1), "f": ("default_float", -0.0)}


def keeps_axes(node: Node) -> list[AxisMap | None]:
    """The first input's axes stay where they are. Any others are constants."""
    return [tuple(range(node.input(0).rank)), *((None,) * value.rank for value in node.operands[1:])]


@op("Lookup", domain=INTERNAL, shape=lambda node: Type(node.input(1).dtype, node.input(0).type.dims), axes=keeps_axes)
def lookup(x: np.ndarray, values: np.ndarray, *, keys: Table) -> np.ndarray:
    """The last of `values` is for what is not among the keys."""
    return values[keys.find(x).ravel()].reshape(x.shape)


def _indicators_type(node: Node) -> Type:
    return Type(np.dtype(np.float32), (*node.input(0).shape, node.attrs["keys"].size))


@op("Indicators", domain=INTERNAL, shape=_indicators_type, axes=keeps_axes)
def indicators(x: np.ndarray, *, keys: Table, allow_unknown: bool) -> np.ndarray:
    places = keys.find(x).ravel()
    known = np.flatnonzero(places < keys.size)
    if len(known) < x.size and not allow_unknown:
        raise ValueError(f"{x.item(places.argmax())!r} is not a known category")
    result = np.zeros(check_tensor((x.size, keys.size), np.float32), np.float32)
    result[known, places[known]] = 1
    return result.reshape(*x.shape, keys.size)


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
    if strings or not zeros:
        return b.op("Indicators", x, domain=INTERNAL, keys=Table(categories), allow_unknown=bool(zeros))
    return b.cast(b.op("Equal", b.op("Unsqueeze", x, [x.rank]), categories), np.float32)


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
    return b.op("Lookup", x, with_default, domain=INTERNAL, keys=Table(keys))
