"""The policy's promises, on a simulated clock."""

import math
import random

import pytest

from tests.server.scheduler.simulation import ROW_BYTES, Model, Request, Simulation
from trunkline_server.scheduler import LevelPolicy, QueuePolicy
from trunkline_server.scheduler.admission import JOB_OVERHEAD_BYTES
from trunkline_server.scheduler.cost import BATCH_COST, CostModel
from trunkline_server.scheduler.flow import PATIENCE
from trunkline_server.scheduler.planner import FAIRNESS_SLACK, QUANTUM
from trunkline_server.scheduler.work import Profile


def stream(model, per_second, seconds, seed=0, **fields):
    rng, at, requests = random.Random(seed), 0.0, []
    while (at := at + rng.expovariate(per_second)) < seconds:
        requests.append(Request(model, at, **fields))
    return requests


def answered(requests):
    return [request for request in requests if request.outcome == "answered"]


@pytest.mark.parametrize("seed", range(150))
def test_invariants_hold_under_any_mix_of_work(seed):
    rng = random.Random(seed)
    models = [
        Model(
            10 ** rng.uniform(-6, -1.5),
            rng.choice([0, 1e-5, 0.01]),
            rng.random() < 0.7,
            Profile(max_threads=rng.choice([0, 0, 1]), max_rows=rng.choice([0, 0, 3])),
        )
        for _ in range(rng.randint(1, 5))
    ]
    requests = [
        Request(
            rng.choice(models),
            round(rng.uniform(0, 0.5), rng.choice([1, 6])),
            priority=rng.choice([1, 2, 5, rng.randint(1, 60)]),
            rows=rng.choice([1, 1, 2, 7, 90]),
            timeout=rng.choice([math.inf, math.inf, rng.uniform(0, 0.3)]),
            cancel_after=rng.choice([math.inf, math.inf, rng.uniform(0, 0.1)]),
            shape=rng.choice("aab"),
        )
        for _ in range(rng.randint(1, 80))
    ]
    limits = {"max_queued_seconds": rng.choice([0.05, 10]), "max_queued_bytes": rng.choice([60_000, 10**9])}
    simulation = Simulation(rng.choice([1, 2, 3, 16]), **limits).run(requests)

    for request in requests:
        assert request.outcome is not None
        assert request.latency <= min(request.timeout, request.cancel_after) + 1e-9
        assert len(set(request.rows_done)) == len(request.rows_done)
    assert all(sorted(request.rows_done) == list(range(request.rows)) for request in answered(requests))
    assert (simulation.admission.held_bytes, simulation.planner.flows, simulation.planner.batches) == (0, {}, {})
    for flow in (flow for model in models for flow in model.flows.values()):
        assert (flow.waiting_size, flow.timed_size, flow.held_bytes) == (0, 0, 0)


@pytest.mark.parametrize("same_model", [False, True])
def test_urgent_requests_do_not_wait_for_bulk_work(same_model):
    model = Model(0.01).warmed()
    bulk = stream(model if same_model else Model(0.5, batched=False).warmed(), 10, 3, priority=9, rows=40)
    urgent = [Request(model, 0.5 + 0.05 * index, priority=1) for index in range(40)]
    simulation = Simulation().run(bulk + urgent, until=3)
    assert [request.latency for request in urgent] == pytest.approx([0.005] * 40)
    assert simulation.preemptions == {9: 40 * (2 if same_model else 1)}  # rows that batch make a batch on each thread


def test_a_paused_batch_loses_no_work():
    slow, quick = Model(1.0, batched=False).warmed(), Model(0.02).warmed()
    bulk, urgent = Request(slow, 0, priority=9), Request(quick, 0.2, priority=1)
    Simulation().run([bulk, urgent])
    assert bulk.latency == pytest.approx(0.51)


@pytest.mark.parametrize("share", [0.05, 0.2])
def test_starved_levels_divide_the_guaranteed_share(share):
    model = Model(0.02).warmed()
    requests = [Request(model, 0, priority=priority, rows=2000) for priority in (9, 5, 1)]
    compute = Simulation(guaranteed_share=share, max_queued_seconds=99).run(requests, until=10).compute
    assert compute[model, 1] / 20 == pytest.approx(1 - share, abs=0.02)
    assert min(compute[model, 5], compute[model, 9]) / 20 > 0.35 * share


def test_models_of_a_level_share_time_equally_whatever_their_requests_cost_or_deadlines():
    heavy, light, timed = Model(30.0, batched=False), Model(0.002), Model(0.01)
    requests = [Request(heavy, 0), Request(light, 0, rows=9000), Request(timed, 0, rows=9000, timeout=100)]
    compute = Simulation().run(requests, until=6).compute
    assert [compute[model, 5] for model in (heavy, light, timed)] == pytest.approx([4] * 3, abs=4 * FAIRNESS_SLACK)


