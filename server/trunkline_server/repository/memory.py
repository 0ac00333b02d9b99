"""How much memory the weights may take, and handing freed memory back to the system."""

import contextlib
import ctypes
import gc
from collections.abc import Iterable
from pathlib import Path

import psutil

from trunkline_server.repository.model import ServedModel

_SHARE_FOR_WEIGHTS = 0.7
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def default_budget(limit_files: Iterable[Path] = _CONTAINER_LIMITS) -> int:
    limits = [psutil.virtual_memory().total]
    for path in limit_files:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(path.read_text()))
    return int(min(limits) * _SHARE_FOR_WEIGHTS)


def resident_bytes(models: Iterable[ServedModel]) -> int:
    """Counts a shared buffer once."""
    buffers: dict[str, int] = {}
    for model in models:
        for relative in model.family():
            buffers.update(relative.session.weight_usage())
    return sum(buffers.values())


def return_freed_memory() -> None:
    gc.collect()
    # glibc keeps freed blocks for reuse, which would leave the process as large as its largest load.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
