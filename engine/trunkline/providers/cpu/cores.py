"""How many threads this process can keep busy."""

import math
import os
from functools import cache
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


@cache
def default_thread_count() -> int:
    """The physical cores, within the affinity mask and the container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(Path(siblings.format(cpu))) or str(cpu) for cpu in os.sched_getaffinity(0)}
    return max(1, min(len(cores), quota_cores(_CGROUP) or len(cores)))


def quota_cores(cgroup: Path) -> int | None:
    version_1 = f"{_read(cgroup / 'cpu/cpu.cfs_quota_us')} {_read(cgroup / 'cpu/cpu.cfs_period_us')}"
    quota, _, period = (_read(cgroup / "cpu.max") or version_1).partition(" ")
    # Rounded down: a thread beyond the quota gets the whole process throttled.
    return max(1, math.floor(int(quota) / int(period))) if quota.isdigit() else None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
