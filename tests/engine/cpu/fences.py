"""Runs a model with its inputs, outputs and arena against pages that fault, and full of leftovers."""

import ctypes
import mmap

import numpy as np

from tests.engine.graphs import session_of
from tests.engine.support import assert_same
from trunkline.providers import recycling
from trunkline.providers.cpu import pool


def fenced(nbytes, *, at_end):
    """Bytes of 0xFF, which are NaNs, that touch a page which faults."""
    pages = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    whole[:] = 0xFF
    for start in (0, pages + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    return whole[mmap.PAGESIZE + (pages - nbytes) * at_end :][:nbytes]


def assert_keeps_to_its_memory(model, feeds, at_end, monkeypatch):
    def empty(shape, dtype):
        return fenced(int(np.prod(shape)) * np.dtype(dtype).itemsize, at_end=at_end).view(dtype).reshape(shape)

    def moved(array):
        (copy := empty(array.shape, array.dtype))[...] = array
        return copy

    session = session_of(model)
    for feed in feeds:
        expected = session.run(None, feed)
        with monkeypatch.context() as patch:
            patch.setattr(np, "empty", empty)
            patch.setattr(recycling, "empty", empty)
            patch.setattr(pool, "allocate", lambda shape: fenced(shape[0], at_end=at_end))
            for workspace in pool.POOL.idle:
                workspace.resize(0)
            actual = session.run(None, {name: moved(array) for name, array in feed.items()})
        assert_same(actual, expected, rtol=0, atol=0)
