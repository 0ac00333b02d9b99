"""Rounds of work that must follow one another, shared by threads within one kernel."""

import ctypes
from collections.abc import Iterator

import numpy as np

from trunkline.providers.cpu.jit import Pointer, Val
from trunkline.providers.cpu.kernel import Kernel

_SPINS_BEFORE_YIELDING = 1024
_YIELD = np.array([ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value])


def rounds_in_lockstep(
    f: Kernel, counters: Pointer, first: Val, stop: Val, own_block: Val, blocks: Val
) -> Iterator[tuple[Val, Val]]:
    """Emits the caller's body for each (round, block) that this thread wins, until all rounds before `stop` are done.

    `counters` starts as `blocks + 1` zeros: the blocks finished, then the rounds claimed of each block. A thread takes
    its own block first, whose data is in its cache, and then any that nobody has begun. So one thread can do it all,
    and one that waits holds no work. Rounds before `first` are left to earlier tiles, which have all been started.
    """
    spins, f.tiles_in_order = f.variable(0), True
    with f.while_(lambda: counters.atomic_load() < stop * blocks):
        current = counters.atomic_load() // blocks
        with f.when((current >= first) & (current < stop)), f.loop(own_block, own_block + blocks) as position:
            block = (position < blocks).select(position, position - blocks)
            claimed = counters + 1 + block
            with f.when(claimed.atomic_load().equals(current)), f.when(claimed.compare_and_swap(current, current + 1)):
                yield current, block
                counters.atomic("add", 1)
                spins.value = 0
        with f.when(counters.atomic_load() < (current + 1) * blocks):
            f.relax()
            spins.value += 1
            with f.when(spins.value > _SPINS_BEFORE_YIELDING):
                f.call(f.constants(_YIELD)[0])  # the thread that holds the last block may be waiting for this core
