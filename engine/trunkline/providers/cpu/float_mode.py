"""The processor's floating-point mode, which each thread has for itself."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from trunkline.providers.cpu.jit import I64, Function, Val, current_target, load

_X86_FLUSH_BITS = 1 << 15 | 1 << 6
"""Flush-to-zero for results, and denormals-are-zero for operands."""
_ARM_FLUSH_BITS = 1 << 24
_U32 = np.dtype(np.uint32)


def read_mode(f: Function) -> Val:
    if not f.target.is_x86:
        return Val(f, I64, 1, f.intrinsic("llvm.aarch64.get.fpcr", "i64"))
    cell = f.array(_U32, 1)
    f.intrinsic("llvm.x86.sse.stmxcsr", "void", str(cell))
    return cell[0].to(I64)


def write_mode(f: Function, mode: Val) -> None:
    if not f.target.is_x86:
        f.intrinsic("llvm.aarch64.set.fpcr", "void", str(mode))
        return
    cell = f.array(_U32, 1)
    cell[0] = mode.to(_U32)
    f.intrinsic("llvm.x86.sse.ldmxcsr", "void", str(cell))


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """On this thread, and on the pool's threads while they help it: they take on the mode of whoever leads a job."""
    change = _mode_changer()
    before = change(-1, _X86_FLUSH_BITS if current_target().is_x86 else _ARM_FLUSH_BITS)
    try:
        yield
    finally:
        change(0, before)


@cache
def _mode_changer() -> Callable[[int, int], int]:
    """(bits to keep, bits to set) -> the mode before."""
    f = Function(current_target(), 2)
    before = read_mode(f)
    write_mode(f, before & f.parameters[0] | f.parameters[1])
    f.leave(before)
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(load(f))
