"""The kinds of memory that an `OrtValue` may live in."""

import ctypes
import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from trunkline.errors import InvalidArgument
from trunkline.providers.interface import is_on_device

_DLPACK_TYPES = {1: "cpu", 2: "cuda", 3: "cpu"}
"""DLPack's numbers for devices; 3 is pinned host memory."""
_KINDS = {"cpu": f"{__name__}:Host", "cuda": "trunkline.session.cuda_memory:CudaMemory"}
"""Named by text, so that a device's library is imported only when it is asked for."""


class Device(ABC):
    """Makes and moves arrays, which have NumPy's `shape`, `dtype` and `nbytes`."""

    def __init__(self, name: str, index: int) -> None:
        self.name, self.index = name, index

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Any: ...

    @abstractmethod
    def adopt(self, array: Any) -> Any:
        """`array` on this device: itself if it is here already."""

    @abstractmethod
    def at_address(self, address: int, shape: Sequence[int], dtype: np.dtype) -> Any:
        """A row-major array over memory that the caller owns."""

    @abstractmethod
    def from_dlpack(self, tensor: Any) -> Any: ...

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def to_host(self, array: Any) -> np.ndarray: ...

    def wait(self) -> None:  # noqa: B027
        """Returns once the copies that this thread has begun are done."""


class Host(Device):
    def empty(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return np.full(shape, "", object) if dtype == object else np.zeros(shape, dtype)

    def adopt(self, array: Any) -> np.ndarray:
        return np.asarray(array, order="C")

    def at_address(self, address: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return np.ndarray(shape, dtype, memoryview(memory))

    def from_dlpack(self, tensor: Any) -> np.ndarray:
        return np.from_dlpack(tensor)

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def to_host(self, array: Any) -> np.ndarray:
        return array


@cache
def device(name: str = "cpu", index: int = 0) -> Device:
    if name not in _KINDS:
        raise InvalidArgument(f"unknown device type {name!r}; these are available: {list(_KINDS)}")
    return pkgutil.resolve_name(_KINDS[name])(name, index)


def device_of(value: Any) -> Device:
    return device("cuda", value.device.id) if is_on_device(value) else device()


def device_of_dlpack(number: int, index: int) -> Device:
    return device(_DLPACK_TYPES.get(number, f"DLPack device {int(number)}"), index)
