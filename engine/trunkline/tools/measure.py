"""How far apart two answers are, and how long an answer takes."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trunkline.session.session import InferenceSession
from trunkline.tools.samples import Feed

FLOAT_TOLERANCE = 1e-4
_LEAST_ROUNDS = 3


@dataclass(frozen=True)
class Difference:
    """Answers that cannot be compared as numbers, such as unequal texts, shapes or NaNs, are infinitely far apart."""

    largest: float
    """The largest absolute difference."""
    relative: float
    """That, as a share of the largest expected magnitude."""
    rms: float
    """The norm of the difference, as a share of the norm of what was expected."""
    same_top: float | None = None
    """For a matrix of scores, the share of rows whose highest is in the same place."""


_SAME, _UNLIKE = Difference(0.0, 0.0, 0.0), Difference(math.inf, math.inf, math.inf)


def difference(actual: Sequence[Any], expected: Sequence[Any]) -> Difference:
    """Between the values of one output over several requests."""
    pairs = list(zip(_leaves(actual), _leaves(expected)))
    if len(_leaves(actual)) != len(_leaves(expected)) or any(a.shape != b.shape for a, b in pairs):
        return _UNLIKE
    if not pairs or any(array.dtype.kind in "OUS" for pair in pairs for array in pair):
        return _SAME if all(np.array_equal(a, b) for a, b in pairs) else _UNLIKE
    if all(np.array_equal(a, b) for a, b in pairs):
        return Difference(0.0, 0.0, 0.0, _same_top(pairs))
    got, wanted = (np.concatenate([array.ravel().astype(np.float64) for array in side]) for side in zip(*pairs))
    finite = np.isfinite(wanted)
    if not (np.array_equal(got[~finite], wanted[~finite], equal_nan=True) and np.isfinite(got[finite]).all()):
        return _UNLIKE
    error, wanted = np.abs(got[finite] - wanted[finite]), wanted[finite]
    largest, rms = float(error.max(initial=0)), float(np.linalg.norm(error) / (np.linalg.norm(wanted) or 1))
    if pairs[0][1].dtype.kind in "biu":  # a label or an index is right or wrong, however large it is
        return Difference(largest, math.inf, rms)
    return Difference(largest, largest / (float(np.abs(wanted).max(initial=0)) or 1), rms, _same_top(pairs))


def _leaves(value: Any) -> list[np.ndarray]:
    if isinstance(value, dict):
        return [np.array(list(value), object), np.array(list(value.values()))]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [np.asarray(value)]


def _same_top(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float | None:
    if not all(b.ndim == 2 and b.dtype.kind == "f" and len(b) and b.shape[1] > 1 for _, b in pairs):
        return None
    return float(np.concatenate([a.argmax(1) == b.argmax(1) for a, b in pairs]).mean())


def compare(changed: InferenceSession, original: InferenceSession, feeds: Sequence[Feed]) -> dict[str, Difference]:
    actual, expected = (zip(*(session.run(None, feed) for feed in feeds)) for session in (changed, original))
    return {port.name: difference(a, b) for port, a, b in zip(original.model.outputs, actual, expected)}


def median_seconds(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The calls take turns, so that a change in the machine's load touches them all."""
    for call in calls:
        call()
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + seconds
    while len(times[0]) < _LEAST_ROUNDS or time.perf_counter() < end:
        for call, own in zip(calls, times):
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return [statistics.median(own) for own in times]
