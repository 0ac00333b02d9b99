"""The scheduler: carries out the planner's decisions on the event loop, which alone touches the queues."""

import asyncio
import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter
from time import monotonic
from typing import Any, cast

import trunkline as rt
from trunkline.session.batching import Feed
from trunkline_server.errors import DeadlineExceeded, Overloaded, ServerError, as_server_error
from trunkline_server.scheduler.admission import Admission, Refusal
from trunkline_server.scheduler.call import Answer, Call, Parts, quick_batch_count
from trunkline_server.scheduler.execution import Execution, Outcome
from trunkline_server.scheduler.flow import Flow
from trunkline_server.scheduler.lane import Lane, Session
from trunkline_server.scheduler.planner import QUANTUM, Planner
from trunkline_server.scheduler.runners import Runners
from trunkline_server.scheduler.settings import QueuePolicy, SchedulerLimits
from trunkline_server.scheduler.work import Batch, Piece
from trunkline_server.telemetry import Metrics
from trunkline_server.telemetry.stats import Phases

INLINE_TURN = 0.001
"""How long inline runs may follow one another before the event loop gets a turn."""
SWITCH_INTERVAL = 0.0005
"""An urgent request takes the GIL several times; beside a run that holds it, each wait is this long (default 5 ms)."""
HANG_FACTOR = 20
QUIET_TURNS = 4
"""How many turns of the event loop a gRPC call takes to reach us. An empty turn lasts a few microseconds."""
LONGEST_GATHERING = 0.002

_FIRST_BULK_PRIORITY = 6
"""GPUs have six priorities for their streams. From this one on, requests share the lowest."""
_SIZE, _PRIORITY = attrgetter("size"), attrgetter("priority")


