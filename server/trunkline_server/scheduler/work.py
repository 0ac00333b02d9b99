"""The units that the policy moves about: a model's profile, jobs and batches."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from trunkline_server.scheduler.cost import CostModel, Quickness

if TYPE_CHECKING:
    from trunkline_server.scheduler.flow import Flow


@dataclass(slots=True, eq=False)
class Profile:
    """What the policy knows of a model."""

    max_threads: int = 0
    max_rows: int = 0
    cost: CostModel = field(default_factory=CostModel)


@dataclass(slots=True, eq=False)
class Job:
    """A request, without its arrays."""

    flow: "Flow"
    arrived: float
    size: int
    rows: int = 1
    merge_key: Hashable = None
    """Jobs with equal keys may share a batch, and may be cut between rows. A job with none runs whole and alone."""
    deadline: float = math.inf
    max_padding: float = math.inf
    """How many times its real size a batch may be, once its rows are padded to the longest."""
    may_expire: bool = True
    """False if the deadline only orders the job: when it passes, the job is delayed and does not fail."""
    quickness: Quickness | None = None
    """None unless its cost follows from its size, so that it can be trusted not to block the event loop."""
    next_row: int = 0
    """The first row that no batch has taken."""
    ticket: int = 0
    """Names the job's current place in its queue."""
    settled: bool = False
    """Whether its caller has an answer or an error, or has left."""

    def size_of(self, rows: int) -> int:
        return self.size * rows // self.rows

    @property
    def waiting_size(self) -> int:
        return self.size - self.size * self.next_row // self.rows


class Piece(NamedTuple):
    job: Job
    start: int
    stop: int


@dataclass(slots=True, eq=False)
class Batch:
    flow: "Flow"
    pieces: list[Piece]
    size: int
    rows: int
    deadline: float
    threads: int = 1
    inline: bool = False
    expected_cost: float = 0.0
    running: bool = True
    resumed: float = 0.0
    ran: float = 0.0
    """Seconds on the clock, pauses left out."""

    @property
    def abandoned(self) -> bool:
        return all(piece.job.settled for piece in self.pieces)

    @property
    def remaining_cost(self) -> float:
        return max(0.0, self.expected_cost - self.ran * self.threads)
