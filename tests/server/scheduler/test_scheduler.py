"""The scheduler on a real event loop and threads, over a scripted session whose runs the test holds and releases."""

import asyncio
import functools
import gc
import logging
import random
import threading
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
import uvloop

import trunkline as rt
from trunkline.errors import InvalidArgument, Terminated
from trunkline.session.batching import Batching, Padding
from trunkline_server.errors import DeadlineExceeded, InvalidRequest, Overloaded, ServerError
from trunkline_server.scheduler import LevelPolicy, QueuePolicy, Scheduler, SchedulerLimits, core, cost
from trunkline_server.scheduler.planner import Planner
from trunkline_server.telemetry import Metrics

ROWS_APART = Batching(True)
UNDECIDED = Batching(False, "no rule for Mystery")
MIXING = Batching(False, "Softmax over axis 0", rows_mix=True)
PADDED = Batching(True, padding=Padding("mask", ("x", "mask"), ("double",), free=True))


class Options:
    terminate = paused = False
    threads = 0

    def pause(self):
        self.paused = True

    def resume(self):
        self.paused = False


class Scripted:
    def __init__(self, proof=ROWS_APART, held=False, obeys=True):
        self.proof, self.obeys = proof, obeys
        self.feeds, self.options, self.threads = [], [], []
        self.released = threading.Event()
        if not held:
            self.released.set()

    def run(self, names, feed, options):
        self.threads.append(threading.current_thread())
        self.options.append(options)
        self.feeds.append(feed)
        while options.paused or not self.released.is_set():
            if options.terminate and self.obeys:
                raise Terminated("terminated")
            time.sleep(0.001)
        x = feed["x"]
        if (x < 0).any():
            raise InvalidArgument("index out of range")
        outputs = {"double": x * 2, "sum": x.sum(axis=1), "total": x.sum(), "maps": [{"a": row[0]} for row in x]}
        return [outputs[name] for name in names]

    def batching(self, output_names=None):
        return self.proof

    def weight_usage(self):
        return {}


@pytest.fixture(autouse=True)
def observable_options(monkeypatch):
    monkeypatch.setattr(rt, "RunOptions", Options)


