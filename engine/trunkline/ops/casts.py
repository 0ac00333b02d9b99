"""Conversions between element types."""

from typing import Any

import ml_dtypes
import numpy as np

from trunkline.graph import Node, Type, Unknown, Value
from trunkline.graph.tensors import dtype_of, element_type_of
from trunkline.ops import rules
from trunkline.ops.builder import Builder
from trunkline.ops.registry import lowering, op

Array = np.ndarray


def _cast_type(node: Node) -> Type:
    return Type(dtype_of(node.attrs["to"]), node.input(0).type.dims)


def _cast_content(node: Node) -> Array:
    source, target = node.input(0), node.output.dtype
    if target == rules.BOOL:
        return rules.each_element(lambda size: rules.decide_at_least(size, 1) or not rules.decide_at_least(size, 0))(
            node
        )
    if target.itemsize < 4:
        raise Unknown
    return source.content + 0  # bools become ints


@op("Cast", shape=_cast_type, content=_cast_content, axes=rules.elementwise_axes)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    dtype = dtype_of(to)
    if x.dtype == dtype:
        return x
    if dtype.kind == "O":
        return _to_text(x)
    if x.dtype.kind == "O":
        x = _from_text(x, dtype)
    if not _is_numpys(x.dtype):  # ml_dtypes converts its types to NumPy's, but not all to each other
        x = x.astype(np.float32 if "float" in x.dtype.name else np.int8)
    if _is_numpys(dtype):
        return x.astype(dtype, copy=False)
    if dtype == ml_dtypes.float8_e8m0fnu:
        return _to_power_of_two(x, bool(saturate), round_mode)
    if "int" in dtype.name:
        return x.astype(np.int64).astype(dtype)
    if saturate and dtype.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.clip(x.astype(np.float64), -largest, largest)
    return x.astype(dtype)


def _to_power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    """float8e8m0 holds only a biased exponent, with 255 for NaN."""
    fraction, exponent = np.frexp(np.abs(x.astype(np.float64)))
    round_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}
    if round_mode not in round_up:
        raise ValueError(f"round_mode {round_mode!r} is not one of {list(round_up)}")
    biased = np.select([fraction == 0, np.isinf(fraction)], [-1, 255], exponent + 126 + round_up[round_mode])
    biased = np.clip(biased, 0, 254) if saturate else np.where((biased < 0) | (biased > 254), 255, biased)
    return np.where(np.isnan(fraction), 255, biased).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)


def _to_text(x: Array) -> Array:
    if "float" not in x.dtype.name:
        return x.astype(np.uint64 if x.dtype.kind == "u" else np.int64).astype(str).astype(object)
    x = x.astype(np.float64)
    digits = np.strings.mod(np.array("%.8g"), x)
    return np.select([np.isnan(x), x == np.inf, x == -np.inf], ["NaN", "INF", "-INF"], digits).astype(object)


def _from_text(texts: Array, dtype: np.dtype) -> Array:
    if odd := next((text for text in texts.flat if "_" in text), None):
        raise ValueError(f"{odd!r} is not a number")  # Python would read it as one
    if "float" in dtype.name:
        return texts.astype(np.float64)
    wholes = [_whole_number(text) for text in texts.flat]
    return np.array(wholes, np.uint64 if dtype == np.uint64 else np.int64).reshape(texts.shape)


def _whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return int(float(text))  # "100.5" is 100


@lowering("CastLike")
def cast_like(b: Builder, x: Value, target: Value, **attrs: Any) -> Value:
    return x if x.type.dtype is target.dtype else b.op("Cast", x, to=element_type_of(target.dtype), **attrs)


def _is_numpys(dtype: np.dtype) -> bool:
    """`isbuiltin` would not do: it is lost when an array is pickled, as on its way from another process."""
    return dtype.type.__module__ == "numpy"


def _bits(dtype: np.dtype) -> int:
    if dtype.kind == "O":
        raise ValueError("strings have no bit pattern")
    if _is_numpys(dtype):
        return 8 * dtype.itemsize
    return (ml_dtypes.finfo if "float" in dtype.name else ml_dtypes.iinfo)(dtype).bits


@op("BitCast", shape=_cast_type, axes=rules.elementwise_axes)
def bit_cast(x: Array, *, to: int) -> Array:
    if _bits(x.dtype) != _bits(dtype := dtype_of(to)):
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    return x.view(np.uint8) != 0 if dtype.kind == "b" else x.view(dtype)