def test_a_stream_of_narrow_runs_does_not_shut_out_a_run_that_needs_every_thread():
    narrow = [Model(cost, batched=False).warmed() for cost in (0.0007, 0.00093)]
    stream = [Request(model, 0.0005 * index) for index in range(4000) for model in narrow]
    wide = Request(Model(0.1, batched=False).warmed(), 0.1003)
    Simulation(max_queued_seconds=99).run([wide, *stream], until=2)
    assert wide.outcome == "answered" and wide.latency < 0.3


def test_a_short_request_does_not_wait_out_a_long_run_of_its_own_level():
    long, short = Request(Model(10.0, batched=False), 0), Request(Model(0.004).warmed(), 1.0)
    Simulation().run([long, short])
    assert short.latency == pytest.approx(0.002)


def test_an_idle_model_cannot_save_up_its_share():
    early, late = Model(0.01), Model(0.01)
    simulation = Simulation().run([Request(early, 0, rows=9000), Request(late, 5, rows=9000)], until=6)
    assert simulation.compute[late, 5] == pytest.approx(1, abs=4 * QUANTUM)


@pytest.mark.parametrize("models", [1, 4])
def test_earliest_deadline_goes_first_within_and_between_models(models):
    pool = [Model(0.004, batched=False).warmed() for _ in range(models)]
    timeouts = [3.0, math.inf, 1.0, 2.0]
    requests = [Request(pool[index % models], 0, timeout=timeout) for index, timeout in enumerate(timeouts)]
    Simulation().run(requests)
    assert [request.timeout for request in sorted(requests, key=lambda request: request.ended)] == sorted(timeouts)


def test_requests_with_deadlines_do_not_starve_one_without():
    model = Model(0.2, batched=False).warmed()
    patient = Request(model, 1)
    Simulation().run([patient, *(Request(model, 0.05 * index, timeout=2) for index in range(1600))])
    assert patient.latency < PATIENCE + 1


def test_a_batch_takes_what_queued_while_the_engine_was_busy_and_never_waits():
    model = Model(0.002, fixed_cost=0.01).warmed()
    first, rest = Request(model, 0), [Request(model, 0.001 + index * 1e-4, shape="ab"[index % 2]) for index in range(8)]
    simulation = Simulation().run([first, *rest])
    assert first.started == 0
    assert [batch.rows for batch in simulation.batches] == [1, 4, 4]


def test_an_oversized_request_is_cut_to_the_budget_even_on_a_cold_model():
    model = Model(0.001)
    request = Request(model, 0, rows=5000)
    simulation = Simulation().run([request])
    assert request.outcome == "answered"
    assert max(model.cost(batch.rows) for batch in simulation.batches) == pytest.approx(BATCH_COST, rel=0.02)
    assert len(simulation.batches) < 30


def test_a_cancelled_request_stops_costing_compute():
    model = Model(0.01).warmed()
    simulation = Simulation().run([Request(model, 0, rows=1000, cancel_after=0.25)])
    assert simulation.compute[model, 5] == pytest.approx(0.5)


def test_a_batch_goes_on_for_the_mates_of_a_cancelled_request():
    model = Model(0.01).warmed()
    requests = [Request(model, 0, cancel_after=0.001), Request(model, 0)]
    simulation = Simulation(threads=1).run(requests)
    assert [request.outcome for request in requests] == ["cancelled", "answered"]
    assert len(simulation.batches) == 1


def test_small_runs_go_side_by_side_on_many_cores_and_a_large_one_takes_them_all():
    small = Model(0.002, batched=False).warmed()
    assert Simulation(threads=32).run([Request(small, 0) for _ in range(100)]).peak_running == 16
    (batch,) = Simulation(threads=32).run([Request(Model(2.0, batched=False).warmed(), 0)]).batches
    assert batch.threads == 32


@pytest.mark.parametrize(
    ("fixed_cost", "timeout", "threads"), [(0.001, math.inf, [1, 1]), (0.1, math.inf, [2]), (0.001, 0.05, [2])]
)
def test_a_queue_is_shared_out_among_threads_unless_fixed_cost_or_a_deadline_forbids(fixed_cost, timeout, threads):
    model = Model(0.008, fixed_cost).warmed()
    requests = [Request(model, 0, timeout=timeout), *(Request(model, 0) for _ in range(15))]
    simulation = Simulation().run(requests, until=0.001)
    assert [batch.threads for batch in simulation.batches] == threads


@pytest.mark.parametrize(("early", "latency"), [(0.007, 0.008), (0.001, 0.001 + 0.004)])
def test_a_request_takes_a_lone_free_thread_unless_waiting_for_both_ends_it_sooner(early, latency):
    model = Model(0.008).warmed()
    late = Request(model, 0.024 - early)
    simulation = Simulation().run([Request(model, 0, rows=2), Request(model, 0, rows=3), late])
    assert [(batch.rows, batch.threads) for batch in simulation.batches[:2]] == [(2, 1), (3, 1)]
    assert late.latency == pytest.approx(latency)


