"""The workers' metrics and statistics, added up into those of one server."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias

from prometheus_client import Metric

Series: TypeAlias = tuple[str, tuple[tuple[str, str], ...]]

# Other gauges describe a model or the host, which all workers see alike.
_ADDITIVE_GAUGES = {
    "nv_inference_pending_request_count",
    "trunkline_queued_requests",
    "process_open_fds",
    "process_resident_memory_bytes",
    "process_virtual_memory_bytes",
}


def counted(families: Iterable[Metric]) -> Counter[Series]:
    """The values that only grow. Those of a dead worker stay in the totals, or they would read as a reset."""
    counters = (sample for family in families if family.type != "gauge" for sample in family.samples)
    return Counter({_series(sample): sample.value for sample in counters})


def add_metrics(reports: Iterable[list[Metric]], departed: Counter[Series]) -> list[Metric]:
    totals: dict[str, Metric] = {}
    values: defaultdict[str, defaultdict[Series, list[float]]] = defaultdict(lambda: defaultdict(list))
    for family in (family for report in reports for family in report):
        totals.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            values[family.name][_series(sample)].append(sample.value)
    for name, total in totals.items():
        combine = max if total.type == "gauge" and name not in _ADDITIVE_GAUGES else sum
        for series, each in values[name].items():
            total.add_sample(series[0], dict(series[1]), combine(each) + departed[series])
    return list(totals.values())


def _series(sample: Any) -> Series:
    return sample.name, tuple(sample.labels.items())


def add_statistics(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Entries of the statistics extension for one model, or matching parts of them."""
    total: dict[str, Any] = {}
    for key, first in (entries[0] if entries else {}).items():
        values = [entry[key] for entry in entries]
        if key == "batch_stats":
            batches = [batch for each in values for batch in each]
            sizes = sorted({batch["batch_size"] for batch in batches})
            total[key] = [add_statistics([batch for batch in batches if batch["batch_size"] == size]) for size in sizes]
        elif isinstance(first, dict):
            total[key] = add_statistics(values)
        elif isinstance(first, int):
            total[key] = max(values) if key in ("last_inference", "batch_size") else sum(values)
        else:
            total[key] = first
    return total
