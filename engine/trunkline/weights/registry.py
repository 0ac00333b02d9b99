"""Tensors named by their content, or by how they were made from other tensors."""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trunkline.weights.memory import allocate

# No lock: two threads that race to make one tensor both make it, and `setdefault` keeps one.
_live: "weakref.WeakValueDictionary[str, Weight]" = weakref.WeakValueDictionary()


class Weight:
    """A handle to a shared, read-only tensor, which is freed with its last handle."""

    __slots__ = ("__weakref__", "_array", "_borrowed", "_stand_in", "dtype", "key", "nbytes", "shape")

    def __init__(self, key: str, array: Any) -> None:
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
        self.key = key
        self.dtype: np.dtype = array.dtype
        self.shape: tuple[int, ...] = array.shape
        self.nbytes: int = array.nbytes
        self._array = array
        self._borrowed = weakref.ref(array)
        self._stand_in: tuple[Weight, Callable[[np.ndarray], np.ndarray]] | None = None

    @property
    def array(self) -> np.ndarray:
        """The values. Whoever takes their address must keep this array, not only the handle."""
        array = self._borrowed()
        if array is None:
            assert self._stand_in is not None
            packed, unpack = self._stand_in
            array = allocate(self.shape, self.dtype)
            array[...] = unpack(packed.array)
            array.flags.writeable = False
            self._borrowed = weakref.ref(array)
        return array

    def give_way_to(self, packed: "Weight", unpack: Callable[[np.ndarray], np.ndarray]) -> None:
        """Drop the values, since `unpack` can recover them from `packed` if they are needed again."""
        if self._stand_in is None:
            self._stand_in = (packed, unpack)
            self._array = None

    def resident(self) -> dict[str, int]:
        """The bytes that this handle keeps in memory now, by key."""
        held = {} if self._borrowed() is None else {self.key: self.nbytes}
        return held | (self._stand_in[0].resident() if self._stand_in else {})


def intern(array: np.ndarray, *, adopt: bool = False) -> Weight:
    """The one handle for these values. `array` is copied unless the caller gives it up with `adopt`."""
    array = np.asarray(array, order="C")
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    strings = array.dtype == object
    digest.update(repr(array.ravel().tolist()).encode() if strings else array.reshape(-1).view(np.uint8).data)
    return _shared(digest.hexdigest(), lambda: array if adopt else array.copy() if strings else _copy(array))


def derive(transform: str, sources: Sequence[Weight], make: Callable[[], Any]) -> Weight:
    """The packed or device form that `transform` names. `make` runs only if nobody holds it already."""
    name = " ".join([transform, *(source.key for source in sources)])
    return _shared(hashlib.sha256(name.encode()).hexdigest(), make)


def _shared(key: str, make: Callable[[], Any]) -> Weight:
    return _live.get(key) or _live.setdefault(key, Weight(key, make()))


def _copy(array: np.ndarray) -> np.ndarray:
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy
