import json

from google.protobuf import json_format
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2

from trunkline_server.telemetry import Metrics
from trunkline_server.telemetry.stats import MAX_BATCH_SIZES, MAX_PRIORITY_LABELS, Phases


def scrape(metrics):
    families = text_string_to_metric_families(metrics.render().decode())
    return [sample for family in families for sample in family.samples]


def value(samples, name, **labels):
    (found,) = (s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
    return found


def busy_model(metrics):
    stats = metrics.attach("m", "1", dict, {})
    phases = Phases(merge=0.25, infer=0.5, split=0.125)
    stats.count_execution(3, phases)
    stats.rows += 3
    for seconds in (0.001, 2.0):
        stats.compute.add(phases)
        stats.level(1).latency.observe(seconds)
    stats.count_failure("REJECTED")
    return stats


def test_counters_have_tritons_exact_names_and_units():
    busy_model(metrics := Metrics())
    samples = scrape(metrics)
    expected = {
        "request_success": 2,
        "count": 3,
        "exec_count": 1,
        "request_duration_us": 2_001_000,
        "queue_duration_us": 0,
        "compute_input_duration_us": 500_000,
        "compute_infer_duration_us": 1_000_000,
        "compute_output_duration_us": 250_000,
        "pending_request_count": 0,
    }
    assert {
        name: round(value(samples, f"nv_inference_{name}", model="m", version="1")) for name in expected
    } == expected
    failures = {s.labels["reason"]: s.value for s in samples if s.name == "nv_inference_request_failure"}
    assert failures == {"REJECTED": 1, "CANCELED": 0, "BACKEND": 0, "OTHER": 0}


def test_histogram_buckets_are_cumulative_and_include_their_bound():
    busy_model(metrics := Metrics())
    samples = scrape(metrics)
    name = "trunkline_request_duration_seconds"
    counts = [value(samples, f"{name}_bucket", priority="1", le=le) for le in ("0.0005", "0.001", "1.0", "2.5", "+Inf")]
    assert counts == [0, 1, 1, 2, 2]
    assert value(samples, f"{name}_count") == 2
    (level,) = json.loads(json.dumps(metrics.by_priority()))["levels"]
    assert level["requests"] == sum(level["latency_counts"]) == 2


def test_statistics_fit_tritons_message():
    message = json_format.ParseDict(busy_model(Metrics()).statistics(), service_pb2.ModelStatistics())
    assert message.inference_stats.compute_infer.ns == 10**9
    assert (message.inference_stats.fail.count, message.batch_stats[0].batch_size) == (1, 3)


def test_hostile_names_and_tags_stay_text():
    name = 'a"} 1\nnv_inference_count{model="b\\'
    (metrics := Metrics()).attach(name, "1", dict, {"team name": 'x"\n', "__name__": "y"})
    (sample,) = (s for s in scrape(metrics) if s.name == "nv_inference_count")
    assert sample.labels == {"model": name, "version": "1", "_team_name": 'x"\n', "_name__": "y"}


def test_callers_cannot_create_unbounded_series():
    stats = Metrics().attach("m", "1", dict, {})
    for number in range(1, 1000):
        stats.level(number).preemptions += 1
        stats.count_execution(number, Phases())
    assert (len(stats.levels), len(stats.by_batch_size)) == (MAX_PRIORITY_LABELS + 1, MAX_BATCH_SIZES)
    assert stats.total(lambda level: level.preemptions) == stats.executions == 999


def test_shared_weights_are_counted_once():
    metrics = Metrics()
    usages = {"a": {"trunk": 900, "pair": 40, "a": 1}, "b": {"trunk": 900, "pair": 40}, "c": {"trunk": 900, "c": 5}}
    for name, usage in usages.items():
        metrics.attach(name, "1", usage.copy, {})
    sharing = metrics.sharing()
    assert (sharing.logical_bytes, sharing.resident_bytes) == (2786, 946)
    first = sharing.models[0]
    assert (first.logical_bytes, first.resident_bytes, first.exclusive_bytes) == (941, 321, 1)
    assert first.shares_with == {("b", "1"): 940, ("c", "1"): 900}
    assert value(scrape(metrics), "trunkline_model_shared_bytes", model="c", peer="a") == 900
