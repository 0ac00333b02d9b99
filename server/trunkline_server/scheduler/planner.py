"""Decides which batches hold the threads.

Every plan hands the threads out afresh: to levels in order of urgency, and within a level to the models in order of
deadline and fair share. A running batch that gets none is paused; that is all there is to preemption.
"""

import math
from dataclasses import dataclass, field

from trunkline_server.scheduler.flow import Flow
from trunkline_server.scheduler.work import Batch, Job

QUANTUM = 0.01
"""How long a batch runs before a peer of its level may take over, and how long a starved level runs in its turn."""
FAIRNESS_SLACK = 0.05
"""How far deadlines may carry a model ahead of its fair share."""
SPARE_BATCHES = 32
"""How many batches may be open beyond one a thread. A paused batch keeps its memory."""


@dataclass(slots=True, eq=False)
class Level:
    priority: int
    flows: list[Flow] = field(default_factory=list)
    clock: float = 0.0
    """The least service among its flows. A flow that was idle joins near it, and so cannot save up its share."""
    credit: float = 0.0
    """Compute time that the guaranteed share owes it."""
    promoted: bool = False


@dataclass(slots=True)
class Plan:
    start: list[Batch] = field(default_factory=list)
    resume: list[Batch] = field(default_factory=list)
    pause: list[Batch] = field(default_factory=list)


