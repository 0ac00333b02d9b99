"""Memory for large outputs. The system hands out fresh pages at about 1 GB/s, so what callers drop is used again."""

import math

import numpy as np

from trunkline.weights import allocate

WORTHWHILE_BYTES = 1 << 20
"""Of all a step's outputs. The C library seldom gives less back to the system."""
_LEAST_BYTES = 32 << 10
_MOST_SPARE_BYTES = 64 << 20
_SIZES_AN_OCTAVE = 8

# No lock, since a lease may end on any thread and inside any call: whoever pops a block owns it.
_spare: dict[int, np.ndarray] = {}
"""By address, oldest first."""


class _Lease:
    """The base of an output, and so alive as long as any view of it."""

    def __init__(self, address: int, block: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": shape, "typestr": dtype.str, "version": 3}
        self._address, self._block = address, block

    def __del__(self) -> None:
        if self._block.nbytes <= _MOST_SPARE_BYTES:
            _spare[self._address] = self._block
            _release(sum(map(len, list(_spare.values()))) - _MOST_SPARE_BYTES)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`. Sizes are rounded up, so that a cache that grows by a token a run still finds its blocks."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LEAST_BYTES:
        return np.empty(shape, dtype)
    nbytes += -nbytes % ((1 << nbytes.bit_length() - 1) // _SIZES_AN_OCTAVE)
    for address, block in reversed(_spare.copy().items()):
        if len(block) == nbytes and _spare.pop(address, None) is not None:
            break
    else:
        _release(nbytes)  # so that spare blocks never raise the peak
        block = allocate([nbytes])
        address = block.ctypes.data
    return np.asarray(_Lease(address, block, shape, dtype))


def owns_its_memory(array: np.ndarray) -> bool:
    return array.base is None or type(array.base) is _Lease


def release_all() -> None:
    _spare.clear()


def _release(nbytes: int) -> None:
    for address in list(_spare) if nbytes > 0 else ():
        nbytes -= len(_spare.pop(address, ()))
        if nbytes <= 0:
            return
