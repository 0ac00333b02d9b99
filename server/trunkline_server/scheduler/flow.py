"""One model's work at one priority: a queue in order of deadline, and how batches are cut from it."""

import heapq
import itertools
import math

from trunkline_server.scheduler.cost import AMORTISED
from trunkline_server.scheduler.work import Batch, Job, Piece, Profile

PATIENCE = 60.0
"""A job without a deadline queues as if it had this one, so that a stream of jobs with deadlines cannot starve it."""
LOOKAHEAD = 64
"""How many jobs that do not fit are passed over in search of batch-mates."""

_tickets = itertools.count(1)
_Entry = tuple[float, int, Job]


class Flow:
    def __init__(self, profile: Profile, priority: int) -> None:
        self.profile = profile
        self.priority = priority
        self.jobs: dict[Job, None] = {}
        """Jobs with rows that no batch has taken, oldest first."""
        self.batches: list[Batch] = []
        """Running or paused, oldest first."""
        self.waiting_size = 0
        self.held_bytes = 0
        self.latest_deadline = -math.inf
        self.timed_size = 0
        """The part of `waiting_size` that has a deadline."""
        self.service = 0.0
        """Compute time received, on the clock of its level."""
        self._heap: list[_Entry] = []

    def push(self, job: Job) -> None:
        self.jobs[job] = None
        self._count(job, job.waiting_size)
        if job.deadline < math.inf:
            self.latest_deadline = max(self.latest_deadline, job.deadline)
        job.ticket = next(_tickets)
        due = job.deadline if job.deadline < math.inf else job.arrived + PATIENCE
        heapq.heappush(self._heap, (due, job.ticket, job))

    def discard(self, job: Job) -> None:
        """Take a job off the queue. Its heap entry goes stale, and is dropped when it surfaces or when many have."""
        if job not in self.jobs:
            return
        del self.jobs[job]
        job.ticket = 0
        self._count(job, -job.waiting_size)
        if not self.jobs:
            self._heap.clear()
            self.latest_deadline = -math.inf
        elif len(self._heap) > 2 * len(self.jobs) + LOOKAHEAD:
            self._heap = [entry for entry in self._heap if entry[1] == entry[2].ticket]
            heapq.heapify(self._heap)

    def head(self) -> Job:
        while self._heap[0][1] != self._heap[0][2].ticket:
            heapq.heappop(self._heap)
        return self._heap[0][2]

    def deadline(self) -> float:
        queued = self.head().deadline if self.jobs else math.inf
        return min([queued, *(batch.deadline for batch in self.batches)])

    def backlog(self) -> float:
        """Return the expected cost of all that is queued or unfinished."""
        queued = self.profile.cost.sure_cost(self.waiting_size, len(self.jobs))
        return queued + self.unfinished() if self.batches else queued

    def unfinished(self) -> float:
        return sum(batch.remaining_cost for batch in self.batches)

    def shares(self, now: float, threads: int) -> int:
        """Return how many batches the queue should make side by side, each on its share of the threads.

        They end as soon as one batch on all the threads would. But no thread waits for another, whether at the end of
        a step, between two batches, or while the event loop has its core.
        """
        head, cost = self.head(), self.profile.cost
        shares = min(threads, int(self.waiting_size / max(head.waiting_size, cost.ample_size(), 1)))
        if head.merge_key is None or shares < 2:
            return 1
        in_time = self.next_size(shares) <= self._size_in_time(head.deadline - now, threads // shares)
        return shares if in_time else 1

    def size_limit(self, shares: int) -> int:
        cost = self.profile.cost
        if shares == 1:
            return cost.batch_bytes
        # The open batches count too, which keeps successive shares equal, and so as large as they can be.
        even = (self.waiting_size + sum(batch.size for batch in self.batches)) / shares
        # On fewer threads a full batch would keep the next request waiting longer.
        brief = max(cost.batch_bytes / shares, AMORTISED * cost.ample_size())
        return math.ceil(min(even, brief, cost.batch_bytes))

    def next_size(self, shares: int = 1) -> int:
        """Return about how large the next batch will be."""
        head = self.head()
        if head.merge_key is None:
            return head.size
        return max(head.size_of(1), min(self.waiting_size, self.size_limit(shares)))

    def skip_hopeless(self, now: float, threads: int) -> None:
        """Give others the time of jobs that can no longer end in time. Their timers still fail them when due.

        The last job is always tried: nothing else wants the time, and its run corrects a wrong estimate.
        """
        while len(self.jobs) > 1:
            job = self.head()
            if job.deadline == math.inf or not job.may_expire:
                return
            if now + self.profile.cost.sure_cost(job.waiting_size) / threads <= job.deadline:
                return
            self.discard(job)

    def cut_batch(self, now: float, threads: int, size_limit: int) -> Batch:
        """Take the most pressing job, and as many rows of like jobs as the limits allow."""
        head = self.head()
        if head.merge_key is None:
            self.discard(head)
            head.next_row = head.rows
            return Batch(self, [Piece(head, 0, head.rows)], head.size, head.rows, head.deadline)

        batch = Batch(self, [], 0, 0, head.deadline)
        size_limit = min(size_limit, max(head.waiting_size, self._size_in_time(head.deadline - now, threads)))
        widest = 0
        passed: list[_Entry] = []
        while len(passed) < min(len(self.jobs), LOOKAHEAD):
            job = self.head()
            row_size = max(job.size_of(1), 1)
            padded_size = max(widest, row_size) * (batch.rows + 1)
            if job.merge_key != head.merge_key or padded_size > head.max_padding * (batch.size + row_size):
                passed.append(heapq.heappop(self._heap))
                continue
            rows = self._rows_that_fit(batch, job, size_limit)
            if rows:
                widest = max(widest, row_size)
                self._take(batch, job, rows)
            if job.ticket:
                break
        for entry in passed:
            heapq.heappush(self._heap, entry)
        return batch

    def _rows_that_fit(self, batch: Batch, job: Job, size_limit: int) -> int:
        """Only a batch's first job is cut, so that a job that fits in one batch waits for just one."""
        waiting = job.rows - job.next_row
        room = (size_limit - batch.size) * job.rows // job.size if job.size else waiting
        if self.profile.max_rows:
            room = min(room, self.profile.max_rows - batch.rows)
        if batch.pieces:
            return waiting if waiting <= room else 0
        return max(1, min(waiting, room))

    def _take(self, batch: Batch, job: Job, rows: int) -> None:
        stop = job.next_row + rows
        size = job.size_of(stop) - job.size_of(job.next_row)
        batch.pieces.append(Piece(job, job.next_row, stop))
        batch.size += size
        batch.rows += rows
        self._count(job, -size)
        job.next_row = stop
        if stop == job.rows:
            self.discard(job)

    def _size_in_time(self, seconds: float, threads: int) -> int:
        """Return the largest batch that ends within `seconds`, with a margin."""
        cost = self.profile.cost
        if seconds == math.inf or not cost.rate:
            return cost.batch_bytes
        return int((0.8 * seconds * threads - cost.fixed) / cost.rate)

    def _count(self, job: Job, size: int) -> None:
        self.waiting_size += size
        if job.deadline < math.inf:
            self.timed_size += size
