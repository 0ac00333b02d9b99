"""The scheduler: carries out the planner's decisions on the event loop, which alone touches the queues."""

import asyncio
import contextlib
import math
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, cast

import numpy as np

import trunkline as rt
from trunkline_server.errors import DeadlineExceeded, Overloaded, ServerError, as_server_error
from trunkline_server.scheduler.admission import Admission, Refusal
from trunkline_server.scheduler.execution import Execution
from trunkline_server.scheduler.lane import Call, Lane, Parts, Session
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

_FIRST_BULK_PRIORITY = 6
"""GPUs have six priorities for their streams. From this one on, requests share the lowest."""


class Answer(asyncio.Future[list[Any]]):
    """Tells the scheduler of a cancellation at once. A done callback would cost every request a turn of the loop."""

    on_cancel: Any = None
    priority = 0
    started = 0.0
    """When its compute began, once it has a result."""

    def cancel(self, msg: Any = None) -> bool:
        cancelled = super().cancel(msg)
        if cancelled:
            self.on_cancel()
        return cancelled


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
        inputs: Mapping[str, np.ndarray],
        outputs: Sequence[str],
        priority: int = 0,
        timeout: float = 0.0,
        deadline: float | None = None,
        most_urgent: int = 1,
    ) -> Answer:
        """Queue a request and return a future of its outputs; cancelling that stops the work.

        `timeout` is in seconds and subject to the model's policy. `deadline`, by `time.monotonic`, always binds.
        `most_urgent` bounds even the model's default priority. Raises `Overloaded` if the request is refused.
        """
        now, answer, route = monotonic(), Answer(), lane.route(tuple(outputs))
        answer.priority = max(lane.policy.priority_for(priority), most_urgent)
        flow, policy, level = lane.level(answer.priority)
        layout = route.layout_of(inputs)
        call = Call(flow, now, layout.size(inputs), layout.rows, layout.merge_key(inputs))
        call.lane, call.route, call.level, call.inputs, call.future = lane, route, level, inputs, answer
        call.max_padding = route.max_padding
        call.may_inline = layout.predictable and route.warm and not lane.may_compile
        binding = call.deadline = math.inf if deadline is None else deadline
        if (allowed := policy.timeout_for(timeout)) and now + allowed < binding:
            call.deadline, call.may_expire = now + allowed, not policy.delay_on_timeout

        self._admit(call, policy.max_queue_size, now)
        answer.on_cancel = partial(self._abort, call, "CANCELED")
        if call.deadline < math.inf:
            self._set_timer(call, call.deadline, binding)
        self._dispatch_soon()
        return answer

    def _admit(self, call: Call, max_queue_size: int, now: float) -> None:
        verdict = self._admission.check(call, max_queue_size)
        if isinstance(verdict, Refusal):
            call.level.refusals[verdict.cause] += 1
            call.lane.stats.count_failure("REJECTED")
            raise Overloaded(verdict.message, retry_after=verdict.retry_after)
        for victim in cast(list[Call], verdict):
            refusal = self._admission.eviction(victim)
            victim.level.refusals[refusal.cause] += 1
            self._fail(victim, Overloaded(refusal.message, retry_after=refusal.retry_after))
        self._admission.hold(call)
        self._planner.enqueue(call, now)
        call.lane.outstanding += 1
        call.level.queued += 1

    def _set_timer(self, call: Call, due: float, binding: float) -> None:
        call.timer = call.future.get_loop().call_later(due - monotonic(), self._on_timer, call, due, binding)

    def _on_timer(self, call: Call, due: float, binding: float) -> None:
        if due < binding and not call.may_expire:
            self._planner.postpone(call, binding)
            if binding < math.inf:
                self._set_timer(call, binding, binding)
        else:
            call.level.missed_deadlines += 1
            self._fail(call, DeadlineExceeded("Request timeout expired"))

    def _dispatch_soon(self) -> None:
        """Plan after this turn of the loop, so that all the requests it brought can share a batch."""
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        turn_ends = monotonic() + INLINE_TURN
        while self._planner.flows and self._carry_out_plan():
            if monotonic() > turn_ends:
                self._dispatch_soon()
                break
        if self._tick is None and self._planner.contended:
            self._tick = asyncio.get_running_loop().call_later(QUANTUM, self._on_tick)

    def _on_tick(self) -> None:
        self._tick = None
        self._dispatch_soon()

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
        started = [self._open(batch, now) for batch in plan.start]
        for execution in started:
            if not execution.batch.inline:
                self._hand_to_thread(execution)
        inline = [execution for execution in started if execution.batch.inline]
        for execution in inline:
            execution.run()
            self._finish(execution)
        return bool(inline)

    def _open(self, batch: Batch, now: float) -> Execution:
        options = self._inline_options if batch.inline else rt.RunOptions()
        options.priority = max(_FIRST_BULK_PRIORITY - batch.flow.priority, 0)
        execution = self._executions[batch] = Execution(batch, options)
        execution.lane.outstanding += 1
        for piece in batch.pieces:
            call = cast(Call, piece.job)
            if call.started is None:
                call.started = now
                call.level.queued -= 1
        return execution

    def _hand_to_thread(self, execution: Execution) -> None:
        loop = asyncio.get_running_loop()

        def task() -> None:
            execution.run()
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits for the answer
                loop.call_soon_threadsafe(self._on_return, execution)

        try:
            self._runners.submit(task, len(self._executions))
        except RuntimeError as error:  # the system has no thread to give
            execution.report.clean = False
            execution.report.outcomes = [(piece, error) for piece in execution.batch.pieces]
            loop.call_soon(self._on_return, execution)

    def _on_return(self, execution: Execution) -> None:
        self._finish(execution)
        # Not deferred: the engine would idle while the loop writes out the answers.
        self._dispatch()

    def _finish(self, execution: Execution) -> None:
        batch, lane, report, now = execution.batch, execution.lane, execution.report, monotonic()
        self._planner.finish(batch, now)
        del self._executions[batch]
        phases = report.phases
        # The engine's time includes pauses, and the planner's includes the wait for the event loop.
        phases.infer = min(phases.infer, batch.ran)
        execution.level.thread_seconds += batch.ran * batch.threads
        if report.clean:
            execution.route.warm = True
            if execution.was_warm:
                lane.profile.cost.observe(batch.size, phases.merge + phases.infer + phases.split, batch.threads)
        lane.stats.count_execution(batch.rows, phases)
        execution.level.batch_rows.observe(batch.rows)
        for piece, outcome in report.outcomes:
            if piece.job.settled:
                continue
            if isinstance(outcome, BaseException):
                self._fail(cast(Call, piece.job), as_server_error(outcome))
            else:
                self._deliver(piece, outcome, phases, now)
        report.outcomes.clear()  # an error's traceback leads back here, and the cycle would hold the arrays
        lane.outstanding -= 1
        self._release_if_drained(lane)

    def _deliver(self, piece: Piece, outputs: list[Any], phases: Phases, now: float) -> None:
        call = cast(Call, piece.job)
        if piece.stop - piece.start < call.rows:
            parts = call.parts = call.parts or Parts()
            parts.add(piece, outputs, phases)
            if parts.rows < call.rows:
                return
            try:
                outputs, phases = parts.joined(), parts.phases
            except (ValueError, MemoryError) as error:
                self._fail(call, as_server_error(error))
                return
        stats = call.lane.stats
        assert call.started is not None
        stats.rows += call.rows
        stats.compute.add(phases)
        call.level.latency.observe(now - call.arrived)
        call.level.queue_time.observe(call.started - call.arrived)
        self._settle(call)
        cast(Answer, call.future).started = call.started
        call.future.set_result(outputs)

    def _fail(self, call: Call, error: ServerError) -> None:
        self._abort(call, error.reason)
        call.future.set_exception(error)

    def _abort(self, call: Call, reason: str) -> None:
        """End a call without an answer, and stop the batches that ran only for it."""
        now = monotonic()
        call.lane.stats.count_failure(reason, now - call.arrived)
        if call.started is None:
            call.level.queued -= 1
        self._settle(call)
        for batch in self._planner.withdraw(call, now):
            execution = self._executions[batch]
            execution.options.terminate = True
            execution.terminated_at = now
        self._release_if_drained(call.lane)
        self._dispatch_soon()

    def _settle(self, call: Call) -> None:
        call.settled = True
        call.inputs, call.parts = {}, None
        cast(Answer, call.future).on_cancel = None  # breaks the cycle, so that arrays are freed without the collector
        if call.timer is not None:
            call.timer.cancel()
            call.timer = None
        self._admission.release(call)
        call.lane.outstanding -= 1

    def _release_if_drained(self, lane: Lane) -> None:
        if lane.retiring and not lane.outstanding and lane in self._lanes:
            self.metrics.detach(lane.stats, lane.session.weight_usage)
            self._lanes.discard(lane)
            lane.drained.set()
