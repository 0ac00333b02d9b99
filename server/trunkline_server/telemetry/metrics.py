"""The server's metrics: which models have counters, and the views of them."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from trunkline_server.telemetry import families
from trunkline_server.telemetry.gpus import gpu_families
from trunkline_server.telemetry.sharing import ModelId, Sharing, measure_sharing
from trunkline_server.telemetry.stats import SECONDS_BOUNDS, ModelStats, WeightUsage


class Metrics(Collector):
    """Holds every loaded model's counters. Any thread may call its methods."""

    CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self) -> None:
        self._models: dict[ModelId, ModelStats] = {}
        self._lock = threading.Lock()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def attach(self, name: str, version: str, weight_usage: WeightUsage, tags: Mapping[str, str]) -> ModelStats:
        """Return the counters for a newly loaded session: those of the session it replaces, if there is one."""
        with self._lock:
            stats = self._models.setdefault((name, version), ModelStats(name, version))
            stats.weight_usages.append(weight_usage)
            stats.tags = dict(tags)
            return stats

    def detach(self, stats: ModelStats, weight_usage: WeightUsage) -> None:
        """Forget a session, and with a model's last session its counters."""
        with self._lock:
            stats.weight_usages.remove(weight_usage)
            if not stats.weight_usages:
                del self._models[stats.name, stats.version]

    def models(self) -> list[ModelStats]:
        with self._lock:
            return [self._models[model] for model in sorted(self._models)]

    def sharing(self) -> Sharing:
        return measure_sharing(
            {
                (stats.name, stats.version): {
                    key: nbytes for usage in list(stats.weight_usages) for key, nbytes in usage().items()
                }
                for stats in self.models()
            }
        )

    def by_priority(self) -> dict[str, Any]:
        """Return cumulative counts by model and priority, ready for JSON. Rates come from comparing two calls."""
        levels = [
            {
                "model": stats.name,
                "version": stats.version,
                "priority": priority,
                "requests": level.latency.count,
                "queued": level.queued,
                "preemptions": level.preemptions,
                "refusals": sum(level.refusals.values()),
                "missed_deadlines": level.missed_deadlines,
                "latency_seconds": level.latency.sum,
                "latency_counts": list(level.latency.counts),
            }
            for stats in self.models()
            for priority, level in list(stats.levels.items())
        ]
        return {"latency_bounds": list(SECONDS_BOUNDS), "levels": levels}

    def collect(self) -> Iterator[Metric]:
        models = self.models()
        yield from families.model_families(models)
        yield from families.level_families(models)
        yield from families.memory_families(self.sharing())
        yield from families.host_families()
        yield from gpu_families()

    def render(self) -> bytes:
        return generate_latest(self.registry)
