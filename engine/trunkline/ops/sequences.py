"""Sequences, which are lists of arrays, and optionals, which are a value or None."""

from typing import Any

import numpy as np

from trunkline.graph import OPAQUE, UNKNOWN, Node, Type, Value
from trunkline.ops import limits, rules
from trunkline.ops.builder import Builder
from trunkline.ops.registry import INTERNAL, lowering, op
from trunkline.ops.slicing import concat

Array = np.ndarray


def _not_a_tensor(node: Node) -> Type:
    return OPAQUE


def _checked(sequence: Any) -> list[Array]:
    if not isinstance(sequence, list):
        raise ValueError("the input is not a sequence")
    return sequence


def _position(position: Array, length: int, last: int) -> int:
    index = rules.scalar(position)
    if not -length <= index <= last:
        raise IndexError(f"position {index} is outside [{-length}, {last}]")
    return index + length if index < 0 else index


@op("SequenceEmpty", shape=_not_a_tensor)
def sequence_empty(*, dtype: int | None = None) -> list[Array]:
    return []


@op("SequenceConstruct", shape=_not_a_tensor)
def sequence_construct(*tensors: Array) -> list[Array]:
    rules.common_dtype(tensors)
    return list(tensors)


@op("SequenceLength", shape=lambda node: Type(rules.INT64, ()))
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(_checked(sequence)), np.int64)


@op("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    # The array may be the caller's own. A session copies a view before returning it.
    return sequence[_position(position, len(_checked(sequence)), len(sequence) - 1)].view()


@op("SequenceInsert", shape=_not_a_tensor)
def sequence_insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    result = _checked(sequence).copy()
    rules.common_dtype([*result[:1], tensor])
    result.insert(len(result) if position is None else _position(position, len(result), len(result)), tensor)
    return result


@op("SequenceErase", shape=_not_a_tensor)
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    result = _checked(sequence).copy()
    del result[_position(np.array(-1) if position is None else position, len(result), len(result) - 1)]
    return result


@op("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not _checked(sequence):
        raise ValueError("the sequence is empty")
    return concat(*(np.expand_dims(part, axis) if new_axis else part for part in sequence), axis=axis)


@op("SplitToSequence", shape=_not_a_tensor)
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    axis = rules.normal_axis(axis, x.ndim)
    size = x.shape[axis]
    if split is not None and split.ndim:
        lengths = rules.integers(split)
        if min(lengths, default=0) < 0 or sum(lengths) != size:
            raise ValueError(f"the parts must add up to {size}, and none may be negative")
        return np.split(x, np.cumsum(lengths), axis)[:-1]
    if (length := 1 if split is None else rules.scalar(split)) < 1:
        raise ValueError(f"a part cannot have length {length}")
    limits.check_iterations(size // length, "the number of parts")
    parts = np.split(x, range(length, size, length), axis) if size else []
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@lowering("Optional")
def optional(b: Builder, value: Value | None = None, *, type: bytes = b"") -> Value:
    return value or b.op("EmptyOptional", domain=INTERNAL)


@op("EmptyOptional", domain=INTERNAL, shape=_not_a_tensor)
def empty_optional() -> None:
    return None


@op("OptionalHasElement", shape=lambda node: Type(rules.BOOL, ()))
def optional_has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@op("OptionalGetElement", shape=lambda node: node.input(0).type if node.input(0).type.is_tensor else UNKNOWN)
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
