"""Admission control: whether to queue a job, and what to evict to make room for it."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from trunkline_server.scheduler.flow import Flow
from trunkline_server.scheduler.settings import SchedulerLimits
from trunkline_server.scheduler.work import Job

JOB_OVERHEAD_BYTES = 4096
"""What a waiting request holds beside its inputs: its connection, task and records."""
DEADLINE_MARGIN = 1.5
"""Compute spent on a request that then times out is lost, so one is admitted only with time to spare."""

_MESSAGES = {
    "queue_size": "Exceeds maximum queue size",
    "work": "the server is overloaded: too much work is queued at this priority or a more urgent one",
    "deadline": "the server is overloaded: the request's timeout would expire in the queue",
    "bytes": "the server is overloaded: queued requests fill the memory set aside for them",
    "evicted": "the server is overloaded: the request gave up its place to a more urgent one",
}


@dataclass(frozen=True, slots=True)
class Refusal:
    cause: str
    retry_after: float

    @property
    def message(self) -> str:
        return _MESSAGES[self.cause]


class Admission:
    """Judges a job by the wait that it would have, so the least urgent are refused first and an idle model never."""

    def __init__(self, limits: SchedulerLimits, threads: int, flows: Collection[Flow]) -> None:
        self._limits = limits
        self._threads = threads
        self._flows = flows
        self.held_bytes = 0

    def check(self, job: Job, max_queue_size: int) -> Refusal | list[Job]:
        """Return why the job is refused, or else the queued jobs that must be evicted for it."""
        flow = job.flow
        if not max_queue_size and job.deadline == math.inf and self._has_ample_room(job):
            return []
        backlog = flow.backlog()
        wait = self._wait(flow, backlog)
        if 0 < max_queue_size <= len(flow.jobs):
            return _refusal("queue_size", wait)
        if wait > self._limits.max_queued_seconds:
            return _refusal("work", wait - self._limits.max_queued_seconds / 2)
        if job.deadline < math.inf and job.may_expire and self._would_expire(job, backlog):
            return _refusal("deadline", wait)
        excess = self.held_bytes + _footprint(job) - self._limits.max_queued_bytes
        if excess <= 0 or not self.held_bytes:
            return []
        return self._victims(job, excess) or _refusal("bytes", wait)

    def _has_ample_room(self, job: Job) -> bool:
        """A quick upper bound for the usual case, in which only this job's flow has work and none of it runs."""
        flow = job.flow
        return (
            len(self._flows) == (flow in self._flows)
            and not flow.batches
            and flow.profile.cost.estimate(flow.waiting_size, len(flow.jobs)) <= self._limits.max_queued_seconds
            and self.held_bytes + _footprint(job) <= self._limits.max_queued_bytes
        )

    def hold(self, job: Job) -> None:
        footprint = _footprint(job)
        self.held_bytes += footprint
        job.flow.held_bytes += footprint

    def release(self, job: Job) -> None:
        footprint = _footprint(job)
        self.held_bytes -= footprint
        job.flow.held_bytes -= footprint

    def eviction(self, job: Job) -> Refusal:
        return _refusal("evicted", self._wait(job.flow, job.flow.backlog()))

    def _wait(self, flow: Flow, ahead: float) -> float:
        """Return the seconds until `flow` has been served `ahead`, while its peers are each served as much."""
        work = ahead
        for other in self._flows:
            if other.priority < flow.priority:
                work += other.backlog()
            elif other.priority == flow.priority and other is not flow:
                work += min(other.backlog(), ahead)
        return work / self._threads

    def _would_expire(self, job: Job, backlog: float) -> bool:
        """Only a job that joins the end of a queue of jobs with deadlines is judged; any other gets its chance."""
        flow = job.flow
        if not flow.timed_size or job.deadline < flow.latest_deadline:
            return False
        unfinished = flow.unfinished()
        ahead = unfinished + (backlog - unfinished) * flow.timed_size / flow.waiting_size
        ahead += flow.profile.cost.sure_cost(job.size)
        return job.arrived + DEADLINE_MARGIN * self._wait(flow, ahead) > job.deadline

    def _victims(self, job: Job, excess: int) -> list[Job]:
        """Return the newest jobs of the least urgent flows that together free `excess`, or none if they cannot.

        A flow of the same level gives way only while it holds more, so that one model cannot shut out the rest.
        """
        victims = []
        share = job.flow.held_bytes + _footprint(job)
        for flow in sorted(self._flows, key=lambda flow: (flow.priority, flow.held_bytes), reverse=True):
            if flow.priority < job.flow.priority:
                break
            held = flow.held_bytes
            for victim in reversed(flow.jobs):
                held -= _footprint(victim)
                if flow.priority == job.flow.priority and held < share:
                    break
                victims.append(victim)
                excess -= _footprint(victim)
                if excess <= 0:
                    return victims
        return []


def _footprint(job: Job) -> int:
    return job.size + JOB_OVERHEAD_BYTES


def _refusal(cause: str, seconds: float) -> Refusal:
    return Refusal(cause, min(max(seconds, 0.01), 60.0))
