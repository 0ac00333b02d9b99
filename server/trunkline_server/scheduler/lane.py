"""A loaded model as the scheduler sees it."""

import asyncio
import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import trunkline as rt
from trunkline.bounded import Bounded
from trunkline.session.batching import Batching, Feed, Padding
from trunkline.session.padded import PaddedRuns
from trunkline_server.scheduler.cost import BATCH_COST, TEXT_BATCH_COST, CostModel
from trunkline_server.scheduler.flow import Flow
from trunkline_server.scheduler.route import Layout, Route
from trunkline_server.scheduler.settings import LevelPolicy, QueuePolicy
from trunkline_server.scheduler.work import Profile
from trunkline_server.telemetry import LevelStats, ModelStats

logger = logging.getLogger("trunkline")

MAX_ROUTES = 256
MAX_KINDS = 2048


class Session(Protocol):
    """The part of `trunkline.InferenceSession` that the scheduler uses."""

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> list[Any]: ...

    def batching(self, output_names: Sequence[str] | None = None) -> Batching: ...

    def weight_usage(self) -> Mapping[Any, int]: ...


@dataclass(frozen=True, slots=True, eq=False)
class Kind:
    """All that follows from a request's outputs, priority and shapes, worked out once for every request like it."""

    route: Route
    layout: Layout
    flow: Flow
    policy: LevelPolicy
    level: LevelStats
    predictable: bool


class Lane:
    """The handle of one session in the scheduler."""

    def __init__(self, session: Session, policy: QueuePolicy, stats: ModelStats) -> None:
        self.session = session
        self.padded_runs = PaddedRuns(session) if isinstance(session, rt.InferenceSession) else None
        self._may_compile = isinstance(session, rt.InferenceSession) and len(session.get_providers()) > 1
        """Providers other than the CPU's may compile for a new shape, which must not hold up the event loop."""
        self.policy = policy
        self.stats = stats
        self.retiring = False
        self.outstanding = 0
        """Unanswered requests and unfinished batches."""
        self.drained = asyncio.Event()
        self._routes: Bounded[tuple[str, ...], Route] = Bounded(MAX_ROUTES)
        self._kinds: Bounded[Hashable, Kind] = Bounded(MAX_KINDS)
        self._flows: dict[int, Flow] = {}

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

    def kind_of(self, inputs: Feed, outputs: tuple[str, ...], priority: int, most_urgent: int) -> Kind:
        key: tuple[Any, ...] = (outputs, priority, most_urgent)
        for name, array in inputs.items():
            key += name, array.dtype, array.shape
        if kind := self._kinds.get(key):
            return kind
        route, priority = self._route(outputs), max(self.policy.priority_for(priority), most_urgent)
        if priority not in self._flows:
            self._flows[priority] = Flow(self.profile, priority)
        layout, policy, level = route.layout_of(inputs), self.policy.level(priority), self.stats.level(priority)
        predictable = layout.predictable and not self._may_compile
        return self._kinds.put(key, Kind(route, layout, self._flows[priority], policy, level, predictable))

    def _route(self, outputs: tuple[str, ...]) -> Route:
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
