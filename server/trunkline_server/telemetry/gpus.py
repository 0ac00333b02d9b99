"""Triton's GPU metrics, from NVIDIA's management library. Without the library or a driver there are none."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from prometheus_client import Metric

_GAUGES: tuple[tuple[str, str, Callable[[Any, Any], float]], ...] = (
    ("nv_gpu_utilization", "Busy fraction", lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100),
    ("nv_gpu_memory_total_bytes", "The GPU's memory", lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total),
    ("nv_gpu_memory_used_bytes", "Memory in use", lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used),
    ("nv_gpu_power_usage", "Power drawn, in watts", lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
    ("nv_gpu_power_limit", "In watts", lambda nvml, gpu: nvml.nvmlDeviceGetPowerManagementLimit(gpu) / 1000),
)


def gpu_families() -> Iterator[Metric]:
    nvml, gpus = _gpus()
    for name, text, read in _GAUGES if gpus else ():
        family = Metric(name, text, "gauge")
        for uuid, gpu in gpus.items():
            with contextlib.suppress(nvml.NVMLError):  # not every GPU reports everything
                family.add_sample(name, {"gpu_uuid": uuid}, read(nvml, gpu))
        yield family


@cache
def _gpus() -> tuple[Any, dict[str, Any]]:
    try:
        import pynvml
    except ImportError:
        return None, {}
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return pynvml, {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
    except pynvml.NVMLError:
        return None, {}
