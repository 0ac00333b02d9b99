"""What a run of a model costs, learnt from its runs.

Cost is in thread-seconds (time on the clock times threads) and is predicted from the size of the inputs in bytes,
which grows with rows, tokens and text alike.
"""

import math

BATCH_COST = 0.2
"""What a batch may cost beyond the model's fixed cost. This also bounds the memory that it can touch."""
TEXT_BATCH_COST = 0.004
"""Operators on strings are Python code that holds the GIL and cannot be paused, so their batches must be short."""
FIRST_BATCH_BYTES = 16 * 2**10
MAX_BATCH_BYTES = 32 * 2**20
GROWTH = 8
"""How far past the largest measured size an estimate is trusted."""
INLINE_SECONDS = 0.0005
"""Below this, handing a run to a thread costs a good part of what the run does."""
SPREAD_COST = 0.0005
"""What each thread of a run adds to its time, in waking and waiting."""
AMORTISED = 4
"""A batch is large enough once the rest of its cost is this many times its fixed cost."""

_DECAY = 0.9
_OUTLIER = 4
_QUICK_RUNS_PER_FIT = 16


class CostModel:
    """Fits `fixed + rate * size` to recent runs."""

    def __init__(self, budget: float = BATCH_COST) -> None:
        self._budget = budget
        self.fixed = 0.0
        self.rate = 0.0
        self.largest = 0
        self.batch_bytes = FIRST_BATCH_BYTES
        """The size up to which a batch is filled."""
        self._weight = self._mean_size = self._mean_cost = self._variance = self._covariance = 0.0
        self._quick_runs = 0

    def estimate(self, size: float, runs: float = 1.0) -> float:
        return runs * self.fixed + self.rate * size

    def sure_cost(self, size: int, jobs: int = 1) -> float:
        """Return the cost of some jobs as far as runs have shown it: grounds enough to turn a request away.

        Until runs are large enough to fill the budget, the rate may be no more than overhead divided by a tiny size.
        """
        if self.estimate(self.largest) < self._budget / 2:
            size = min(size, jobs * GROWTH * self.largest)
        # Jobs are expected to merge only as well as recent ones did.
        return self.estimate(size, min(jobs, size / (self._mean_size or 1)))

    def threads_for(self, size: int, limit: int) -> int:
        """Return the thread count that ends a run soonest: `cost / n + SPREAD_COST * n` is least at the root."""
        if not self._weight:
            return limit
        return max(1, min(limit, round(math.sqrt(self.estimate(size) / SPREAD_COST))))

    def ample_size(self) -> float:
        """Return the size from which a larger batch would be hardly more efficient."""
        return AMORTISED * self.fixed / self.rate if self.rate else math.inf

    def observe(self, size: int, seconds: float, threads: int) -> None:
        if seconds * threads < INLINE_SECONDS and self._weight and size <= self.largest:
            # Fitting takes as long as such a run, which says little that is new.
            self._quick_runs += 1
            if self._quick_runs % _QUICK_RUNS_PER_FIT:
                return
        cost = max(seconds * threads, 1e-7)
        if self._weight and size <= self.largest:
            # One run that the operating system held up must not make the server refuse requests.
            cost = min(cost, _OUTLIER * self.estimate(size))
        self._fit(size, cost)
        self.largest = max(self.largest, size)
        # A model with a large fixed cost gains the most from batching, so its budget grows with that cost.
        affordable = max(self._budget, 3 * self.fixed) / self.rate
        self.batch_bytes = int(min(affordable, max(FIRST_BATCH_BYTES, GROWTH * self.largest), MAX_BATCH_BYTES))

    def _fit(self, size: int, cost: float) -> None:
        self._weight = self._weight * _DECAY + 1
        step = 1 / self._weight
        size_error, cost_error = max(size, 1) - self._mean_size, cost - self._mean_cost
        self._mean_size += step * size_error
        self._mean_cost += step * cost_error
        self._variance = (1 - step) * (self._variance + step * size_error * size_error)
        self._covariance = (1 - step) * (self._covariance + step * size_error * cost_error)

        proportional = self._mean_cost / self._mean_size
        if self._covariance > 0 and self._variance > (0.1 * self._mean_size) ** 2:
            self.rate = min(self._covariance / self._variance, proportional)
        elif self.rate:
            # Runs of one size say nothing about the slope: keep the line's shape and move it through them.
            self.rate *= self._mean_cost / self.estimate(self._mean_size)
        else:
            self.rate = proportional
        self.fixed = max(0.0, self._mean_cost - self.rate * self._mean_size)


class Quickness:
    """Which runs may hold up the event loop, among those that differ only in their rows or the length of their text.

    A model's other outputs, or other shapes of as many bytes, may take any time at all, so each has its own record.
    """

    __slots__ = ("_slow_streak", "max_size")

    def __init__(self) -> None:
        self.max_size = -1
        """The size up to which a run is known to end within `INLINE_SECONDS`."""
        self._slow_streak = 0

    def observe(self, size: int, cost: float) -> None:
        """Noise only ever slows a run, so one quick run is proof and only several slow ones undo it."""
        if cost < INLINE_SECONDS:
            headroom = min(GROWTH, INLINE_SECONDS / max(cost, 1e-7))
            self.max_size = max(self.max_size, int(size * headroom))
        if size <= self.max_size:
            self._slow_streak = self._slow_streak + 1 if cost > 2 * INLINE_SECONDS else 0
            if self._slow_streak >= 3:
                self.max_size, self._slow_streak = size // 2 - 1, 0
