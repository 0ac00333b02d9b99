"""Triton's classification extension: an output's best classes in place of its scores."""

import math
from collections.abc import Sequence

import numpy as np

from trunkline_server.errors import InvalidRequest


def top_classes(name: str, scores: np.ndarray, count: int, labels: Sequence[str], batched: bool) -> np.ndarray:
    """Return "score:index" or "score:index:label" strings, best first: `count` of them, for each row if `batched`."""
    if scores.dtype.hasobject or scores.dtype.kind == "b":
        raise InvalidRequest(f"output '{name}' does not hold numbers, so it cannot be asked for as a classification")
    batch_shape = scores.shape[: int(batched)]
    rows = scores.reshape(math.prod(batch_shape), math.prod(scores.shape[len(batch_shape) :]))
    if rows.dtype.kind in "iu":
        number_format, descending = "d", ~rows  # negation would overflow
    else:
        rows = rows.astype(np.float64)
        number_format, descending = "f", -rows
    best = np.argsort(descending, axis=1, kind="stable")[:, :count]
    texts = [
        f"{score:{number_format}}:{index}" + (f":{labels[index]}" if index < len(labels) and labels[index] else "")
        for score, index in zip(np.take_along_axis(rows, best, 1).ravel().tolist(), best.ravel().tolist())
    ]
    return np.array(texts, object).reshape(*batch_shape, best.shape[1])
