"""How much memory the weights may take, and handing freed memory back to the system."""

import asyncio
import ctypes
import gc
import os
import time
from collections.abc import Iterable

from trunkline.ops import limits
from trunkline.providers.cpu.pool import POOL
from trunkline_server.repository.model import ServedModel
from trunkline_server.settings import memory_limit
from trunkline_server.telemetry import Metrics

_SHARE_FOR_WEIGHTS = 0.7
_SHARE_FOR_A_TENSOR = 0.2
_MALLOC_OPTIONS = (("MALLOC_MMAP_THRESHOLD_", -3, 8 << 20), ("MALLOC_TRIM_THRESHOLD_", -1, 32 << 20))
"""Blocks under the first size come from a heap, which keeps up to the second when they are freed."""
_IDLE_SECONDS = 5.0


def default_budget() -> int:
    return int(memory_limit() * _SHARE_FOR_WEIGHTS)


def fit_tensor_limit() -> None:
    """Past a container's limit no allocation fails: the process is killed. So a request must be refused sooner."""
    if "TRUNKLINE_MAX_TENSOR_BYTES" not in os.environ:
        limits.MAX_TENSOR_BYTES = min(limits.MAX_TENSOR_BYTES, int(memory_limit() * _SHARE_FOR_A_TENSOR))


def resident_bytes(models: Iterable[ServedModel]) -> int:
    """Counts a shared buffer once."""
    buffers: dict[str, int] = {}
    for model in models:
        for relative in model.family():
            buffers.update(relative.session.weight_usage())
    return sum(buffers.values())


async def keep_request_memory(metrics: Metrics) -> None:
    """Keep what requests free for as long as they go on coming. This runs until it is cancelled.

    Left to itself, glibc returns a large request's buffers to the system, and the next request faults them in.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        for variable, option, nbytes in _MALLOC_OPTIONS:
            if variable not in os.environ:
                set_option(option, nbytes)
    trimmed = 0.0
    while True:
        await asyncio.sleep(_IDLE_SECONDS)
        last_run = max((stats.last_inference for stats in metrics.models()), default=0.0)
        if trimmed < last_run < time.time() - _IDLE_SECONDS:
            trimmed = last_run
            await asyncio.to_thread(_trim_heaps)


def return_freed_memory() -> None:
    gc.collect()
    POOL.release_idle_memory()  # its buffers may have the size of a model that is gone
    _trim_heaps()


def _trim_heaps() -> None:
    """glibc keeps freed blocks for reuse, which would leave the process as large as its largest load or burst."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