def on_loop(test):
    return functools.wraps(test)(lambda *args, **kwargs: uvloop.run(asyncio.wait_for(test(*args, **kwargs), 60)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def serve(session, policy=None, **limits):
    scheduler = Scheduler(Metrics(), SchedulerLimits(threads=1, **limits))
    return scheduler, scheduler.register("m", "1", session, policy)


def rows(*values):
    return {"x": np.array(values, np.float32).reshape(len(values), 1)}


@on_loop
async def test_one_turn_of_the_loop_is_one_batch_and_each_caller_gets_its_rows():
    scheduler, lane = serve(session := Scripted())
    first, second = await asyncio.gather(
        scheduler.submit(lane, rows(1, 2), ["sum", "maps"]), scheduler.submit(lane, rows(3), ["sum", "maps"])
    )
    assert (first[0].tolist(), first[1]) == ([1, 2], [{"a": 1}, {"a": 2}])
    assert (second[0].tolist(), second[1]) == ([3], [{"a": 3}])
    assert len(session.feeds) == 1
    statistics = lane.stats.statistics()
    assert (statistics["inference_count"], statistics["execution_count"]) == (3, 1)
    assert statistics["inference_stats"]["success"]["count"] == 2


@pytest.mark.parametrize(
    ("other", "outputs"),
    [
        ({"x": np.ones((1, 2), np.float32)}, ["sum"]),
        ({"x": np.ones((1, 1), np.float64)}, ["sum"]),
        ({"x": np.ones((0, 1), np.float32)}, ["sum"]),
        (rows(1) | {"bias": np.ones(3)}, ["sum"]),
        (rows(1) | {"bias": np.ones(())}, ["sum"]),
        (rows(1), ["double"]),
    ],
)
@on_loop
async def test_unlike_requests_do_not_merge(other, outputs):
    scheduler, lane = serve(session := Scripted())
    await asyncio.gather(scheduler.submit(lane, rows(1), ["sum"]), scheduler.submit(lane, other, outputs))
    assert len(session.feeds) == 2


@pytest.mark.parametrize(
    ("proof", "policy", "runs", "warned"),
    [
        (ROWS_APART, QueuePolicy(batching_requested=True), 1, False),
        (ROWS_APART, QueuePolicy(batching="off"), 2, False),
        (ROWS_APART, QueuePolicy(max_batch_rows=1), 2, False),
        (UNDECIDED, QueuePolicy(), 2, False),
        (UNDECIDED, QueuePolicy(batching_requested=True), 2, True),
        (UNDECIDED, QueuePolicy(batching="vouch"), 1, False),
        (MIXING, QueuePolicy(batching="vouch"), 2, True),
    ],
)
@on_loop
async def test_batching_needs_a_proof_or_an_operators_word(proof, policy, runs, warned, caplog):
    with caplog.at_level(logging.WARNING):
        scheduler, lane = serve(session := Scripted(proof), policy)
    await asyncio.gather(*(scheduler.submit(lane, rows(1), ["sum"]) for _ in range(2)))
    assert len(session.feeds) == runs
    assert (lane.stats.batching_declined, bool(caplog.records)) == (warned, warned)
    assert lane.batched or proof.reason in lane.batching_reason


@on_loop
async def test_a_wrong_vouch_that_shows_in_the_shapes_still_gives_right_answers():
    scheduler, lane = serve(Scripted(UNDECIDED), QueuePolicy(batching="vouch"))
    answers = await asyncio.gather(*(scheduler.submit(lane, rows(n, n), ["total"]) for n in (1, 2)))
    assert answers == [[2], [4]]


@pytest.mark.parametrize(
    ("mask", "packing", "runs"),
    [([1, 1], True, 1), ([0, 1], True, 1), ([0, 0], True, 2), ([1, 2], True, 2), ([1, 1], False, 2)],
)
@on_loop
async def test_lengths_merge_only_under_a_proper_mask(mask, packing, runs):
    scheduler, lane = serve(session := Scripted(PADDED), QueuePolicy(packing=packing))
    short = scheduler.submit(lane, {"x": np.array([[1, 2]]), "mask": np.array([mask])}, ["double", "sum"])
    long = scheduler.submit(lane, {"x": np.array([[3, 4, 5]]), "mask": np.array([[1, 1, 1]])}, ["double", "sum"])
    assert [output.tolist() for output in await short] == [[[2, 4]], [3]]
    assert [output.tolist() for output in await long] == [[[6, 8, 10]], [12]]
    assert len(session.feeds) == runs


@pytest.mark.parametrize(("free", "lengths"), [(True, [40]), (False, [40, 10])])
@on_loop
async def test_padding_that_the_engine_would_compute_is_kept_small(free, lengths):
    scheduler, lane = serve(session := Scripted(Batching(True, padding=Padding("mask", ("x", "mask"), (), free))))
    feeds = [dict.fromkeys(("x", "mask"), np.ones((1, length))) for length in (40, 10, 38, 9)]
    await asyncio.gather(*(scheduler.submit(lane, feed, ["sum"]) for feed in feeds))
    assert [feed["x"].shape[1] for feed in session.feeds] == lengths


@pytest.mark.parametrize(("proof", "cut"), [(ROWS_APART, True), (MIXING, False)])
@on_loop
async def test_a_large_request_is_cut_only_if_rows_are_independent(proof, cut):
    scheduler, lane = serve(session := Scripted(proof))
    values = list(range(20_000))
    total, maps = await scheduler.submit(lane, rows(*values), ["sum", "maps"])
    assert total.tolist() == [entry["a"] for entry in maps] == values
    assert (len(session.feeds) > 1) == cut
    assert (lane.stats.successes, lane.stats.rows) == (1, 20_000)


@on_loop
async def test_a_request_that_fails_in_a_batch_fails_alone():
    scheduler, lane = serve(session := Scripted())
    futures = [scheduler.submit(lane, rows(-1 if n == 11 else n), ["sum"]) for n in range(32)]
    answers = await asyncio.gather(*futures, return_exceptions=True)
    error = answers.pop(11)
    assert (type(error), str(error)) == (InvalidRequest, "index out of range")
    assert [answer[0].item() for answer in answers] == [n for n in range(32) if n != 11]
    assert len(session.feeds) == 11
    assert lane.stats.failures["OTHER"] == 1


@on_loop
async def test_an_unexpected_error_is_an_answer_too():
    scheduler, lane = serve(Scripted())
    with pytest.raises(ServerError, match="KeyError"):
        await scheduler.submit(lane, rows(1), ["absent"])
    assert (await scheduler.submit(lane, rows(1), ["sum"]))[0].tolist() == [1]


@on_loop
async def test_urgent_work_pauses_bulk_work_which_then_resumes():
    scheduler, bulk_lane = serve(bulk := Scripted(held=True), guaranteed_share=0)
    urgent_lane = scheduler.register("u", "1", urgent := Scripted(held=True))
    slow = scheduler.submit(bulk_lane, rows(1), ["sum"], priority=9)
    await until(lambda: bulk.feeds)
    quick = scheduler.submit(urgent_lane, rows(2), ["sum"], priority=1)
    await until(lambda: urgent.feeds)
    assert bulk.options[0].paused
    bulk.released.set()
    urgent.released.set()
    assert [answer[0].item() for answer in await asyncio.gather(slow, quick)] == [1, 2]
    assert (len(bulk.feeds), bulk_lane.stats.levels["9"].preemptions) == (1, 1)


@on_loop
async def test_deadlines_fire_while_running_and_while_queued():
    scheduler, lane = serve(session := Scripted(MIXING, held=True))
    running = scheduler.submit(lane, rows(1), ["sum"], priority=1, timeout=0.3)
    await asyncio.sleep(0)
    queued = scheduler.submit(lane, rows(2), ["sum"], priority=1, deadline=time.monotonic() + 0.01)
    for future in (queued, running):
        with pytest.raises(DeadlineExceeded):
            await future
    await scheduler.close()
    assert [options.terminate for options in session.options] == [True]
    assert (lane.stats.levels["1"].missed_deadlines, lane.stats.levels["1"].queued) == (2, 0)


@on_loop
async def test_a_delayed_request_goes_behind_the_others_and_is_answered():
    policy = QueuePolicy(default_level=LevelPolicy(delay_on_timeout=True))
    scheduler, lane = serve(session := Scripted(MIXING, held=True), policy)
    futures = [scheduler.submit(lane, rows(0), ["sum"])]
    await until(lambda: session.feeds)
    futures += [scheduler.submit(lane, rows(n), ["sum"], timeout=timeout) for n, timeout in ((1, 0.001), (2, 30))]
    await asyncio.sleep(0.02)
    session.released.set()
    await asyncio.gather(*futures)
    assert [feed["x"].item() for feed in session.feeds] == [0, 2, 1]


@on_loop
async def test_a_batch_stops_only_when_all_its_callers_have_left():
    scheduler, lane = serve(session := Scripted(held=True))

    async def caller(n):
        return await scheduler.submit(lane, rows(n), ["sum"])

    first, second = asyncio.create_task(caller(1)), asyncio.create_task(caller(2))
    await until(lambda: session.feeds)
    first.cancel()
    assert not session.options[0].terminate
    second.cancel()
    assert session.options[0].terminate
    await scheduler.close()
    assert lane.stats.failures["CANCELED"] == 2


@on_loop
async def test_refusals_come_at_once_and_evictions_reach_their_callers():
    policy = QueuePolicy(levels={7: LevelPolicy(max_queue_size=1)})
    scheduler, lane = serve(session := Scripted(held=True), policy, max_queued_bytes=10_000)
    kept = scheduler.submit(lane, rows(1), ["sum"], priority=7)
    refused = scheduler.submit(lane, rows(1), ["sum"], priority=7)
    evicted = scheduler.submit(lane, rows(1), ["sum"], priority=9)
    await asyncio.sleep(0)
    with pytest.raises(Overloaded, match="Exceeds maximum queue size"):
        refused.result()
    urgent = scheduler.submit(lane, rows(1), ["sum"], priority=1)
    await asyncio.sleep(0)
    assert evicted.exception().retry_after > 0
    session.released.set()
    await asyncio.gather(kept, urgent)
    assert (lane.stats.failures["REJECTED"], lane.stats.levels["9"].refusals["evicted"]) == (2, 1)


@pytest.mark.parametrize("predictable", [True, False])
@on_loop
async def test_quick_runs_stay_on_the_loop_if_values_cannot_slow_them(predictable, monkeypatch):
    monkeypatch.setattr(cost, "INLINE_SECONDS", 30.0)
    scheduler, lane = serve(session := Scripted(Batching(True, predictable=predictable)))
    for outputs in (["sum"], ["sum"], ["sum"], ["double"]):
        await scheduler.submit(lane, rows(1), outputs)
    assert [thread is threading.current_thread() for thread in session.threads] == [False, False, predictable, False]


async def serve_quick(monkeypatch, proof=ROWS_APART, policy=None):
    """A model that has shown itself quick, with its scheduler. Only what follows is in the session's records."""
    monkeypatch.setattr(cost, "INLINE_SECONDS", 30.0)
    monkeypatch.setattr(core, "INLINE_TURN", 30.0)
    monkeypatch.setattr(core, "LONGEST_GATHERING", 30.0)
    scheduler, lane = serve(session := Scripted(replace(proof, predictable=True)), policy)
    for feed in rows(1), rows(1), rows(1, 2):
        await scheduler.submit(lane, feed, ["sum"])
    session.feeds.clear()
    return scheduler, lane


@pytest.mark.parametrize("proof", [ROWS_APART, MIXING])
@pytest.mark.parametrize(("shape", "outputs"), [((1, 1), ["double"]), ((1, 2), ["sum"])])
@on_loop
async def test_quick_runs_are_no_proof_for_other_outputs_or_shapes(proof, shape, outputs, monkeypatch):
    scheduler, lane = await serve_quick(monkeypatch, proof)
    for _ in range(3):
        monkeypatch.setattr(cost, "INLINE_SECONDS", 0.0)  # every run is slow now
        await scheduler.submit(lane, {"x": np.ones(shape, np.float32)}, outputs)
        monkeypatch.setattr(cost, "INLINE_SECONDS", 30.0)
        await scheduler.submit(lane, rows(1), ["sum"])
    assert [thread is threading.current_thread() for thread in lane.session.threads[-6:]] == [False, True] * 3


@pytest.mark.parametrize(
    ("proof", "policy", "batches"),
    [
        (ROWS_APART, QueuePolicy(), [[1, 2, 3, 4]]),
        (ROWS_APART, QueuePolicy(max_batch_rows=3), [[1, 2], [3], [4]]),
        (ROWS_APART, QueuePolicy(default_level=LevelPolicy(max_queue_size=1)), [[1, 2, 3, 4]]),
        (MIXING, QueuePolicy(), [[1, 2], [3], [4]]),
    ],
)
@on_loop
async def test_quick_requests_skip_the_queue_and_keep_the_rules_of_batching(proof, policy, batches, monkeypatch):
    scheduler, lane = await serve_quick(monkeypatch, proof, policy)
    monkeypatch.setattr(Planner, "enqueue", None)
    answers = await asyncio.gather(*(scheduler.submit(lane, feed, ["sum"]) for feed in (rows(1, 2), rows(3), rows(4))))
    assert [answer[0].tolist() for answer in answers] == [[1, 2], [3], [4]]
    assert [feed["x"].ravel().tolist() for feed in lane.session.feeds] == batches
    level = lane.stats.levels["5"]
    assert (lane.stats.successes, lane.stats.rows, level.latency.count, level.queue_time.count) == (6, 8, 6, 6)


@on_loop
async def test_a_quick_request_fails_expires_or_is_cancelled_alone(monkeypatch):
    scheduler, lane = await serve_quick(monkeypatch)
    good, bad, gone = (scheduler.submit(lane, rows(n), ["sum"]) for n in (1, -1, 3))
    gone.cancel()
    answers = await asyncio.gather(good, bad, return_exceptions=True)
    assert (answers[0][0].item(), type(answers[1])) == (1, InvalidRequest)
    assert lane.session.feeds[0]["x"].ravel().tolist() == [1, -1]
    late, good = scheduler.submit(lane, rows(1), ["sum"], deadline=0.0), scheduler.submit(lane, rows(2), ["sum"])
    answers = await asyncio.gather(late, good, return_exceptions=True)
    assert (type(answers[0]), answers[1][0].item()) == (DeadlineExceeded, 2)
    assert lane.stats.failures == {"REJECTED": 1, "CANCELED": 1, "BACKEND": 0, "OTHER": 1}


@on_loop
async def test_quick_requests_of_successive_turns_share_a_batch_but_an_urgent_one_goes_first(monkeypatch):
    scheduler, lane = await serve_quick(monkeypatch)
    answers = []
    for value, priority in (1, 5), (2, 5), (3, 1):
        await asyncio.sleep(0)
        answers.append(scheduler.submit(lane, rows(value), ["sum"], priority))
    await asyncio.gather(*answers)
    assert [feed["x"].ravel().tolist() for feed in lane.session.feeds] == [[3], [1, 2]]


@on_loop
async def test_a_quick_request_waits_for_more_urgent_work(monkeypatch):
    scheduler, lane = await serve_quick(monkeypatch)
    urgent_lane = scheduler.register("u", "1", urgent := Scripted(held=True))
    answers = [scheduler.submit(lane, rows(1), ["sum"]), scheduler.submit(urgent_lane, rows(2), ["sum"], priority=1)]
    await asyncio.sleep(0)
    assert not lane.session.feeds
    urgent.released.set()
    await asyncio.gather(*answers)


@pytest.mark.parametrize("seed", range(5))
@on_loop
async def test_any_mix_of_requests_is_answered_rightly_and_leaves_nothing_held(seed):
    rng = random.Random(seed)
    scheduler, quick = serve(Scripted(Batching(True, predictable=True)), max_queued_bytes=100_000)
    lanes = [quick, quick, scheduler.register("other", "1", Scripted(), QueuePolicy(max_batch_rows=2))]
    answers = {}
    for _ in range(400):
        values = [rng.choice([-1, *range(30)]) for _ in range(rng.choice([1, 1, 5]))]
        options = {"priority": rng.choice([0, 0, 0, 1]), "timeout": rng.choice([0, 0, 1e-4, 30])}
        answers[scheduler.submit(rng.choice(lanes), rows(*values), ["sum"], **options)] = values
        if rng.random() < 0.1:
            rng.choice(list(answers)[-5:]).cancel()
        if rng.random() < 0.3:
            await asyncio.sleep(rng.choice([0, 0, 0.001]))
    outcomes = await asyncio.gather(*answers, return_exceptions=True)
    for values, outcome in zip(answers.values(), outcomes):
        if isinstance(outcome, list):
            assert outcome[0].tolist() == values
        elif not isinstance(outcome, asyncio.CancelledError | DeadlineExceeded | Overloaded):
            assert isinstance(outcome, InvalidRequest) and -1 in values
    models = scheduler.metrics.models()
    assert sum(stats.successes for stats in models) == sum(isinstance(outcome, list) for outcome in outcomes)
    assert sum(stats.successes + sum(stats.failures.values()) for stats in models) == len(answers)
    await scheduler.close()
    assert not any(level.queued for stats in models for level in stats.levels.values())
    assert scheduler._admission.held_bytes == 0


@pytest.mark.parametrize("cancelled", [False, True])
@on_loop
async def test_liveness_fails_while_a_run_hangs(cancelled):
    scheduler, lane = serve(session := Scripted(held=True, obeys=False), hang_seconds=0.05)
    future = scheduler.submit(lane, rows(1), ["sum"])
    assert scheduler.live()
    await until(lambda: session.feeds)
    if cancelled:
        future.cancel()
    await until(lambda: not scheduler.live())
    session.released.set()
    await scheduler.close()
    assert scheduler.live()


@on_loop
async def test_a_reload_keeps_the_counters_and_retiring_frees_the_session():
    scheduler, old = serve(Scripted(held=True))
    new = scheduler.register("m", "1", Scripted())
    accepted = scheduler.submit(old, rows(1), ["sum"])
    retiring = asyncio.create_task(scheduler.retire(old))
    await until(lambda: old.session.feeds)
    assert not retiring.done()
    old.session.released.set()
    await asyncio.gather(accepted, retiring)
    await scheduler.submit(old, rows(1), ["sum"])
    assert scheduler.metrics.models() == [new.stats]
    assert new.stats.successes == 2

    session = weakref.ref(old.session)
    gc.disable()
    try:
        old = None
        await until(lambda: session() is None)
    finally:
        gc.enable()
    await scheduler.retire(new)
    assert scheduler.metrics.models() == []
