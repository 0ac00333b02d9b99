"""Parses a model while leaving its large initializers in the file.

Protobuf would hold the file, its own copy and a copy per tensor. Skipping the big `raw_data` fields lets each be read
once, straight into its final buffer.
"""

import io
from dataclasses import dataclass
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from trunkline.errors import InvalidProtobuf

_PATH_TO_RAW_DATA = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_SKIPPED_FROM_BYTES = 16 * 1024


@dataclass(frozen=True)
class Span:
    file: BinaryIO
    offset: int
    length: int


def parse(file: BinaryIO) -> tuple[onnx.ModelProto, dict[int, Span]]:
    """The model, and where the data left out of it lies, by position in `graph.initializer`."""
    scanner = _Scanner(file)
    try:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        model = onnx.ModelProto.FromString(scanner.message(size, 0))
    except DecodeError as error:
        raise InvalidProtobuf(f"the file is damaged or is not an ONNX model: {error}") from None
    if not model.HasField("graph"):
        raise InvalidProtobuf("the file is not an ONNX model: it holds no graph")
    return model, scanner.spans


def text(field: str | bytes) -> str:
    """Protobuf hands over a string field as bytes if it is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


class _Scanner:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.spans: dict[int, Span] = {}
        self.initializers = 0

    def message(self, end: int, depth: int) -> bytes:
        kept = bytearray()
        while self.file.tell() < end:
            tag = self.varint()
            kept += _encode(tag)
            if tag & 7 == _VARINT:
                kept += _encode(self.varint())
            elif tag & 7 == _LENGTH_DELIMITED:
                payload = self.payload(tag >> 3, end, depth)
                kept += _encode(len(payload)) + payload
            elif tag & 7 in (_FIXED32, _FIXED64):
                kept += self.file.read(4 if tag & 7 == _FIXED32 else 8)
                _check_within(self.file.tell(), end)
            else:
                raise DecodeError("it is not protobuf")
        return bytes(kept)

    def payload(self, number: int, end: int, depth: int) -> bytes:
        length, start = self.varint(), self.file.tell()
        _check_within(start + length, end)
        on_path = number == _PATH_TO_RAW_DATA[depth]
        self.initializers += on_path and depth == 1
        if not on_path or (depth and length < _SKIPPED_FROM_BYTES):
            return self.file.read(length)
        if depth < 2:
            return self.message(start + length, depth + 1)
        self.spans[self.initializers - 1] = Span(self.file, start, length)
        self.file.seek(start + length)
        return b""

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.file.read(1)
            if not byte:
                break
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise DecodeError("it ends in the middle of a field")


def _check_within(position: int, end: int) -> None:
    if position > end:
        raise DecodeError("it ends in the middle of a field")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
