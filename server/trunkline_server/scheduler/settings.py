"""What an operator can set: limits for the server, and a queueing policy for each model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

LOWEST_PRIORITY = 1000
"""Larger numbers count as this one, which bounds the queues that callers can create."""


@dataclass(frozen=True, slots=True)
class SchedulerLimits:
    threads: int = 0
    """Threads that all runs share; 0 is the engine's default."""
    max_queued_seconds: float = 10.0
    """A request that would wait longer than this is refused."""
    max_queued_bytes: int = 512 * 2**20
    """Inputs held for unanswered requests."""
    guaranteed_share: float = 0.05
    """The fraction of compute time that is kept for levels that more urgent work would starve."""
    hang_seconds: float = 60.0
    """A run that takes longer than this, and far longer than expected, fails the liveness check."""


@dataclass(frozen=True, slots=True)
class LevelPolicy:
    timeout: float = 0.0
    """Seconds; 0 is no limit."""
    allow_timeout_override: bool = True
    """Whether a request may ask for a shorter timeout."""
    delay_on_timeout: bool = False
    """Whether a request that times out goes behind the others, instead of failing."""
    max_queue_size: int = 0

    def timeout_for(self, asked: float) -> float:
        if asked and self.allow_timeout_override:
            return min(asked, self.timeout or asked)
        return self.timeout


@dataclass(frozen=True, slots=True)
class QueuePolicy:
    default_priority: int = 5
    priority_levels: int = 0
    """If set, a priority past it means the default one, as in Triton."""
    batching: Literal["auto", "off", "vouch"] = "auto"
    batching_requested: bool = False
    """Whether a Triton configuration asks for batching, and so must be told when it gets none."""
    packing: bool = True
    max_batch_rows: int = 0
    threads: int = 0
    default_level: LevelPolicy = LevelPolicy()
    levels: Mapping[int, LevelPolicy] = field(default_factory=dict)

    def priority_for(self, asked: int) -> int:
        if not asked or 0 < self.priority_levels < asked:
            asked = self.default_priority
        return min(asked, LOWEST_PRIORITY)

    def level(self, priority: int) -> LevelPolicy:
        return self.levels.get(priority, self.default_level)
