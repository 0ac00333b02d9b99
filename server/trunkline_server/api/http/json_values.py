"""Tensors to and from JSON values. Nothing is narrowed silently on the way in, or lost on the way out."""

import codecs
import json
import math
import struct
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import chain
from typing import Any

import numpy as np
import orjson

from trunkline_server.api.tensors import MAX_RANK, Buffer, does_not_fit, narrow, shown, wrong_count
from trunkline_server.errors import InvalidRequest, TooLarge
from trunkline_server.request import DTYPES

MAX_VALUES = 1 << 21
"""Each value becomes a Python object, of up to thirty times the size of its text."""
PIECE = 4096
"""The most elements to encode without letting other callers in: about 0.15 ms."""

# `struct` refuses strings, nulls, fractions for integers and values out of range, at the speed of NumPy, which
# would let them through.
_STRUCT_CODES = {DTYPES[name]: code for name, code in {
    "UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q", "INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q",
    "FP16": "e", "FP32": "f", "FP64": "d",
}.items()}  # fmt: skip
_NON_FINITE = {None: math.nan, "NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_SPELLINGS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_EXACT_IN_A_DOUBLE = 1 << 53
_N = ord("n")


def parse(text: Buffer) -> Any:
    if len(text) > MAX_VALUES and sum(map(bytes(text).count, b",[{")) > MAX_VALUES:
        raise TooLarge(f"apart from arrays of numbers, a request's JSON may have {MAX_VALUES} commas and brackets")
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        text = bytes(text)
        if text.startswith(codecs.BOM_UTF8) or b"NaN" in text or b"Infinity" in text:
            return _parse_leniently(text)
        raise InvalidRequest(f"the request is not valid JSON: {error}") from None


def _parse_leniently(text: bytes) -> Any:
    """The standard library takes a byte-order mark and the bare NaN and Infinity that Triton's clients write."""
    try:
        value = json.loads(text.decode("utf-8-sig"), parse_float=_finite_float)
        json.dumps(value, ensure_ascii=False).encode()  # refuses half a surrogate pair, as orjson does
    except RecursionError:
        raise InvalidRequest("the request's JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"the request is not valid JSON: {error}") from None
    return value


def _finite_float(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"the number {shown(text)} is too large")
    return value


def to_array(name: str, dtype: np.dtype, shape: list[int], count: int, data: Any) -> np.ndarray:
    """Read an input's `data`: flat, nested in any way, or one bare value."""
    values = data if type(data) is list else [data]
    if values and type(values[0]) is list:
        values = _flatten(name, values)
    try:
        return np.ndarray(shape, dtype, _packer(dtype, count)(*values))
    except (KeyError, struct.error, OverflowError):
        values = _flatten(name, values)
    if len(values) != count:
        raise wrong_count(name, shape, len(values))
    return _convert_each(name, dtype, values).reshape(shape)


@lru_cache(maxsize=1024)
def _packer(dtype: np.dtype, count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}{_STRUCT_CODES[dtype]}").pack


def _flatten(name: str, values: list[Any]) -> list[Any]:
    for _ in range(MAX_RANK):
        kinds = set(map(type, values))
        if list not in kinds:
            return values
        rows = values if len(kinds) == 1 else (value if type(value) is list else [value] for value in values)
        values = list(chain.from_iterable(rows))
    raise too_deep(name)


def too_deep(name: str) -> InvalidRequest:
    return InvalidRequest(f"the data of input {shown(name)} is nested more than {MAX_RANK} deep")


def _convert_each(name: str, dtype: np.dtype, values: list[Any]) -> np.ndarray:
    if dtype.hasobject and set(map(type, values)) <= {str}:
        return np.array(values, object)
    converted = [convert_one(name, dtype, index, value) for index, value in enumerate(values)]
    return np.array(converted, dtype) if is_integral(dtype) else narrow(name, np.array(converted, np.float64), dtype)


def is_integral(dtype: np.dtype) -> bool:
    return dtype.kind in "iub"


@cache
def integer_bounds(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def convert_one(name: str, dtype: np.dtype, index: int, value: Any) -> str | int | float:
    """One element as a Python value of its datatype's kind."""
    kind = type(value)
    if dtype.hasobject:
        if kind is str:
            return value
    elif is_integral(dtype):
        low, high = integer_bounds(dtype)
        whole = kind in (int, bool) or (kind is float and value.is_integer() and abs(value) < _EXACT_IN_A_DOUBLE)
        if whole and low <= value <= high:
            return int(value)
    elif kind is float or (kind in (int, bool) and value.bit_length() < 1024):
        return float(value)
    elif kind is not dict and value in _NON_FINITE:
        return _NON_FINITE[value]
    raise does_not_fit(name, dtype, index, value)


def from_array(array: np.ndarray) -> bytes:
    """The elements as one flat JSON array. Floats get the fewest digits that read back as the same value."""
    flat = array.ravel()
    if (dtype := flat.dtype).hasobject:
        return orjson.dumps(flat.tolist())
    if dtype.itemsize == 2 and not is_integral(dtype):
        flat = flat.astype(np.float32)
    text = orjson.dumps(flat, None, orjson.OPT_SERIALIZE_NUMPY)
    if _N not in text:
        return text
    # orjson wrote null, for NaN and for either infinity alike.
    values = orjson.loads(text)
    for index in np.flatnonzero(~np.isfinite(flat)).tolist():
        values[index] = _SPELLINGS[str(flat[index])]
    return orjson.dumps(values)


def pieces_from_array(array: np.ndarray) -> Iterator[bytes]:
    """The text of `from_array`, made a little at a time."""
    flat = array.ravel()
    yield b"["
    for start in range(0, flat.size, PIECE):
        yield (b"," if start else b"") + from_array(flat[start : start + PIECE])[1:-1]
    yield b"]"
