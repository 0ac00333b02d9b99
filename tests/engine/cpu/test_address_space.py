"""Compiled code reaches its constants, wherever the process has room for them."""

import ctypes
import mmap
import subprocess
import sys

import numpy as np

from tests.engine.support import assert_same, node_model, run

_GAP, _HOLES = 4 << 30, 64


def scatter_free_pages():
    """The next single pages that are mapped lie 4 GiB apart, as they can between a GPU driver's reservations."""
    libc, size, pointer = ctypes.CDLL(None), ctypes.c_size_t, ctypes.c_void_p
    libc.mmap.restype = pointer

    def reserve(length):
        return libc.mmap(None, size(length), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, size(0))

    start = reserve(_GAP * _HOLES)
    while reserve(mmap.PAGESIZE) > start:
        pass
    for hole in range(_HOLES):
        assert libc.munmap(pointer(start + hole * _GAP), size(mmap.PAGESIZE)) == 0


def test_kernels_load_into_a_fragmented_address_space():
    subprocess.run([sys.executable, "-m", "tests.engine.cpu.test_address_space"], check=True, timeout=120)


if __name__ == "__main__":
    x = np.linspace(-3, 3, 1000, dtype=np.float32)
    for operator, oracle in (("Exp", np.exp), ("Tanh", np.tanh)):
        assert_same(run(*node_model(operator, [x])), [oracle(x)], rtol=1e-5, atol=1e-6)
        scatter_free_pages()
