"""Checks a caller's inputs against what the model declares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trunkline.errors import InvalidArgument
from trunkline.graph.model import Port
from trunkline.providers.interface import is_on_device
from trunkline.session.values import OrtValue, as_tensor

_TEXT = frozenset({str})


def ordered(feed: Mapping[str, Any], ports: Sequence[Port]) -> list[Any]:
    """The values for `ports`, in their order."""
    names = [port.name for port in ports]
    if unknown := [name for name in feed if name not in names]:
        raise InvalidArgument(f"the model has no input {unknown[0]!r}; its inputs are {names}")
    if missing := [port.name for port in ports if port.name not in feed and not port.type.startswith("optional")]:
        raise InvalidArgument(f"required inputs {missing} are missing from the feed")
    return [_checked(feed.get(port.name), port) for port in ports]


def _checked(value: Any, port: Port) -> Any:
    if isinstance(value, OrtValue):
        value = value.on_host()
    if port.dtype is None:
        return value
    array = value if is_on_device(value) else _as_array(value, port)
    if array.dtype != port.dtype:
        raise InvalidArgument(f"input {port.name!r} must be {port.type}, but is {array.dtype.name}")
    # As in ONNX Runtime, an input declared without dimensions may have any.
    if port.dims and not _fits(array.shape, port.dims):
        declared = ["?" if dim is None else dim for dim in port.dims]
        raise InvalidArgument(f"input {port.name!r} must have shape {declared}, but has {list(array.shape)}")
    return array


def has_stray_objects(array: np.ndarray) -> bool:
    return array.dtype.hasobject and not _TEXT.issuperset(map(type, array.ravel().tolist()))


def _as_array(value: Any, port: Port) -> np.ndarray:
    try:
        array = as_tensor(np.asarray(value, None if hasattr(value, "dtype") else port.dtype))
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidArgument(f"input {port.name!r} is not a {port.type}: {error}") from None
    if port.dtype == object and has_stray_objects(array):
        # A table's object column may hold None, NaN or numbers, which ONNX Runtime reads as their text.
        texts = (item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat)
        return np.fromiter(texts, object, array.size).reshape(array.shape)
    return array


def _fits(shape: tuple[int, ...], dims: tuple[int | str | None, ...]) -> bool:
    return len(shape) == len(dims) and all(size == dim for size, dim in zip(shape, dims) if isinstance(dim, int))