def test_only_runs_known_to_be_quick_go_inline():
    model = Model(2e-6, fixed_cost=2e-5)
    simulation = Simulation().run([Request(model, 0), Request(model, 1), Request(model, 2, rows=1000)])
    assert [batch.inline for batch in simulation.batches[:2]] == [False, True]
    assert all(model.cost(batch.rows) < 0.001 for batch in simulation.batches if batch.inline)


@pytest.mark.parametrize("timeout", [0.1, 0.3, 1.0, math.inf])
@pytest.mark.parametrize("batched", [True, False])
def test_useful_throughput_holds_at_three_times_capacity(timeout, batched):
    model = Model(0.008, fixed_cost=0.004, batched=batched).warmed()
    capacity = 2 / (model.cost(25) / 25 if batched else model.cost(1))
    requests = stream(model, 3 * capacity, 6, timeout=timeout)
    simulation = Simulation(max_queued_seconds=1.0).run(requests, until=6)
    assert len(answered(requests)) > 0.9 * 6 * capacity
    assert sum(request.outcome == "expired" for request in requests) < 0.02 * len(requests)
    assert simulation.peak_held_bytes < 1.2 * capacity * (ROW_BYTES + JOB_OVERHEAD_BYTES)


def test_overload_refuses_the_least_urgent_at_once_with_a_hint():
    model = Model(0.01).warmed()
    urgent, bulk = stream(model, 100, 4, priority=1), stream(model, 500, 4, seed=1, priority=9)
    Simulation(max_queued_seconds=0.5).run(urgent + bulk)
    assert answered(urgent) == urgent
    refused = [request for request in bulk if request.outcome == "work"]
    assert len(refused) + len(answered(bulk)) == len(bulk)
    assert len(refused) > len(bulk) / 2
    assert all(request.latency == 0 and request.retry_after > 0 for request in refused)


@pytest.mark.parametrize("batched", [True, False])
def test_a_size_that_was_never_measured_is_no_ground_for_refusals(batched):
    model = Model(1e-8, fixed_cost=2e-4, batched=batched)
    requests = [Request(model, at) for at in range(5)]
    requests += [Request(model, 5, rows=300_000), Request(model, 5, timeout=1), Request(model, 5.0001, timeout=1)]
    Simulation().run(requests)
    assert answered(requests) == requests


def test_one_flooded_model_does_not_shut_out_its_peers():
    flood, calm = stream(Model(0.01).warmed(), 1000, 2), stream(Model(0.01).warmed(), 10, 2, seed=1)
    Simulation(max_queued_seconds=0.5, max_queued_bytes=200_000).run(flood + calm)
    assert answered(calm) == calm


def test_full_memory_evicts_the_newest_of_the_least_urgent():
    model = Model(1.0, batched=False)
    queued = [Request(model, index * 0.001, priority=priority) for index, priority in enumerate([2, 9, 9, 5])]
    urgent, late = Request(model, 0.01, priority=1), Request(model, 0.02, priority=9)
    Simulation(max_queued_bytes=4 * (ROW_BYTES + JOB_OVERHEAD_BYTES)).run([*queued, urgent, late])
    outcomes = [request.outcome for request in (*queued, urgent, late)]
    assert outcomes == ["answered", "answered", "evicted", "answered", "answered", "bytes"]


def test_the_cost_model_finds_the_fixed_cost_and_shrugs_off_one_stall():
    cost, rng = CostModel(), random.Random(0)
    for _ in range(50):
        size = rng.randint(100, 5000)
        cost.observe(size, 0.003 + 1e-6 * size, 1)
    assert (cost.fixed, cost.rate) == pytest.approx((0.003, 1e-6), rel=0.05)
    cost.observe(2500, 5.0, 1)
    assert cost.estimate(2500) < 1.5 * 0.0055


@pytest.mark.parametrize(
    ("policy", "asked", "priority"),
    [
        (QueuePolicy(), 0, 5),
        (QueuePolicy(), 77, 77),
        (QueuePolicy(), 2**64 - 1, 1000),
        (QueuePolicy(default_priority=2, priority_levels=3), 3, 3),
        (QueuePolicy(default_priority=2, priority_levels=3), 4, 2),
    ],
)
def test_priority_of_a_request(policy, asked, priority):
    assert policy.priority_for(asked) == priority


@pytest.mark.parametrize(
    ("default", "override", "asked", "timeout"),
    [(0, True, 0, 0), (0, True, 3, 3), (2, True, 0, 2), (2, True, 1, 1), (2, True, 3, 2), (2, False, 1, 2)],
)
def test_timeout_of_a_request(default, override, asked, timeout):
    assert LevelPolicy(default, override).timeout_for(asked) == timeout
