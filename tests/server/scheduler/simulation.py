"""The scheduling policy on a simulated clock and engine, with its invariants checked at every event."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from trunkline_server.scheduler import SchedulerLimits
from trunkline_server.scheduler.admission import JOB_OVERHEAD_BYTES, Admission, Refusal
from trunkline_server.scheduler.cost import Quickness
from trunkline_server.scheduler.flow import Flow
from trunkline_server.scheduler.planner import QUANTUM, SPARE_BATCHES, Planner
from trunkline_server.scheduler.work import Job, Profile

ROW_BYTES = 1000


@dataclass(eq=False)
class Model:
    """Its true costs, in thread-seconds."""

    row_cost: float
    fixed_cost: float = 0.0
    batched: bool = True
    profile: Profile = field(default_factory=Profile)
    quickness: Quickness = field(default_factory=Quickness)
    flows: dict = field(default_factory=dict)

    def cost(self, rows):
        return self.fixed_cost + self.row_cost * rows

    def warmed(self):
        for rows in (1, 4, 16, 64, 256):
            self.profile.cost.observe(rows * ROW_BYTES, self.cost(rows), 1)
            self.quickness.observe(rows * ROW_BYTES, self.cost(rows))
        return self


@dataclass(eq=False)
class Request:
    model: Model
    at: float
    priority: int = 5
    rows: int = 1
    timeout: float = math.inf
    cancel_after: float = math.inf
    shape: str = ""
    outcome: str | None = None
    started: float | None = None
    ended: float | None = None
    retry_after: float | None = None
    rows_done: list = field(default_factory=list)

    @property
    def latency(self):
        return self.ended - self.at


class Simulation:
    def __init__(self, threads=2, **limits):
        self.limits = SchedulerLimits(threads=threads, **limits)
        self.planner = Planner(threads, self.limits.guaranteed_share)
        self.admission = Admission(self.limits, threads, self.planner.flows)
        self.now = 0.0
        self.batches = []
        self.compute = defaultdict(float)
        self.preemptions = Counter()
        self.peak_held_bytes = self.peak_running = 0
        self._requests, self._remaining, self._events = {}, {}, []
        self._order = itertools.count()

    def run(self, requests, until=math.inf):
        for request in requests:
            self._at(request.at, self._arrive, request)
        while (self._events or self._remaining) and self.now < until:
            running = [batch for batch in self._remaining if batch.running]
            moments = [self.now + self._remaining[batch] / batch.threads for batch in running]
            moments += [self._events[0][0]] if self._events else []
            moments += [self.now + QUANTUM] if self.planner.contended else []
            self._pass_time(min([*moments, until]), running)
            while self._events and self._events[0][0] <= self.now:
                _, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
            self._carry_out_plan()
            self._check_invariants()
        return self

    def request_of(self, job):
        return self._requests[job]

    def _at(self, moment, action, *arguments):
        if moment < math.inf:
            heapq.heappush(self._events, (moment, next(self._order), action, arguments))

    def _pass_time(self, moment, running):
        elapsed, self.now = moment - self.now, moment
        for batch in running:
            request = self._requests[batch.pieces[0].job]
            self._remaining[batch] -= elapsed * batch.threads
            self.compute[request.model, request.priority] += elapsed * batch.threads
            if self._remaining[batch] < 1e-10:
                self._finish(batch, request.model)

    def _finish(self, batch, model):
        del self._remaining[batch]
        self.planner.finish(batch, self.now)
        model.profile.cost.observe(batch.size, batch.ran, batch.threads)
        model.quickness.observe(batch.size, batch.ran * batch.threads)
        for job, start, stop in batch.pieces:
            request = self._requests[job]
            request.rows_done += range(start, stop)
            if len(request.rows_done) == job.rows and not job.settled:
                self._settle(job, "answered")

    def _arrive(self, request):
        flow = request.model.flows.setdefault(request.priority, Flow(request.model.profile, request.priority))
        key = request.shape if request.model.batched else None
        job = Job(flow, self.now, request.rows * ROW_BYTES, request.rows, key, self.now + request.timeout)
        job.quickness = request.model.quickness
        verdict = self.admission.check(job, 0)
        if isinstance(verdict, Refusal):
            request.outcome, request.ended, request.retry_after = verdict.cause, self.now, verdict.retry_after
            return
        for victim in verdict:
            assert victim.flow.priority >= request.priority
            self._abort(victim, "evicted")
        self._requests[job] = request
        self.admission.hold(job)
        self.planner.enqueue(job, self.now)
        self._at(job.deadline, self._abort, job, "expired")
        self._at(self.now + request.cancel_after, self._abort, job, "cancelled")

    def _abort(self, job, outcome):
        if not job.settled:
            self._settle(job, outcome)
            for batch in self.planner.withdraw(job, self.now):
                del self._remaining[batch]

    def _settle(self, job, outcome):
        job.settled = True
        self.admission.release(job)
        self._requests[job].outcome, self._requests[job].ended = outcome, self.now

    def _carry_out_plan(self):
        plan = self.planner.plan(self.now)
        self.preemptions.update(batch.flow.priority for batch in plan.pause)
        for batch in plan.start:
            requests = [self._requests[piece.job] for piece in batch.pieces]
            assert len({(request.model, request.priority, request.shape) for request in requests}) == 1
            assert not any(piece.job.settled for piece in batch.pieces)
            model = requests[0].model
            assert model.batched or (len(requests), batch.rows) == (1, requests[0].rows)
            assert not model.batched or batch.rows <= (model.profile.max_rows or math.inf)
            assert batch.threads <= (model.profile.max_threads or math.inf)
            self._remaining[batch] = model.cost(batch.rows)
            self.batches.append(batch)
            for request in requests:
                request.started = self.now if request.started is None else request.started

    def _check_invariants(self):
        planner = self.planner
        running = [batch for batch in planner.batches if batch.running]
        assert set(planner.batches) == set(self._remaining)
        assert sum(batch.threads for batch in running if not batch.inline) <= planner.threads
        assert sum(not batch.inline for batch in planner.batches) <= planner.threads + SPARE_BATCHES
        assert running or not planner.flows, "the engine idles while there is work"
        assert not any(batch.abandoned for batch in planner.batches)
        held = self.admission.held_bytes
        if held > self.limits.max_queued_bytes:
            (only,) = (job for job in self._requests if not job.settled)
            assert held == only.size + JOB_OVERHEAD_BYTES
        self.peak_held_bytes = max(self.peak_held_bytes, held)
        self.peak_running = max(self.peak_running, len(running))