class Planner:
    def __init__(self, threads: int, guaranteed_share: float) -> None:
        self.threads = threads
        self.flows: dict[Flow, None] = {}
        """Those with queued jobs or open batches."""
        self.batches: dict[Batch, None] = {}
        self._credit_rate = guaranteed_share / (1 - guaranteed_share)
        self._levels: dict[int, Level] = {}
        self._active: dict[int, Level] = {}
        self._now = -math.inf

    @property
    def contended(self) -> bool:
        """Whether the passing of time alone can change the plan, so that one is due every `QUANTUM`."""
        return len(self.flows) > 1

    def is_clear_for(self, flow: Flow) -> bool:
        """Whether new work of this flow has nothing ahead of it: no work of its own, and none more urgent."""
        return not self.flows or (flow not in self.flows and flow.priority <= min(self._active))

    def running_time(self, batch: Batch, now: float) -> float:
        return batch.ran + (now - self._now if batch.running else 0.0)

    def enqueue(self, job: Job, now: float) -> None:
        flow = job.flow
        if flow not in self.flows:
            self._advance(now)
            self._activate(flow)
        flow.push(job)

    def withdraw(self, job: Job, now: float) -> list[Batch]:
        """Forget a job that was settled early. Return the batches that now serve nobody, which must be stopped."""
        self._advance(now)
        flow = job.flow
        flow.discard(job)
        abandoned = [batch for batch in flow.batches if batch.abandoned] if job.next_row else []
        for batch in abandoned:
            self._close(batch)
        self._deactivate_if_idle(flow)
        return abandoned

    def postpone(self, job: Job, deadline: float) -> None:
        """Move a waiting job behind the others; `deadline` is what remains binding."""
        if job in job.flow.jobs:
            job.flow.discard(job)
            job.deadline, job.may_expire = deadline, True
            job.flow.push(job)

    def finish(self, batch: Batch, now: float) -> None:
        self._advance(now)
        if batch in self.batches:
            self._close(batch)
            self._deactivate_if_idle(batch.flow)

    def plan(self, now: float) -> Plan:
        self._advance(now)
        plan = Plan()
        chosen: set[Batch] = set()
        if len(self.flows) == 1 and not self.batches and self._start_inline(next(iter(self.flows)), chosen, plan):
            return plan  # nothing to rank, which would take longer than such a run
        free = self.threads
        for level in sorted(self._active.values(), key=lambda level: (not level.promoted, level.priority)):
            free = self._plan_level(level, free, chosen, plan)
            if free <= 0:
                break
        for batch in self.batches:
            if batch.running != (batch in chosen):
                batch.running = not batch.running
                batch.resumed = now
                (plan.resume if batch.running else plan.pause).append(batch)
        return plan

    def _plan_level(self, level: Level, free: int, chosen: set[Batch], plan: Plan) -> int:
        """Choose the level's batches, and return the threads left for less urgent ones."""
        flows, available = self._ranked(level), free
        # Inline runs use the event loop's thread, so they need not wait for the peers that hold the pool's.
        flows = [flow for flow in flows if not self._start_inline(flow, chosen, plan)]
        for flow in flows:
            for batch in flow.batches:
                if batch.running and self._now - batch.resumed < QUANTUM:
                    free -= self._keep(batch, free, chosen)
        draining = False
        for flow in flows:
            for batch in flow.batches:
                if batch.running or not draining:
                    free -= self._keep(batch, free, chosen)
            while not draining and flow.jobs and chosen.issuperset(flow.batches):
                threads = self._threads_for_new(flow, free)
                if not threads:
                    break
                free -= threads
                flow.skip_hopeless(self._now, self.threads)
                self._start(flow, threads, flow.size_limit(flow.shares(self._now, self.threads)), chosen, plan)
            # Narrow batches that took each other's place would keep a wide one out for ever, so none more begins.
            draining = draining or self._waits_for_peers(flow, available, chosen)
        return free

    def _waits_for_peers(self, flow: Flow, available: int, chosen: set[Batch]) -> bool:
        if not chosen.isdisjoint(flow.batches):
            return False
        return flow.batches[0].threads <= available if flow.batches else bool(self._threads_for_new(flow, available))

    @staticmethod
    def _ranked(level: Level) -> list[Flow]:
        if len(level.flows) == 1:
            return level.flows
        limit = min(flow.service for flow in level.flows) + FAIRNESS_SLACK
        return sorted(
            level.flows, key=lambda flow: (flow.deadline() if flow.service <= limit else math.inf, flow.service)
        )

    @staticmethod
    def _keep(batch: Batch, free: int, chosen: set[Batch]) -> int:
        if batch in chosen or batch.threads > free:
            return 0
        chosen.add(batch)
        return batch.threads

    def _threads_for_new(self, flow: Flow, free: int) -> int:
        """A batch keeps its thread count for life, so it starts with half of what it could use, or less, only if
        it would end later by waiting for its model's other batches.
        """
        if free <= 0 or len(self.batches) >= self.threads + SPARE_BATCHES:
            return 0
        shares, cost = flow.shares(self._now, self.threads), flow.profile.cost
        size, limit = flow.next_size(shares), -(-self.threads // shares)
        wanted = cost.threads_for(size, min(limit, flow.profile.max_threads or limit))
        if 2 * free > wanted:
            return min(wanted, free)
        wait = min([batch.remaining_cost / batch.threads for batch in flow.batches], default=0.0)
        return free if cost.estimate(size) * (1 / free - 1 / wanted) < wait else 0

    def _start_inline(self, flow: Flow, chosen: set[Batch], plan: Plan) -> bool:
        if not flow.jobs or flow.batches:
            return False
        flow.skip_hopeless(self._now, self.threads)
        quickness = flow.head().quickness
        if quickness is None or flow.next_size() > quickness.max_size:
            return False
        self._start(flow, 1, quickness.max_size, chosen, plan).inline = True
        return True

    def _start(self, flow: Flow, threads: int, size_limit: int, chosen: set[Batch], plan: Plan) -> Batch:
        batch = flow.cut_batch(self._now, threads, size_limit)
        batch.threads = threads
        batch.expected_cost = flow.profile.cost.sure_cost(batch.size)
        batch.resumed = self._now
        flow.batches.append(batch)
        self.batches[batch] = None
        chosen.add(batch)
        plan.start.append(batch)
        return batch

    def _advance(self, now: float) -> None:
        """Charge the time since the last event to the batches that ran in it."""
        elapsed, self._now = now - self._now, now
        if not self.batches:
            return
        used: dict[int, float] = {}
        for batch in self.batches:
            if batch.running:
                batch.ran += elapsed
                share = elapsed * batch.threads / self.threads
                batch.flow.service += share
                used[batch.flow.priority] = used.get(batch.flow.priority, 0.0) + share
        for priority, share in used.items():
            self._charge(self._active[priority], share)

    def _charge(self, level: Level, share: float) -> None:
        level.clock = max(level.clock, min([flow.service for flow in level.flows]))
        # A turn ends at the next plan, a little late; the excess is a debt, which keeps the share exact.
        level.credit = level.credit - share if level.promoted else max(0.0, level.credit - share)
        level.promoted = level.promoted and level.credit > 0
        if len(self._active) == 1:
            return
        lower = [other for other in self._active.values() if other.priority > level.priority]
        for other in lower:
            other.credit = min(other.credit + self._credit_rate * share / len(lower), 2 * QUANTUM)
            other.promoted = other.promoted or other.credit >= QUANTUM

    def _activate(self, flow: Flow) -> None:
        if flow.priority not in self._levels:
            self._levels[flow.priority] = Level(flow.priority)
        level = self._active[flow.priority] = self._levels[flow.priority]
        flow.service = max(flow.service, level.clock - QUANTUM)
        level.flows.append(flow)
        self.flows[flow] = None

    def _deactivate_if_idle(self, flow: Flow) -> None:
        if flow.jobs or flow.batches or flow not in self.flows:
            return
        del self.flows[flow]
        level = self._active[flow.priority]
        level.flows.remove(flow)
        if not level.flows:
            level.credit, level.promoted = 0.0, False
            del self._active[flow.priority]

    def _close(self, batch: Batch) -> None:
        del self.batches[batch]
        batch.flow.batches.remove(batch)
