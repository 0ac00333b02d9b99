"""A request to a model: the future that its caller holds, and the job that it becomes if it has to queue."""

import asyncio
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trunkline.session.batching import Feed
from trunkline_server.scheduler.lane import Kind, Lane
from trunkline_server.scheduler.work import Job, Piece
from trunkline_server.telemetry.stats import Phases


class Answer(asyncio.Future[list[Any]]):
    """The scheduler assigns the fields, which is several times faster than passing them through a constructor."""

    __slots__ = ("arrived", "call", "deadline", "inputs", "kind", "lane", "on_cancel", "size", "started", "timeout")

    lane: Lane
    inputs: Feed
    """This and the lane are dropped when it is done, so that whoever keeps it keeps neither arrays nor a model."""
    kind: Kind
    size: int
    arrived: float
    timeout: float
    deadline: float | None
    on_cancel: Callable[["Answer"], None]
    call: "Call | None"
    """Set while it is queued, or in a batch that came from the queue."""
    started: float
    """When its compute began, or 0 until then."""

    @property
    def priority(self) -> int:
        return self.kind.flow.priority

    def due(self) -> float:
        """Return when its timeout or its deadline passes, whichever is first."""
        timeout = self.kind.policy.timeout_for(self.timeout) or math.inf
        return min(self.arrived + timeout, self.binding_deadline())

    def binding_deadline(self) -> float:
        return math.inf if self.deadline is None else self.deadline

    def cancel(self, msg: Any = None) -> bool:
        """Tell the scheduler at once. A done callback would cost every request a turn of the loop."""
        cancelled = super().cancel(msg)
        if cancelled:
            self.on_cancel(self)
        return cancelled


def quick_batch_count(answers: list[Answer], until: float) -> int:
    """Return how many of one flow's requests make a batch that can run on the event loop, by `until`; or else 0."""
    first = answers[0].kind
    key, profile, rows = first.layout.exact_key, first.flow.profile, 1
    for kind in {answer.kind for answer in answers}:
        if not kind.predictable or kind.layout.exact_key != key:
            return 0
        rows = max(rows, kind.layout.rows)
    timed = answers if first.policy.timeout else [each for each in answers if each.timeout or each.deadline is not None]
    if timed and min(map(Answer.due, timed)) < until:
        return 0
    if key is None:
        return int(all(answer.size <= answer.kind.layout.quickness.max_size for answer in answers))
    if sum([answer.size for answer in answers]) > first.layout.quickness.max_size:
        return 0
    return profile.max_rows // rows if profile.max_rows else len(answers)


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


class Call(Job):
    __slots__ = ("answer", "parts", "timer")

    def __init__(self, answer: Answer) -> None:
        kind, layout, due = answer.kind, answer.kind.layout, answer.due()
        may_expire = due == answer.binding_deadline() or not kind.policy.delay_on_timeout
        key, padding = layout.merge_key(answer.inputs), kind.route.max_padding
        quickness = layout.quickness if kind.predictable else None
        super().__init__(kind.flow, answer.arrived, answer.size, layout.rows, key, due, padding, may_expire, quickness)
        self.answer = answer
        self.timer: asyncio.TimerHandle | None = None
        self.parts: Parts | None = None
        """Set once a piece of a call that was cut has finished."""

    def feed(self, start: int, stop: int) -> Feed:
        inputs = self.answer.inputs
        return inputs if stop - start == self.rows else {name: array[start:stop] for name, array in inputs.items()}
