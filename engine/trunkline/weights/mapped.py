"""Large tensors as files in the cache folder, which every process that needs one maps: the host holds it once.

An entry is the elements, then a label with their type and shape.
"""

import ctypes
import json
import mmap
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from blake3 import blake3

from trunkline import cache as disk

SWITCH = "TRUNKLINE_SHARE_WEIGHTS"
_KIND = "weights"
_LEAST_BYTES = 64 * 1024
_LABEL_BYTES = 1024

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


class _Mapping:
    """Python's `mmap` would keep a descriptor open for each tensor, and a fleet has thousands."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (nbytes,), "typestr": "|u1", "version": 3}
        self._unmap: Callable[[int, int], int] = _libc.munmap
        self._extent = address, nbytes

    def __del__(self) -> None:
        self._unmap(*self._extent)


def enabled() -> bool:
    return os.environ.get(SWITCH) == "1"


def fetch(key: str) -> np.ndarray | None:
    if not enabled() or (file := disk.open_entry(_KIND, _name(key))) is None:
        return None
    with file:
        nbytes = file.seek(-_LABEL_BYTES - disk.CHECKSUM_BYTES, os.SEEK_END)
        dtype, shape = json.loads(file.read(_LABEL_BYTES))
        return _map(file, nbytes, dtype, shape)


def publish(key: str, array: Any) -> Any:
    """The mapped copy of `array`; or `array` itself, if it is small, not plain numbers, or the folder has no room."""
    if not (_worth_a_file(array) and enabled()):
        return array
    label = json.dumps([array.dtype.name, array.shape]).encode().ljust(_LABEL_BYTES)
    disk.write(_KIND, _name(key), array.reshape(-1).view(np.uint8), label)
    mapped = fetch(key)
    return array if mapped is None else mapped


def paged_out(array: Any) -> np.ndarray | None:
    """A copy that takes no memory until it is read, in a file that has no name and ends with the process."""
    if not _worth_a_file(array):
        return None
    if is_mapped(array):
        return array
    if (folder := disk.folder(_KIND)) is None:
        return None
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(array.reshape(-1).view(np.uint8))
            file.flush()
            return _map(file, array.nbytes, array.dtype, array.shape)
    except OSError:  # a full or read-only disk
        return None


def is_mapped(array: Any) -> bool:
    return isinstance(array, _Mapping) or (isinstance(array, np.ndarray) and is_mapped(array.base))


def _worth_a_file(array: Any) -> bool:
    plain = isinstance(array, np.ndarray) and not (array.dtype.hasobject or array.dtype.names)
    return plain and array.flags.c_contiguous and array.nbytes >= _LEAST_BYTES


def _map(file: IO[bytes], nbytes: int, dtype: np.dtype | str, shape: Sequence[int]) -> np.ndarray | None:
    address = _libc.mmap(None, nbytes, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    return None if address == -1 else np.asarray(_Mapping(address, nbytes)).view(dtype).reshape(shape)


def _name(key: str) -> str:
    return f"{_engine_digest()}-{key}"


@cache
def _engine_digest() -> str:
    """A packed tensor is named by its recipe, and another build of the engine may mean something else by that."""
    digest = blake3()
    for path in sorted(Path(disk.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest(8)
