"""A model's counters. They are plain numbers with one writer, the event loop, so counting takes no lock."""

import time
from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

SECONDS_BOUNDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0),
)
SIZE_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096, 16384)
FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
REFUSAL_CAUSES = ("work", "bytes", "queue_size", "deadline", "evicted")

# Callers choose priorities and batch sizes, so the number of entries that they can create is capped.
MAX_PRIORITY_LABELS = 16
MAX_BATCH_SIZES = 256

WeightUsage = Callable[[], Mapping[Hashable, int]]


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, *values: float) -> None:
        counts, bounds = self.counts, self.bounds
        for value in values:
            counts[bisect_left(bounds, value)] += 1
        self.sum += sum(values)

    @property
    def count(self) -> int:
        return sum(self.counts)

    def buckets(self) -> list[tuple[str, float]]:
        """Return cumulative counts by upper bound, as Prometheus has them."""
        return list(zip([*(str(float(bound)) for bound in self.bounds), "+Inf"], accumulate(self.counts)))


@dataclass(slots=True)
class LevelStats:
    """What happened to one model's requests of one priority."""

    latency: Histogram = field(default_factory=lambda: Histogram(SECONDS_BOUNDS))
    queue_time: Histogram = field(default_factory=lambda: Histogram(SECONDS_BOUNDS))
    batch_rows: Histogram = field(default_factory=lambda: Histogram(SIZE_BOUNDS))
    refusals: dict[str, int] = field(default_factory=lambda: dict.fromkeys(REFUSAL_CAUSES, 0))
    preemptions: int = 0
    missed_deadlines: int = 0
    queued: int = 0
    thread_seconds: float = 0.0


@dataclass(slots=True)
class Phases:
    """Seconds spent merging inputs, in the engine, and handing out outputs, over `count` events."""

    count: int = 0
    merge: float = 0.0
    infer: float = 0.0
    split: float = 0.0

    def add(self, other: "Phases", times: int = 1) -> None:
        self.count += times
        self.merge += times * other.merge
        self.infer += times * other.infer
        self.split += times * other.split

    def durations(self) -> dict[str, dict[str, int]]:
        return {
            "compute_input": _duration(self.count, self.merge),
            "compute_infer": _duration(self.count, self.infer),
            "compute_output": _duration(self.count, self.split),
        }


@dataclass(slots=True, eq=False)
class ModelStats:
    """The counters of one version of a model. They outlive its reloads."""

    name: str
    version: str
    tags: dict[str, str] = field(default_factory=dict)
    weight_usages: list[WeightUsage] = field(default_factory=list)
    """One for each loaded session: two while a reload overlaps."""
    load_seconds: float = 0.0
    unbatched_because: str = ""
    """Empty if the model's requests are merged."""
    batching_declined: bool = False

    levels: dict[str, LevelStats] = field(default_factory=dict)
    failures: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FAILURE_REASONS, 0))
    failure_seconds: float = 0.0
    rows: int = 0
    executions: int = 0
    last_inference: float = 0.0
    compute: Phases = field(default_factory=Phases)
    """Summed over successful requests, as in Triton: every request is charged its whole batch."""
    by_batch_size: dict[int, Phases] = field(default_factory=dict)

    def level(self, priority: int) -> LevelStats:
        label = str(priority)
        if label not in self.levels and len(self.levels) >= MAX_PRIORITY_LABELS:
            label = "other"
        if label not in self.levels:
            self.levels[label] = LevelStats()
        return self.levels[label]

    def count_failure(self, reason: str = "OTHER", seconds: float = 0.0) -> None:
        self.failures[reason] += 1
        self.failure_seconds += seconds

    def count_execution(self, rows: int, phases: Phases) -> None:
        self.executions += 1
        self.last_inference = time.time()
        if rows not in self.by_batch_size:
            if len(self.by_batch_size) >= MAX_BATCH_SIZES:
                return
            self.by_batch_size[rows] = Phases()
        self.by_batch_size[rows].add(phases)

    def total(self, measure: Callable[[LevelStats], float]) -> float:
        return sum(measure(level) for level in list(self.levels.values()))

    @property
    def successes(self) -> int:
        return self.compute.count

    def statistics(self) -> dict[str, Any]:
        """Return this model's entry in the statistics extension, with every field that perf_analyzer reads."""
        return {
            "name": self.name,
            "version": self.version,
            "last_inference": int(self.last_inference * 1000),
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": {
                "success": _duration(self.successes, self.total(lambda level: level.latency.sum)),
                "fail": _duration(sum(self.failures.values()), self.failure_seconds),
                "queue": _duration(self.successes, self.total(lambda level: level.queue_time.sum)),
                **self.compute.durations(),
                "cache_hit": _duration(0, 0.0),
                "cache_miss": _duration(0, 0.0),
            },
            "batch_stats": [
                {"batch_size": rows, **phases.durations()} for rows, phases in sorted(self.by_batch_size.items())
            ],
            "memory_usage": [],
            "response_stats": {},
        }


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": int(seconds * 1e9)}
