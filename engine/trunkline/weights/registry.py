"""Tensors named by their content, or by how they were made from other tensors."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, BinaryIO

import numpy as np
from blake3 import blake3

from trunkline.weights import mapped
from trunkline.weights.memory import allocate

_CHUNK_BYTES = 256 * 1024
_SAMPLE_BYTES = 1024

# No lock: two threads that race to make one tensor both make it, and `setdefault` keeps one.
_live: "weakref.WeakValueDictionary[str, Weight]" = weakref.WeakValueDictionary()
_by_sample: "weakref.WeakValueDictionary[tuple[int, int], Weight]" = weakref.WeakValueDictionary()


class Weight:
    """A handle to a shared, read-only tensor, which is freed with its last handle."""

    __slots__ = ("__weakref__", "_array", "_borrowed", "_paged_out", "_stand_in", "dtype", "key", "nbytes", "shape")

    def __init__(self, key: str, array: Any) -> None:
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
        self.key = key
        self.dtype: np.dtype = array.dtype
        self.shape: tuple[int, ...] = array.shape
        self.nbytes: int = array.nbytes
        self._array = array
        self._borrowed = weakref.ref(array)
        self._paged_out: np.ndarray | None = None
        self._stand_in: tuple[Weight, Callable[[np.ndarray], np.ndarray]] | None = None

    @property
    def array(self) -> np.ndarray:
        """The values. Whoever takes their address must keep this array, not only the handle."""
        array = self._borrowed()
        if array is None and self._paged_out is not None:
            return self._paged_out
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
        if self._stand_in is None and self._paged_out is None:
            self._stand_in = (packed, unpack)
            self._array = None

    def page_out(self) -> None:
        """Move the values to disk, since only another plan would read them and nothing can recover them exactly."""
        if self._array is not None and (copy := mapped.paged_out(self._array)) is not None:
            self._paged_out, self._array = copy, None

    def resident(self) -> dict[str, int]:
        """The bytes that this handle keeps in memory now, by key."""
        array = self._borrowed()
        held = {} if array is None or array is self._paged_out else {self.key: self.nbytes}
        return held | (self._stand_in[0].resident() if self._stand_in else {})


def intern(array: np.ndarray, *, adopt: bool = False) -> Weight:
    """The one handle for these values. `array` is copied unless the caller gives it up with `adopt`."""
    array = np.asarray(array, order="C")
    digest, strings = _digest(array.dtype, array.shape), array.dtype == object
    digest.update(repr(array.ravel().tolist()).encode() if strings else _bytes_of(array))
    return _shared(digest.hexdigest(), lambda: array if adopt else array.copy() if strings else _copy(array))


def intern_from(file: BinaryIO, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> Weight:
    """The same for raw elements in a file. A tensor that is probably here already is only hashed, never held."""
    nbytes = math.prod(shape) * dtype.itemsize
    file.seek(offset + nbytes // 2)
    sample = nbytes, hash(file.read(min(_SAMPLE_BYTES, nbytes // 2)))
    weight = None
    if sample in _by_sample or mapped.enabled():
        weight = _existing(_read(file, offset, dtype, shape, np.empty(min(nbytes, _CHUNK_BYTES), np.uint8)))
    if weight is None:
        # Hashed again, since the file may have changed: a wrong name would hand these values to other models.
        array = allocate(shape, dtype)
        weight = _shared(_read(file, offset, dtype, shape, _bytes_of(array)), lambda: array)
    _by_sample.setdefault(sample, weight)
    return weight


def derive(transform: str, sources: Sequence[Weight], make: Callable[[], Any]) -> Weight:
    """The packed or device form that `transform` names. `make` runs only if nobody holds it already."""
    name = " ".join([transform, *(source.key for source in sources)])
    return _shared(f"d{blake3(name.encode()).hexdigest()}", make)


def _shared(key: str, make: Callable[[], Any]) -> Weight:
    return _existing(key) or _live.setdefault(key, Weight(key, mapped.publish(key, make())))


def _existing(key: str) -> Weight | None:
    if (weight := _live.get(key)) or (array := mapped.fetch(key)) is None:
        return weight
    return _live.setdefault(key, Weight(key, array))


def _digest(dtype: np.dtype, shape: tuple[int, ...]) -> blake3:
    """Cryptographic, or one tenant's file could be made to collide with another's."""
    return blake3(f"{_name_of(dtype)}{shape}".encode())


@cache
def _name_of(dtype: np.dtype) -> str:
    return str(dtype)


def _read(file: BinaryIO, offset: int, dtype: np.dtype, shape: tuple[int, ...], buffer: np.ndarray) -> str:
    """Returns the tensor's key. Each chunk is hashed while it is in the cache; a buffer of one chunk is reused."""
    digest, nbytes = _digest(dtype, shape), math.prod(shape) * dtype.itemsize
    file.seek(offset)
    for start in range(0, nbytes, _CHUNK_BYTES):
        chunk = buffer[start % len(buffer) :][: min(_CHUNK_BYTES, nbytes - start)]
        if file.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
            raise ValueError("the file ends in the middle of it")
        digest.update(chunk.data)
    return digest.hexdigest()


def _bytes_of(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint8)


def _copy(array: np.ndarray) -> np.ndarray:
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy
