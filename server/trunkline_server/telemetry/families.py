"""The Prometheus metric families, as tables of name, help text and how to read the value."""

import re
from collections.abc import Callable, Iterator, Sequence

import psutil
from prometheus_client import Metric

from trunkline_server.telemetry.sharing import ModelMemory, Sharing
from trunkline_server.telemetry.stats import Histogram, LevelStats, ModelStats

# Triton's counters have no `_total` suffix. The client library would add one to a family typed "counter".
TRITON_COUNTER = "unknown"
PEERS_LISTED = 3
LONGEST_REASON = 300
_US = 1e6

_BY_MODEL: tuple[tuple[str, str, str, Callable[[ModelStats], float]], ...] = (
    ("nv_inference_request_success", TRITON_COUNTER, "Requests answered", lambda m: m.successes),
    ("nv_inference_count", TRITON_COUNTER, "Rows of the requests answered", lambda m: m.rows),
    ("nv_inference_exec_count", TRITON_COUNTER, "Batches run", lambda m: m.executions),
    (
        "nv_inference_request_duration_us",
        TRITON_COUNTER,
        "Time from admission to answer, summed over requests",
        lambda m: m.total(lambda level: level.latency.sum) * _US,
    ),
    (
        "nv_inference_queue_duration_us",
        TRITON_COUNTER,
        "Time queued, summed over requests",
        lambda m: m.total(lambda level: level.queue_time.sum) * _US,
    ),
    (
        "nv_inference_compute_input_duration_us",
        TRITON_COUNTER,
        "Time merging inputs, summed over requests",
        lambda m: m.compute.merge * _US,
    ),
    (
        "nv_inference_compute_infer_duration_us",
        TRITON_COUNTER,
        "Time in the engine, summed over requests",
        lambda m: m.compute.infer * _US,
    ),
    (
        "nv_inference_compute_output_duration_us",
        TRITON_COUNTER,
        "Time splitting outputs, summed over requests",
        lambda m: m.compute.split * _US,
    ),
    (
        "nv_inference_pending_request_count",
        "gauge",
        "Requests that have not started",
        lambda m: m.total(lambda level: level.queued),
    ),
    ("nv_model_load_duration_secs", "gauge", "Time that the last load took", lambda m: m.load_seconds),
    ("trunkline_model_batched", "gauge", "1 if the model's requests are merged", lambda m: not m.unbatched_because),
    (
        "trunkline_model_batching_declined",
        "gauge",
        "1 if the configuration asks for batching that could change answers",
        lambda m: m.batching_declined,
    ),
)

_BY_LEVEL: tuple[tuple[str, str, str, Callable[[LevelStats], float]], ...] = (
    ("trunkline_queued_requests", "gauge", "Requests that have not started", lambda s: s.queued),
    ("trunkline_preemptions", "counter", "Times that a running batch was paused", lambda s: s.preemptions),
    ("trunkline_missed_deadlines", "counter", "Accepted requests that timed out", lambda s: s.missed_deadlines),
    ("trunkline_compute_thread_seconds", "counter", "Running time times threads", lambda s: s.thread_seconds),
)

_HISTOGRAMS: tuple[tuple[str, str, Callable[[LevelStats], Histogram]], ...] = (
    ("trunkline_request_duration_seconds", "Time from admission to answer", lambda s: s.latency),
    ("trunkline_queue_duration_seconds", "Time from admission to the start of compute", lambda s: s.queue_time),
    ("trunkline_batch_rows", "Rows in a batch", lambda s: s.batch_rows),
)

_MEMORY: tuple[tuple[str, str, Callable[[ModelMemory], int]], ...] = (
    ("trunkline_model_logical_bytes", "Weights that the model would hold alone", lambda m: m.logical_bytes),
    ("trunkline_model_resident_bytes", "The model's equal part of the weights it uses", lambda m: m.resident_bytes),
    ("trunkline_model_exclusive_bytes", "Weights that no other model uses", lambda m: m.exclusive_bytes),
)


def model_families(models: Sequence[ModelStats]) -> Iterator[Metric]:
    labelled = [(_labels(model), model) for model in models]
    for name, kind, text, read in _BY_MODEL:
        yield _family(name, kind, text, [(labels, read(model)) for labels, model in labelled])
    failures = [
        (labels | {"reason": reason}, count) for labels, model in labelled for reason, count in model.failures.items()
    ]
    yield _family("nv_inference_request_failure", TRITON_COUNTER, "Requests that failed", failures)
    reasons = [
        (labels | {"reason": model.unbatched_because[:LONGEST_REASON]}, 1)
        for labels, model in labelled
        if model.unbatched_because
    ]
    yield _family("trunkline_model_unbatched_info", "gauge", "Why the model's requests are not merged", reasons)


def level_families(models: Sequence[ModelStats]) -> Iterator[Metric]:
    levels = [
        (_labels(model) | {"priority": priority}, level)
        for model in models
        for priority, level in list(model.levels.items())
    ]
    for name, kind, text, read in _BY_LEVEL:
        yield _family(name, kind, text, [(labels, read(level)) for labels, level in levels])
    refusals = [(labels | {"cause": cause}, n) for labels, level in levels for cause, n in level.refusals.items()]
    yield _family("trunkline_refusals", "counter", "Requests shed by admission control", refusals)
    for name, text, pick in _HISTOGRAMS:
        yield _histogram_family(name, text, [(labels, pick(level)) for labels, level in levels])


def memory_families(sharing: Sharing) -> Iterator[Metric]:
    models = [({"model": memory.name, "version": memory.version}, memory) for memory in sharing.models]
    for name, text, read in _MEMORY:
        yield _family(name, "gauge", text, [(labels, read(memory)) for labels, memory in models])
    # A series for every pair would grow with the square of a family's size.
    peers = [
        (labels | {"peer": peer, "peer_version": version}, nbytes)
        for labels, memory in models
        for (peer, version), nbytes in memory.shares_with.most_common(PEERS_LISTED)
    ]
    yield _family("trunkline_model_shared_bytes", "gauge", "Weights in common with the closest peers", peers)
    yield _gauge("trunkline_weights_logical_bytes", "Weights of all models, were none shared", sharing.logical_bytes)
    yield _gauge("trunkline_weights_resident_bytes", "Weights held", sharing.resident_bytes)


def host_families() -> Iterator[Metric]:
    memory = psutil.virtual_memory()
    yield _gauge("nv_cpu_utilization", "Busy fraction of the host's cores since the last scrape", _busy_fraction())
    yield _gauge("nv_cpu_memory_total_bytes", "The host's memory", memory.total)
    yield _gauge("nv_cpu_memory_used_bytes", "The host's memory in use", memory.total - memory.available)


def _busy_fraction() -> float:
    return psutil.cpu_percent() / 100


def _labels(model: ModelStats) -> dict[str, str]:
    tags = {"_" + re.sub(r"\W", "_", key, flags=re.ASCII).lstrip("_"): value for key, value in model.tags.items()}
    return {"model": model.name, "version": model.version, **tags}


def _gauge(name: str, text: str, value: float) -> Metric:
    return _family(name, "gauge", text, [({}, value)])


def _family(name: str, kind: str, text: str, samples: Sequence[tuple[dict[str, str], float]]) -> Metric:
    family = Metric(name, text, kind)
    for labels, value in samples:
        family.add_sample(f"{name}_total" if kind == "counter" else name, labels, value)
    return family


def _histogram_family(name: str, text: str, histograms: Sequence[tuple[dict[str, str], Histogram]]) -> Metric:
    family = Metric(name, text, "histogram")
    for labels, histogram in histograms:
        buckets = histogram.buckets()
        for bound, count in buckets:
            family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
        family.add_sample(f"{name}_count", labels, buckets[-1][1])
        family.add_sample(f"{name}_sum", labels, histogram.sum)
    return family