class Scheduler:
    """Runs every model's requests. Except for `register` and `live`, call it on one event loop."""

    def __init__(self, metrics: Metrics, limits: SchedulerLimits | None = None) -> None:
        self.metrics = metrics
        self.limits = limits or SchedulerLimits()
        self.threads = self.limits.threads or rt.default_thread_count()
        self._planner = Planner(self.threads, self.limits.guaranteed_share)
        self._admission = Admission(self.limits, self.threads, self._planner.flows)
        self._runners = Runners()
        self._inline_options = rt.RunOptions()  # shared, since nothing can pause or stop a run on the loop
        self._inline_options.threads = 1
        self._arrivals: dict[Flow, list[Answer]] = defaultdict(list)
        """What this turn of the loop has brought."""
        self._executions: dict[Batch, Execution] = {}
        self._lanes: set[Lane] = set()
        self._dispatch_due = False
        self._tick: asyncio.TimerHandle | None = None
        sys.setswitchinterval(min(sys.getswitchinterval(), SWITCH_INTERVAL))

    def register(
        self,
        name: str,
        version: str,
        session: Session,
        policy: QueuePolicy | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Lane:
        """Add a model. This analyses its graph, so call it where the model is loaded, off the event loop."""
        stats = self.metrics.attach(name, version, session.weight_usage, tags or {})
        try:
            lane = Lane(session, policy or QueuePolicy(), stats)
        except BaseException:
            self.metrics.detach(stats, session.weight_usage)
            raise
        self._lanes.add(lane)
        return lane

    async def retire(self, lane: Lane) -> None:
        """Wait for a model's requests to end, then forget it.

        A request that found the lane just before a reload may come later still, and is served all the same.
        """
        self._dispatch()
        lane.retiring = True
        self._release_if_drained(lane)
        await lane.drained.wait()

    async def close(self) -> None:
        await asyncio.gather(*map(self.retire, list(self._lanes)))
        self._runners.close()

    def live(self) -> bool:
        """Return False if a run has gone on far longer than it should, or ignores being told to stop."""
        now, limit = monotonic(), self.limits.hang_seconds
        for batch, execution in list(self._executions.items()):
            if execution.terminated_at is not None:
                if now - execution.terminated_at > limit:
                    return False
                continue
            expected = execution.lane.profile.cost.estimate(batch.size)
            if self._planner.running_time(batch, now) > max(limit, HANG_FACTOR * expected):
                return False
        return True

    def submit(
        self,
        lane: Lane,
        inputs: Feed,
        outputs: Sequence[str],
        priority: int = 0,
        timeout: float = 0.0,
        deadline: float | None = None,
        most_urgent: int = 1,
    ) -> Answer:
        """Return a future of a request's outputs, or of its refusal as `Overloaded`. Cancelling it stops the work.

        `timeout` is in seconds and subject to the model's policy. `deadline`, by `time.monotonic`, always binds.
        `most_urgent` bounds even the model's default priority.
        """
        answer, kind = Answer(), lane.kind_of(inputs, tuple(outputs), priority, most_urgent)
        answer.lane, answer.kind, answer.inputs = lane, kind, inputs
        answer.arrived, answer.timeout, answer.deadline = monotonic(), timeout, deadline
        answer.size, answer.on_cancel = kind.layout.size(inputs), self._abort
        answer.call, answer.started = None, 0.0
        self._arrivals[kind.flow].append(answer)
        if not self._dispatch_due:
            self._dispatch_soon()
        return answer

    # Deciding

    def _dispatch_soon(self) -> None:
        """Decide after this turn of the loop, so that all the requests it brought can share a batch."""
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._gather, 0, 0)

    def _gather(self, known: int, quiet_turns: int) -> None:
        """Go round the loop again while it brings more quick requests, whose batch costs more to set up than to run.

        The loop never sleeps meanwhile, so this waits only for requests that have already reached the process.
        """
        count = sum(map(len, self._arrivals.values()))
        quiet_turns = quiet_turns + 1 if count == known else 0
        if count and quiet_turns < QUIET_TURNS and self._may_wait():
            asyncio.get_running_loop().call_soon(self._gather, count, quiet_turns)
        else:
            self._dispatch_due = False
            self._dispatch()

    def _may_wait(self) -> bool:
        since = monotonic() - LONGEST_GATHERING
        for answers in self._arrivals.values():
            if answers[0].arrived < since or answers[-1].size > answers[-1].kind.layout.quickness.max_size:
                return False
        return not self._planner.flows and len(set(map(_PRIORITY, self._arrivals))) == 1

    def _dispatch(self) -> None:
        turn_ends = monotonic() + INLINE_TURN
        arrivals, self._arrivals = self._arrivals, defaultdict(list)
        for flow in sorted(arrivals, key=_PRIORITY):
            self._receive(flow, [answer for answer in arrivals[flow] if not answer.done()], turn_ends)
        while self._planner.flows and self._carry_out_plan():
            if monotonic() > turn_ends:
                self._dispatch_soon()
                break
        if self._tick is None and self._planner.contended:
            self._tick = asyncio.get_running_loop().call_later(QUANTUM, self._on_tick)

    def _on_tick(self) -> None:
        self._tick = None
        self._dispatch_soon()

    def _receive(self, flow: Flow, answers: list[Answer], turn_ends: float) -> None:
        """Quick requests that have nothing to wait for run here and now: queueing them would cost more than that."""
        if answers and self._planner.is_clear_for(flow) and (count := quick_batch_count(answers, turn_ends)):
            while answers and monotonic() < turn_ends:
                self._run_unqueued(answers[:count])
                del answers[:count]
        for answer in answers:
            self._enqueue(answer)

    def _enqueue(self, answer: Answer) -> None:
        call, level = Call(answer), answer.kind.level
        verdict = self._admission.check(call, answer.kind.policy.max_queue_size)
        if isinstance(verdict, Refusal):
            self._refuse(answer, verdict)
            return
        for victim in cast(list[Call], verdict):
            self._refuse(victim.answer, self._admission.eviction(victim))
        answer.call = call
        self._admission.hold(call)
        self._planner.enqueue(call, monotonic())
        answer.lane.outstanding += 1
        level.queued += 1
        self._set_timer(call, call.deadline)

    def _set_timer(self, call: Call, due: float) -> None:
        if due < math.inf:
            call.timer = call.answer.get_loop().call_later(due - monotonic(), self._on_timer, call, due)

    def _on_timer(self, call: Call, due: float) -> None:
        binding = call.answer.binding_deadline()
        if due < binding and not call.may_expire:
            self._planner.postpone(call, binding)
            self._set_timer(call, binding)
        else:
            call.answer.kind.level.missed_deadlines += 1
            self._fail(call.answer, DeadlineExceeded("Request timeout expired"))

    # Running

    def _run_unqueued(self, answers: list[Answer]) -> None:
        feeds, rows, began = [each.inputs for each in answers], [each.kind.layout.rows for each in answers], monotonic()
        for answer in answers:
            answer.started = began
        execution = Execution(answers, feeds, rows, self._inline_options)
        execution.run()
        self._count(execution, sum(map(_SIZE, answers)), monotonic() - began, 1)
        self._answer(answers, execution.outcomes, execution.phases)

    def _carry_out_plan(self) -> bool:
        """Return whether anything ran inline, after which there is more to plan."""
        now = monotonic()
        plan = self._planner.plan(now)
        for batch in plan.pause:
            execution = self._executions[batch]
            execution.options.pause()
            execution.level.preemptions += 1
        for batch in plan.resume:
            self._executions[batch].options.resume()
        for batch in plan.start:
            self._open(batch, now)
            if not batch.inline:
                self._hand_to_thread(batch)
        inline = [batch for batch in plan.start if batch.inline]
        for batch in inline:
            self._executions[batch].run()
            self._finish(batch)
        return bool(inline)

    def _open(self, batch: Batch, now: float) -> None:
        options = self._inline_options
        if not batch.inline:
            options = rt.RunOptions()
            options.threads, options.priority = batch.threads, max(_FIRST_BULK_PRIORITY - batch.flow.priority, 0)
        pieces = cast(list[tuple[Call, int, int]], batch.pieces)
        answers, rows = [call.answer for call, _, _ in pieces], [stop - start for _, start, stop in pieces]
        feeds = [call.feed(start, stop) for call, start, stop in pieces]
        execution = self._executions[batch] = Execution(answers, feeds, rows, options)
        execution.lane.outstanding += 1
        for answer in answers:
            if not answer.started:
                answer.started = now
                execution.level.queued -= 1

    def _hand_to_thread(self, batch: Batch) -> None:
        loop, execution = asyncio.get_running_loop(), self._executions[batch]

        def task() -> None:
            execution.run()
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits for the answer
                loop.call_soon_threadsafe(self._on_return, batch)

        try:
            self._runners.submit(task, len(self._executions))
        except RuntimeError as error:  # the system has no thread to give
            execution.clean, execution.outcomes = False, [error] * len(batch.pieces)
            loop.call_soon(self._on_return, batch)

    def _on_return(self, batch: Batch) -> None:
        self._finish(batch)
        # Not deferred: the engine would idle while the loop writes out the answers.
        self._dispatch()

    # Answering

    def _finish(self, batch: Batch) -> None:
        execution = self._executions.pop(batch)
        self._planner.finish(batch, monotonic())
        self._count(execution, batch.size, batch.ran, batch.threads)
        answers, outcomes = [], []
        for piece, outcome in zip(batch.pieces, execution.outcomes):
            call = cast(Call, piece.job)
            if call.settled:
                continue
            if piece.stop - piece.start < call.rows and isinstance(outcome, list):
                self._collect(call, piece, outcome, execution.phases)
            else:
                answers.append(call.answer)
                outcomes.append(outcome)
        execution.outcomes.clear()  # an error's traceback leads back here, and the cycle would hold the arrays
        self._answer(answers, outcomes, execution.phases)
        execution.lane.outstanding -= 1
        self._release_if_drained(execution.lane)

    def _count(self, execution: Execution, size: int, seconds: float, threads: int) -> None:
        lane, phases, rows = execution.lane, execution.phases, sum(execution.rows)
        # The engine's time includes pauses, and the planner's includes the wait for the event loop.
        phases.infer = min(phases.infer, seconds)
        execution.level.thread_seconds += seconds * threads
        if execution.clean:
            execution.route.warm = True
            if execution.was_warm:
                spent = phases.merge + phases.infer + phases.split
                lane.profile.cost.observe(size, spent, threads)
                execution.answers[0].kind.layout.quickness.observe(size, spent * threads)
        lane.stats.count_execution(rows, phases)
        execution.level.batch_rows.observe(rows)

    def _collect(self, call: Call, piece: Piece, outputs: list[Any], phases: Phases) -> None:
        parts = call.parts = call.parts or Parts()
        parts.add(piece, outputs, phases)
        if parts.rows == call.rows:
            try:
                self._answer([call.answer], [parts.joined()], parts.phases)
            except (ValueError, MemoryError) as error:
                self._fail(call.answer, as_server_error(error))

    def _answer(self, answers: list[Answer], outcomes: list[Outcome], phases: Phases) -> None:
        """Give requests of one flow their outputs or errors, and count the successes together."""
        if not answers:
            return
        stats, level = answers[0].lane.stats, answers[0].kind.level
        now, rows, latencies, waits = monotonic(), 0, [], []
        for answer, outcome in zip(answers, outcomes):
            if isinstance(outcome, BaseException):
                self._fail(answer, as_server_error(outcome))
                continue
            if answer.call:
                self._settle(answer.call)
            answer.set_result(outcome)
            del answer.lane, answer.inputs
            rows += answer.kind.layout.rows
            latencies.append(now - answer.arrived)
            waits.append(answer.started - answer.arrived)
        outcomes.clear()  # an error's traceback leads back to them, and the cycle would hold the arrays
        stats.rows += rows
        stats.compute.add(phases, len(latencies))
        level.latency.observe(*latencies)
        level.queue_time.observe(*waits)

    def _refuse(self, answer: Answer, refusal: Refusal) -> None:
        answer.kind.level.refusals[refusal.cause] += 1
        self._fail(answer, Overloaded(refusal.message, retry_after=refusal.retry_after))

    def _fail(self, answer: Answer, error: ServerError) -> None:
        self._abort(answer, error.reason)
        answer.set_exception(error)

    def _abort(self, answer: Answer, reason: str = "CANCELED") -> None:
        """End a request without outputs, and stop the batches that ran only for it."""
        now, lane = monotonic(), answer.lane
        lane.stats.count_failure(reason, now - answer.arrived)
        if call := answer.call:
            if not answer.started:
                answer.kind.level.queued -= 1
            self._settle(call)
            for batch in self._planner.withdraw(call, now):
                execution = self._executions[batch]
                execution.options.terminate = True
                execution.terminated_at = now
            self._release_if_drained(lane)
            self._dispatch_soon()
        del answer.lane, answer.inputs

    def _settle(self, call: Call) -> None:
        call.settled, call.parts = True, None
        call.answer.call = None  # breaks the cycle, so that arrays are freed without the collector
        if call.timer is not None:
            call.timer.cancel()
            call.timer = None
        self._admission.release(call)
        call.answer.lane.outstanding -= 1

    def _release_if_drained(self, lane: Lane) -> None:
        if lane.retiring and not lane.outstanding and lane in self._lanes:
            self.metrics.detach(lane.stats, lane.session.weight_usage)
            self._lanes.discard(lane)
            lane.drained.set()
