"""Where a model's time goes, over several runs, and how much arithmetic each kernel does in it."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trunkline.graph import Node
from trunkline.graph.dims import evaluator, symbols_in
from trunkline.ops.fused import ATTENTION, PACKED_ATTENTION
from trunkline.ops.registry import INTERNAL
from trunkline.providers.run import Timing
from trunkline.session.options import RunOptions
from trunkline.session.session import InferenceSession
from trunkline.tools.describe import kernel_label
from trunkline.tools.measure import median_seconds
from trunkline.tools.samples import Feed

_LEAST_RUNS, _MOST_RUNS = 3, 200


@dataclass(frozen=True)
class Cost:
    name: str
    operators: str
    calls: int
    seconds: float
    """The median over the runs."""
    share: float
    gflops: float | None
    """Billions of multiplications and additions a second, as the operator's definition counts them; only products
    have a figure. A kernel that saves arithmetic, such as Winograd's, can pass the processor's peak."""


@dataclass(frozen=True)
class Profile:
    shapes: dict[str, tuple[int, ...]]
    seconds: float
    """The median of whole runs, without the profiler."""
    gflops: float | None
    by_operator: list[Cost]
    by_node: list[Cost]


@dataclass
class _Tally:
    durations: list[float]
    operators: str = ""
    calls: int = 0
    work: int = 0


def profile(session: InferenceSession, feed: Feed, seconds: float) -> tuple[Profile, list[Timing]]:
    """Also gives the timings of one typical run, for a trace."""
    (whole,) = median_seconds([lambda: session.run(None, feed)], seconds / 2)
    runs, end = list[list[Timing]](), time.perf_counter() + seconds / 2
    while len(runs) < _LEAST_RUNS or (time.perf_counter() < end and len(runs) < _MOST_RUNS):
        options = RunOptions()
        options.timings = []
        session.run(None, feed, options)
        runs.append(_joined(options.timings))
    work = sum(map(_operations, runs[0]))
    shapes = {name: array.shape for name, array in feed.items()}
    result = Profile(shapes, whole, work / whole / 1e9 or None, _costs(runs, False), _costs(runs, True))
    return result, sorted(runs, key=lambda run: sum(t.end_ns - t.start_ns for t in run))[len(runs) // 2]


def _joined(timings: Sequence[Timing]) -> list[Timing]:
    """A node may take several kernels in a row, such as a copy and then a product. They count as one call."""
    groups = (list(group) for _, group in itertools.groupby(timings, lambda timing: timing.nodes[0]))
    return [group[-1]._replace(start_ns=group[0].start_ns) for group in groups]


def _costs(runs: Sequence[Sequence[Timing]], by_node: bool) -> list[Cost]:
    tallies: dict[Any, _Tally] = defaultdict(lambda: _Tally([0.0] * len(runs)))
    for number, run in enumerate(runs):
        for timing in run:
            first = timing.nodes[0]
            tally = tallies[first if by_node else _operator(timing.nodes)]
            tally.durations[number] += (timing.end_ns - timing.start_ns) / 1e9
            if number == 0:
                tally.calls, tally.work = tally.calls + 1, tally.work + _operations(timing)
                tally.operators = kernel_label([node.kind for node in timing.nodes]) if by_node else ""
    medians = {key: statistics.median(tally.durations) for key, tally in tallies.items()}
    total = sum(medians.values()) or 1
    costs = [
        Cost(
            key.name if by_node else key,
            tally.operators or key,
            tally.calls,
            medians[key],
            medians[key] / total,
            tally.work / medians[key] / 1e9 if tally.work and medians[key] else None,
        )
        for key, tally in tallies.items()
        if tally.calls
    ]
    return sorted(costs, key=lambda cost: -cost.seconds)


def _operator(nodes: Sequence[Node]) -> str:
    """A product with its epilogue goes by the product's name; other fused kernels by all that is in them."""
    return kernel_label([node.kind for node in (nodes[:1] if _multiplications(nodes[0]) else nodes)])


def _operations(timing: Timing) -> int:
    dims = _multiplications(timing.nodes[0])
    return 2 * math.prod(evaluator(dims)(timing.sizes)) if dims and symbols_in(dims) <= timing.sizes.keys() else 0


def _multiplications(node: Node) -> tuple[Any, ...]:
    """Sizes whose product is the count; empty for a node that is not a product."""
    if not all(value.type.is_tensor for value in (*node.operands, node.output)):
        return ()
    shapes = [value.shape for value in node.operands]
    if node.kind in ("MatMul", "MatMulInteger"):
        return (*node.output.shape, shapes[0][-1])
    if node.kind in ("Conv", "ConvInteger"):
        return (*node.output.shape, *shapes[1][1:])
    if node.kind == ATTENTION:
        return (*node.output.shape[:3], shapes[1][2], shapes[1][3] + shapes[2][3])
    if node.kind == PACKED_ATTENTION:  # as if every row were of the full length
        return (*node.output.shape[:3], shapes[5][1], shapes[1][3] + shapes[2][3])
    if node.domain == INTERNAL and node.op.endswith("Steps"):
        return (*shapes[0][:2], *shapes[1])
    return ()
