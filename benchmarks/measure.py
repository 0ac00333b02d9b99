"""Fair timing of several contenders in one process, and the distance between their answers."""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import psutil

FLOAT_TOLERANCE = 1e-4
MIN_ROUNDS = 3
TURN_SECONDS = 0.15


def add_threads_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=int,
        choices=range(1, psutil.cpu_count() + 1),
        metavar="N",
        default=psutil.cpu_count(logical=False),
        help="for every contender (default: %(default)s, the physical cores)",
    )


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def wait_until_idle(window: float = 0.02, patience: float = 2.0) -> None:
    """Return once this process has stopped using the CPU: thread pools spin for a while after their last run."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(window)
        if time.process_time() - used < 0.1 * window:
            return
    raise RuntimeError(f"threads are still spinning {patience} s after the last run, so timings would be unfair")


def _take_turn(call: Callable[[], object]) -> float:
    """The median time of a burst of calls. Where calls are short, this discounts waking threads and caches."""
    wait_until_idle()
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < TURN_SECONDS:
        call()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def interleave(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Median seconds a call. Contenders take turns in rotating order, so that drift in the machine hits all alike."""
    names = list(calls)
    turns: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.monotonic() + seconds
    while len(turns[names[0]]) < MIN_ROUNDS or time.monotonic() < deadline:
        for name in names:
            turns[name].append(_take_turn(calls[name]))
        names.append(names.pop(0))
    return {name: statistics.median(times) for name, times in turns.items()}


def relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst output's relative L2 error; infinite for a NaN, or a difference in count, shape or dtype."""
    if [(a.shape, a.dtype) for a in actual] != [(e.shape, e.dtype) for e in expected]:
        return math.inf
    errors = []
    for ours, theirs in zip(actual, expected):
        exact = theirs.astype(np.float64)
        # Not np.linalg.norm, which would wake the BLAS thread pool beside the contenders'.
        errors.append(math.sqrt(np.square(ours - exact).sum() / (np.square(exact).sum() or 1.0)))
    return math.inf if any(map(math.isnan, errors)) else max(errors)
