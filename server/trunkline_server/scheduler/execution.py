"""Running one batch: merge the inputs, run the session, and hand each request its rows of the outputs."""

from itertools import accumulate
from time import perf_counter
from typing import Any

import numpy as np

import trunkline as rt
from trunkline.errors import Fail, Terminated
from trunkline.session.batching import Feed
from trunkline_server.scheduler.call import Answer
from trunkline_server.telemetry.stats import Phases

Outcome = list[Any] | BaseException


class Execution:
    """A batch on its way through the engine. It is made on the event loop; `run` may be called on any thread."""

    def __init__(self, answers: list[Answer], feeds: list[Feed], rows: list[int], options: rt.RunOptions) -> None:
        """Each answer has a feed of so many rows: its inputs, or a piece of them."""
        first = answers[0]
        self.lane, self.level, self.route = first.lane, first.kind.level, first.kind.route
        self.answers, self._feeds, self.rows = answers, feeds, rows
        self.options = options
        self.was_warm = self.route.warm
        self.terminated_at: float | None = None
        self.outcomes: list[Outcome] = []
        """One for each answer, after `run`."""
        self.phases = Phases()
        self.clean = True
        """Whether the batch succeeded in one run, so that its time tells its cost."""

    def run(self) -> None:
        self.outcomes = self._run_or_bisect(self.answers, self._feeds, self.rows)
        self._feeds = []

    def _run_or_bisect(self, answers: list[Answer], feeds: list[Feed], rows: list[int]) -> list[Outcome]:
        """Halve a batch that fails until the request at fault is alone, so that only it gets the error."""
        try:
            return self._run_together(feeds, rows, is_piece=rows[0] < answers[0].kind.layout.rows)
        except BaseException as error:
            self.clean = False
            if len(feeds) == 1 or isinstance(error, Terminated):
                return [error] * len(feeds)
        outcomes: list[Outcome] = []
        for half in slice(len(feeds) // 2), slice(len(feeds) // 2, None):
            abandoned = all(answer.done() for answer in answers[half])
            outcomes += (
                [[]] * len(rows[half]) if abandoned else self._run_or_bisect(answers[half], feeds[half], rows[half])
            )
        return outcomes

    def _run_together(self, feeds: list[Feed], rows: list[int], is_piece: bool) -> list[Outcome]:
        padding, phases, began = self.route.padding, self.phases, perf_counter()
        lengths = [feed[padding.mask].shape[1] for feed in feeds] if padding and len(feeds) > 1 else []
        if len(set(lengths)) == 1:
            lengths = []
        join = _stack_padded if lengths else np.concatenate
        feed = feeds[0] if len(feeds) == 1 else {name: join([each[name] for each in feeds]) for name in feeds[0]}
        merged = perf_counter()
        outputs = self._compute(feed, rows, lengths)
        computed = perf_counter()
        results: list[Outcome] = self._split(outputs, rows, lengths) if len(feeds) > 1 or is_piece else [outputs]
        phases.merge += merged - began
        phases.infer += computed - merged
        phases.split += perf_counter() - computed
        return results

    def _compute(self, feed: Feed, rows: list[int], lengths: list[int]) -> list[Any]:
        """`lengths` are the requests' own, or empty if none was padded."""
        route, padded_runs = self.route, self.lane.padded_runs
        if lengths and route.skips_padding and padded_runs:
            self.was_warm, route.padded_warm = route.padded_warm, True
            return padded_runs.run(route.outputs, feed, np.repeat(lengths, rows), self.options)
        return self.lane.session.run(route.outputs, feed, self.options)

    def _split(self, outputs: list[Any], rows: list[int], lengths: list[int]) -> list[Outcome]:
        bounds, padding = [0, *accumulate(rows)], self.route.padding
        spans = list(map(slice, bounds, bounds[1:]))
        columns = []
        for name, output in zip(self.route.outputs, outputs):
            # A proof rules this out; an operator's word does not.
            if getattr(output, "ndim", 1) == 0 or len(output) != bounds[-1]:
                raise Fail(f"the model is vouched for as batchable, but its output '{name}' has no batch axis")
            padded = lengths and padding and name in padding.outputs
            columns.append(map(output.__getitem__, zip(spans, map(slice, lengths)) if padded else spans))
        return list(map(list, zip(*columns)))


def _stack_padded(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate rows, with zeros after those that are shorter than the longest."""
    length = max(array.shape[1:2] for array in arrays)
    stacked = np.zeros((sum(map(len, arrays)), *length, *arrays[0].shape[2:]), arrays[0].dtype)
    row = 0
    for array in arrays:
        stacked[row : row + len(array), *map(slice, array.shape[1:2])] = array
        row += len(array)
    return stacked
