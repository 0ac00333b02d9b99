"""Tensors as both protocols carry them: a datatype, a shape, and raw little-endian bytes."""

import math
import struct
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from trunkline_server.errors import InvalidRequest, Unsupported
from trunkline_server.request import DATATYPES, DTYPES

Buffer: TypeAlias = bytes | bytearray | memoryview

MAX_RANK = 32
_MAX_ELEMENTS = 1 << 48  # keeps the strides of an empty array, such as one of shape [0, 2**62], from overflowing
_LENGTH = struct.Struct("<I")


def shown(value: Any) -> str:
    """A caller's value as an error quotes it: escaped and short."""
    text = repr(value[:80] if isinstance(value, str | list) else value)
    return text if len(text) <= 80 else text[:77] + "..."


def dtype_of(name: str, datatype: Any) -> np.dtype:
    try:
        return DTYPES[datatype]
    except (KeyError, TypeError):
        known = ", ".join(DTYPES)
        raise InvalidRequest(f"input {shown(name)} has datatype {shown(datatype)}; use one of {known}") from None


def element_count(name: str, shape: Any) -> int:
    """Check the shape that a caller gave for an input, and return how many elements it has."""
    if type(shape) is not list:
        raise InvalidRequest(f"input {shown(name)} needs a 'shape', as a list of integers")
    if len(shape) > MAX_RANK:
        raise InvalidRequest(f"input {shown(name)} has more than {MAX_RANK} dimensions")
    count = 1
    for size in shape:
        if type(size) is float and all(type(each) in (int, float) and each % 1 == 0 for each in shape):
            shape[:] = map(int, shape)  # from a language that has only one kind of number
            return element_count(name, shape)
        if type(size) is not int or size < 0:
            raise InvalidRequest(f"input {shown(name)} has shape {shown(shape)}; sizes must be non-negative integers")
        count *= size
    if (count or math.prod(filter(None, shape))) > _MAX_ELEMENTS:
        raise InvalidRequest(f"input {shown(name)} has shape {shown(shape)}, which is too large")
    return count


def wrong_count(name: str, shape: list[int], found: int) -> InvalidRequest:
    return InvalidRequest(f"input {shown(name)} has {found} elements, but its shape {shape} needs {math.prod(shape)}")


def does_not_fit(name: str, dtype: np.dtype, index: int, value: Any) -> InvalidRequest:
    return InvalidRequest(
        f"element {index} of input {shown(name)} is {shown(value)}, which {DATATYPES[dtype]} cannot hold"
    )


def refuse_shared_memory(parameters: Iterable[str]) -> None:
    if "shared_memory_region" in parameters:
        raise shared_memory_refusal()


def shared_memory_refusal() -> Unsupported:
    return Unsupported("client shared memory is not supported; send tensors in the request, as binary data")


def narrow(name: str, wide: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert a flat array to a smaller type of its kind. Floats are rounded; a value out of range is an error."""
    if wide.dtype == dtype:
        return wide
    with np.errstate(over="ignore", invalid="ignore"):
        result = wide.astype(dtype)
    if wide.dtype.kind != "f":
        lost = result != wide
    elif (lost := np.isinf(result)).any():
        lost &= np.isfinite(wide)
    if lost.any():
        index = int(lost.argmax())
        raise does_not_fit(name, dtype, index, wide[index].item())
    return result


def from_raw(name: str, dtype: np.dtype, shape: list[int], count: int, raw: Buffer) -> np.ndarray:
    if dtype.hasobject:
        return from_texts(name, shape, count, split_elements(name, raw, count))
    if len(raw) != count * dtype.itemsize:
        raise InvalidRequest(
            f"input {shown(name)} has {len(raw)} bytes, "
            f"but {DATATYPES[dtype]} of shape {shape} needs {count * dtype.itemsize}"
        )
    if dtype.kind == "b":
        # Kernels rely on a bool's byte being 0 or 1.
        return np.ndarray(shape, np.uint8, raw).astype(dtype)
    array = np.ndarray(shape, dtype, raw)
    return array if array.flags.aligned else array.copy()


def split_elements(name: str, raw: Buffer, count: int) -> list[Buffer]:
    elements: list[Buffer] = []
    end = 0
    while end + _LENGTH.size <= len(raw) and len(elements) < count:
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        elements.append(bytes(raw[start:end]))
    if end != len(raw):
        raise InvalidRequest(f"input {shown(name)} is not {count} BYTES elements, each after its length as a uint32")
    return elements


def from_texts(name: str, shape: list[int], count: int, elements: list[Buffer]) -> np.ndarray:
    if len(elements) != count:
        raise wrong_count(name, shape, len(elements))
    try:
        return np.fromiter((str(element, "utf-8") for element in elements), object, count).reshape(shape)
    except UnicodeDecodeError:
        raise InvalidRequest(f"input {shown(name)} is not valid UTF-8, which ONNX requires of strings") from None


def to_raw(array: np.ndarray) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    return b"".join([_LENGTH.pack(len(element)) + element for element in map(str.encode, array.flat)])


def is_slow_to_encode(arrays: Iterable[np.ndarray]) -> bool:
    """Whether `to_raw` on these would keep the event loop from other callers for more than about a millisecond."""
    return any(array.size > 4096 and (array.dtype.hasobject or array.nbytes > 1 << 20) for array in arrays)
