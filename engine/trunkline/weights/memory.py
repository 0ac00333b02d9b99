"""Long-lived buffers, aligned for vector loads and returned to the system when freed."""

import math
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64
_OWN_MAPPING_BYTES = 64 * 1024
_HUGE_PAGE_BYTES = 2 * 1024 * 1024


def allocate(shape: Sequence[int], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """A zeroed array. A large one has its own mapping, since malloc would keep the freed pages."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < _OWN_MAPPING_BYTES:
        block = np.zeros(nbytes + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, block, -block.ctypes.data % ALIGNMENT)
    huge = nbytes >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        # Untouched slack costs no memory and lets the data start on a huge page.
        mapping = mmap.mmap(-1, nbytes + huge * _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes} bytes") from error
    start = 0
    if huge:
        start = -np.frombuffer(mapping, np.uint8, 1).ctypes.data % _HUGE_PAGE_BYTES
        try:
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE_BYTES)
        except OSError:  # a kernel without transparent huge pages
            start = 0
    return np.ndarray(shape, dtype, mapping, start)
