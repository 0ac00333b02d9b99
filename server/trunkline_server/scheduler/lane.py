"""A loaded model as the scheduler sees it, and which of its requests may share a batch."""

import asyncio
import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from trunkline.session.batching import Batching, Padding
from trunkline_server.scheduler.settings import LevelPolicy, QueuePolicy
from trunkline_server.scheduler.work import Job, Profile
from trunkline_server.telemetry import LevelStats, ModelStats
from trunkline_server.telemetry.stats import Phases

logger = logging.getLogger("trunkline")

MAX_ROUTES = 256
_PADDED = "padded"


class Session(Protocol):
    """The part of `trunkline.InferenceSession` that the scheduler uses."""

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> list[Any]: ...

    def batching(self, output_names: Sequence[str] | None = None) -> Batching: ...

    def weight_usage(self) -> Mapping[Any, int]: ...


@dataclass(slots=True, eq=False)
class Route:
    """How requests for one list of outputs run. Whether rows stay apart depends on which outputs are wanted."""

    outputs: tuple[str, ...]
    merges: bool
    padding: Padding | None
    predictable: bool
    warm: bool = False
    """The first run plans and compiles, so it says nothing of the cost and must not be on the event loop."""


class Lane:
    """The handle of one session in the scheduler."""

    def __init__(self, session: Session, policy: QueuePolicy, stats: ModelStats) -> None:
        self.session = session
        self.policy = policy
        self.stats = stats
        self.profile = Profile(policy.threads, policy.max_batch_rows)
        self.retiring = False
        self.outstanding = 0
        """Unanswered requests and unfinished batches."""
        self.drained = asyncio.Event()
        self._routes: dict[tuple[str, ...], Route] = {}
        self._levels: dict[int, tuple[LevelPolicy, LevelStats]] = {}

        proof = session.batching()
        self.batched = self._merges(proof)
        self.packed = self._padding(proof) is not None
        self.batching_reason = (
            "" if self.batched else "batching is turned off" if policy.batching == "off" else proof.reason
        )
        asked = policy.batching == "vouch" or (policy.batching == "auto" and policy.batching_requested)
        stats.batched, stats.batching_declined = self.batched, asked and not self.batched
        if stats.batching_declined:
            message = "the configuration asks for batching, which could change answers, so requests run singly: %s"
            logger.warning(message, proof.reason, extra={"model": stats.name, "version": stats.version})

    def level(self, priority: int) -> tuple[LevelPolicy, LevelStats]:
        if priority not in self._levels:
            self._levels[priority] = self.policy.level(priority), self.stats.level(priority)
        return self._levels[priority]

    def route(self, outputs: tuple[str, ...]) -> Route:
        if outputs not in self._routes:
            proof = self.session.batching(outputs)
            if len(self._routes) >= MAX_ROUTES:
                del self._routes[next(iter(self._routes))]
            self._routes[outputs] = Route(outputs, self._merges(proof), self._padding(proof), proof.predictable)
        return self._routes[outputs]

    def _merges(self, proof: Batching) -> bool:
        if self.policy.batching == "off":
            return False
        return proof.rows_independent or (self.policy.batching == "vouch" and not proof.rows_mix)

    def _padding(self, proof: Batching) -> Padding | None:
        return proof.padding if self.policy.packing and self._merges(proof) else None


@dataclass(slots=True, eq=False, kw_only=True)
class Call(Job):
    """A job with its arrays and its caller."""

    lane: Lane
    route: Route
    level: LevelStats
    inputs: Mapping[str, np.ndarray]
    future: asyncio.Future[list[Any]]
    timer: asyncio.TimerHandle | None = None
    started: float | None = None
    parts: dict[int, list[Any]] = field(default_factory=dict)
    """Outputs of the finished pieces of a call that was cut, by first row."""
    rows_done: int = 0
    spent: Phases = field(default_factory=Phases)


def size_in_bytes(inputs: Mapping[str, np.ndarray]) -> int:
    size = 0
    for array in inputs.values():
        size += array.nbytes
        if array.dtype.hasobject:
            size += sum(map(len, array.flat))
    return size


def rows_and_merge_key(route: Route, inputs: Mapping[str, np.ndarray]) -> tuple[int, Hashable]:
    """Return a request's row count, and what it must have in common with its batch-mates (None: it runs alone)."""
    counts = {array.shape[:1] for array in inputs.values()}
    if len(counts) != 1 or counts <= {(), (0,)}:
        return 1, None
    ((rows,),) = counts
    if not route.merges:
        return rows, None
    padded = route.padding.inputs if route.padding and _may_pad(route.padding, inputs) else ()
    layout = [
        (name, array.dtype, (_PADDED, array.shape[2:]) if name in padded else array.shape[1:])
        for name, array in inputs.items()
    ]
    return rows, (route, frozenset(layout))


def _may_pad(padding: Padding, inputs: Mapping[str, np.ndarray]) -> bool:
    """Padding changes nothing only under a mask of zeros and ones that leaves every row a token to attend to."""
    mask = inputs.get(padding.mask)
    if mask is None or mask.ndim != 2 or not mask.size:
        return False
    if any(name not in inputs or inputs[name].shape[:2] != mask.shape for name in padding.inputs):
        return False
    ones = mask == 1
    count = np.count_nonzero(ones)
    return count == mask.size or (count == np.count_nonzero(mask) and bool(ones.any(axis=1).all()))
