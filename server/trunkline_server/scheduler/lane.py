"""A loaded model as the scheduler sees it, and a call to one."""

import asyncio
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

import trunkline as rt
from trunkline.bounded import Bounded
from trunkline.session.batching import Batching, Padding
from trunkline.session.padded import PaddedRuns
from trunkline_server.scheduler.cost import BATCH_COST, TEXT_BATCH_COST, CostModel
from trunkline_server.scheduler.flow import Flow
from trunkline_server.scheduler.route import Route
from trunkline_server.scheduler.settings import LevelPolicy, QueuePolicy
from trunkline_server.scheduler.work import Job, Piece, Profile
from trunkline_server.telemetry import LevelStats, ModelStats
from trunkline_server.telemetry.stats import Phases

logger = logging.getLogger("trunkline")

MAX_ROUTES = 256


class Session(Protocol):
    """The part of `trunkline.InferenceSession` that the scheduler uses."""

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> list[Any]: ...

    def batching(self, output_names: Sequence[str] | None = None) -> Batching: ...

    def weight_usage(self) -> Mapping[Any, int]: ...


class Lane:
    """The handle of one session in the scheduler."""

    def __init__(self, session: Session, policy: QueuePolicy, stats: ModelStats) -> None:
        self.session = session
        self.padded_runs = PaddedRuns(session) if isinstance(session, rt.InferenceSession) else None
        self.may_compile = isinstance(session, rt.InferenceSession) and len(session.get_providers()) > 1
        """Providers other than the CPU's may compile for a new shape, which must not hold up the event loop."""
        self.policy = policy
        self.stats = stats
        self.retiring = False
        self.outstanding = 0
        """Unanswered requests and unfinished batches."""
        self.drained = asyncio.Event()
        self._routes: Bounded[tuple[str, ...], Route] = Bounded(MAX_ROUTES)
        self._levels: dict[int, tuple[Flow, LevelPolicy, LevelStats]] = {}

        proof = session.batching()
        cost = CostModel(TEXT_BATCH_COST if proof.works_on_strings else BATCH_COST)
        self.profile = Profile(policy.threads, policy.max_batch_rows, cost)
        self.batched = self._merges(proof)
        self.packed = bool((padding := self._padding(proof)) and padding.free)
        reason = "batching is turned off" if policy.batching == "off" else proof.reason
        self.batching_reason = "" if self.batched else reason
        self._report_batching()

    def _report_batching(self) -> None:
        policy, stats = self.policy, self.stats
        asked = policy.batching == "vouch" or (policy.batching == "auto" and policy.batching_requested)
        stats.unbatched_because, stats.batching_declined = self.batching_reason, asked and not self.batched
        fields = {"model": stats.name, "version": stats.version}
        if stats.batching_declined:
            message = "the configuration asks for batching, which could change answers, so requests run singly: %s"
            logger.warning(message, self.batching_reason, extra=fields)
        elif not self.batched:
            logger.info("requests run singly: %s", self.batching_reason, extra=fields)

    def level(self, priority: int) -> tuple[Flow, LevelPolicy, LevelStats]:
        """Return the queue, policy and counters for requests of this priority."""
        if priority not in self._levels:
            self._levels[priority] = (
                Flow(self.profile, priority),
                self.policy.level(priority),
                self.stats.level(priority),
            )
        return self._levels[priority]

    def route(self, outputs: tuple[str, ...]) -> Route:
        if route := self._routes.get(outputs):
            return route
        proof = self.session.batching(outputs)
        return self._routes.put(outputs, Route(outputs, proof, self._merges(proof), self._padding(proof)))

    def _merges(self, proof: Batching) -> bool:
        if self.policy.batching == "off":
            return False
        return proof.rows_independent or (self.policy.batching == "vouch" and not proof.rows_mix)

    def _padding(self, proof: Batching) -> Padding | None:
        return proof.padding if self.policy.packing and self._merges(proof) else None


@dataclass(slots=True)
class Parts:
    """The finished pieces of a call."""

    outputs: dict[int, list[Any]] = field(default_factory=dict)
    """By first row."""
    rows: int = 0
    phases: Phases = field(default_factory=Phases)

    def add(self, piece: Piece, outputs: list[Any], phases: Phases) -> None:
        self.outputs[piece.start] = outputs
        self.rows += piece.stop - piece.start
        self.phases.add(phases)

    def joined(self) -> list[Any]:
        return [
            np.concatenate(column) if isinstance(column[0], np.ndarray) else list(itertools.chain(*column))
            for column in zip(*(self.outputs[start] for start in sorted(self.outputs)))
        ]


@dataclass(slots=True, eq=False)
class Call(Job):
    """A job with its arrays and its caller. Those are assigned, which is several times faster than keywords."""

    lane: Lane = field(init=False)
    route: Route = field(init=False)
    level: LevelStats = field(init=False)
    inputs: Mapping[str, np.ndarray] = field(init=False)
    future: asyncio.Future[list[Any]] = field(init=False)
    timer: asyncio.TimerHandle | None = None
    started: float | None = None
    parts: Parts | None = None
    """Set once a piece of a call that was cut has finished."""
