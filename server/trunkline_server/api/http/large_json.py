"""Large JSON requests. The library parses the envelope, and a generated kernel the long arrays of numbers in it."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trunkline_server.api.http import json_values
from trunkline_server.api.http.number_kernel import Outcome, read_numbers
from trunkline_server.api.tensors import narrow, shown, wrong_count
from trunkline_server.errors import InvalidRequest

# This cannot match inside a string, where the second quote would have a backslash before it.
_DATA_KEY = re.compile(rb'"data"\s*+:\s*+(?=\[)')
_ELEMENT = re.compile(rb"[-+.\w]+")
_SHORTEST_ARRAY_BYTES = 1024
_MARK = secrets.token_hex(8)  # a key that no caller can know


@dataclass(frozen=True)
class NumberArray:
    """The text of an input's `data`, which cannot be read until its datatype and shape are known."""

    text: memoryview
    offset: int

    def to_array(self, name: str, dtype: np.dtype, shape: list[int], count: int) -> np.ndarray:
        if dtype.hasobject:
            raise InvalidRequest(f"input {shown(name)} is BYTES, so its elements must be strings")
        bounds = json_values.integer_bounds(dtype) if json_values.is_integral(dtype) else None
        wide_dtype = np.float64 if bounds is None else np.uint64 if dtype == np.uint64 else np.int64
        wide = np.empty(min(count, len(self.text) // 2), wide_dtype)  # a false shape must not claim memory
        reading = read_numbers(np.frombuffer(self.text, np.uint8), wide, bounds, singles=dtype == np.float32)
        if reading.outcome == Outcome.TOO_DEEP:
            raise json_values.too_deep(name)
        if reading.outcome == Outcome.MALFORMED:
            found = shown(str(self.text[reading.position :][:20], "utf-8", "replace"))
            where = f"in the data of input {shown(name)}, at byte {self.offset + reading.position}: {found}"
            raise InvalidRequest(f"the request is not valid JSON {where}")
        if reading.count != count:
            raise wrong_count(name, shape, reading.count)
        offsets = wide.view(np.int64)
        for index in map(int, reading.undecided):
            element = _ELEMENT.match(self.text, offsets[index])
            assert element
            wide[index] = json_values.convert_one(name, dtype, index, json_values.parse(element[0]))
        return (narrow(name, wide, dtype) if bounds is None else wide.astype(dtype, copy=False)).reshape(shape)


def parse_leaving_arrays(body: bytes | bytearray, length: int) -> Any:
    """Parse the first `length` bytes, with a `NumberArray` in place of each input's long `data`."""
    view = memoryview(body)[:length]
    arrays: list[NumberArray] = []
    envelope, done = bytearray(), 0
    for start, stop in _long_arrays(body, length):
        envelope += view[done:start]
        envelope += b'{"%b":%d}' % (_MARK.encode(), len(arrays))
        arrays.append(NumberArray(view[start:stop], start))
        done = stop
    if not arrays:
        return json_values.parse(view)
    try:
        document = json_values.parse(envelope + view[done:])
    except InvalidRequest:
        if length > json_values.MAX_VALUES * 2:
            raise
        # Either an array goes on with strings, such as "NaN", or the error should give its true position.
        return json_values.parse(view)
    inputs = document.get("inputs") if type(document) is dict else None
    for tensor in inputs if type(inputs) is list else ():
        if type(tensor) is dict and type(data := tensor.get("data")) is dict and _MARK in data:
            tensor["data"] = arrays[data[_MARK]]
    return document


def _long_arrays(body: bytes | bytearray, length: int) -> Iterator[tuple[int, int]]:
    """An array of numbers ends at the last bracket before the next key or the end of its object."""
    position = 0
    while key := _DATA_KEY.search(body, position, length):
        start, position = key.end(), length
        for terminator in b'"}':
            if (found := body.find(terminator, start, position)) >= 0:
                position = found
        stop = body.rfind(b"]", start, position) + 1
        if stop - start >= _SHORTEST_ARRAY_BYTES:
            yield start, stop
