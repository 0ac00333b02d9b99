"""Running one batch: merge the inputs, run the session, and hand each piece its rows of the outputs."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

import trunkline as rt
from trunkline.errors import Fail, Terminated
from trunkline_server.scheduler.lane import Call, Lane
from trunkline_server.scheduler.work import Batch, Piece
from trunkline_server.telemetry.stats import Phases

Outcome = list[Any] | BaseException


@dataclass(slots=True)
class _Slice:
    """A piece with its arrays, which stay valid here when its call is settled and lets go of them."""

    piece: Piece
    inputs: dict[str, np.ndarray]
    rows: int
    whole: bool


@dataclass(slots=True)
class Report:
    outcomes: list[tuple[Piece, Outcome]] = field(default_factory=list)
    phases: Phases = field(default_factory=Phases)
    clean: bool = True
    """Whether the batch succeeded in one run, so that its time tells its cost."""


class Execution:
    """A batch on its way through the engine. It is made on the event loop; `run` may be called on any thread."""

    def __init__(self, batch: Batch, options: rt.RunOptions) -> None:
        first = cast(Call, batch.pieces[0].job)
        self.batch = batch
        self.lane: Lane = first.lane
        self.level = first.level
        self.route = first.route
        self.was_warm = first.route.warm
        self.options = options
        self.options.threads = batch.threads
        self.report = Report()
        self.terminated_at: float | None = None
        self._slices = [_slice(piece) for piece in batch.pieces]

    def run(self) -> None:
        self._run_or_bisect(self._slices)
        self._slices = []

    def _run_or_bisect(self, slices: list[_Slice]) -> None:
        """Halve a batch that fails until the request at fault is alone, so that only it gets the error."""
        if not slices:
            return
        try:
            results = self._run_together(slices)
        except BaseException as error:
            self.report.clean = False
            if len(slices) == 1 or isinstance(error, Terminated):
                self.report.outcomes += [(part.piece, error) for part in slices]
                return
        else:
            self.report.outcomes += zip([part.piece for part in slices], results)
            return
        middle = len(slices) // 2
        for half in (slices[:middle], slices[middle:]):
            self._run_or_bisect([part for part in half if not part.piece.job.settled])

    def _run_together(self, slices: list[_Slice]) -> list[list[Any]]:
        phases = self.report.phases
        began = time.perf_counter()
        feed = slices[0].inputs if len(slices) == 1 else _merge(slices)
        merged = time.perf_counter()
        outputs = self._compute(feed, slices)
        computed = time.perf_counter()
        results = [outputs] if len(slices) == 1 and slices[0].whole else self._split(outputs, slices)
        phases.merge += merged - began
        phases.infer += computed - merged
        phases.split += time.perf_counter() - computed
        return results

    def _compute(self, feed: dict[str, np.ndarray], slices: list[_Slice]) -> list[Any]:
        route, padded_runs = self.route, self.lane.padded_runs
        if route.skips_padding and route.padding and padded_runs:
            lengths = [part.inputs[route.padding.mask].shape[1] for part in slices]
            if len(set(lengths)) > 1:
                self.was_warm, route.padded_warm = route.padded_warm, True
                by_row = np.repeat(lengths, [part.rows for part in slices])
                return padded_runs.run(route.outputs, feed, by_row, self.options)
        return self.lane.session.run(route.outputs, feed, self.options)

    def _split(self, outputs: list[Any], slices: list[_Slice]) -> list[list[Any]]:
        stops = list(itertools.accumulate(part.rows for part in slices))
        padding = self.route.padding
        columns = []
        for name, output in zip(self.route.outputs, outputs):
            # A proof rules this out; an operator's word does not.
            if getattr(output, "ndim", 1) == 0 or len(output) != stops[-1]:
                raise Fail(f"the model is vouched for as batchable, but its output '{name}' has no batch axis")
            column = [output[stop - part.rows : stop] for part, stop in zip(slices, stops)]
            if padding and name in padding.outputs and len(slices) > 1:
                column = [rows[:, : part.inputs[padding.mask].shape[1]] for part, rows in zip(slices, column)]
            columns.append(column)
        return list(map(list, zip(*columns)))


def _slice(piece: Piece) -> _Slice:
    call, rows = cast(Call, piece.job), piece.stop - piece.start
    if rows == call.rows:
        return _Slice(piece, cast(dict[str, np.ndarray], call.inputs), rows, True)
    return _Slice(piece, {name: array[piece.start : piece.stop] for name, array in call.inputs.items()}, rows, False)


def _merge(slices: list[_Slice]) -> dict[str, np.ndarray]:
    return {name: _stack([part.inputs[name] for part in slices]) for name in slices[0].inputs}


def _stack(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate rows. Lengths differ only where the merge key allowed padding, and then zeros fill the rest."""
    lengths = {array.shape[1:2] for array in arrays}
    if len(lengths) == 1:
        return np.concatenate(arrays)
    stacked = np.zeros((sum(map(len, arrays)), *max(lengths), *arrays[0].shape[2:]), arrays[0].dtype)
    row = 0
    for array in arrays:
        stacked[row : row + len(array), : array.shape[1]] = array
        row += len(array)
    return stacked
