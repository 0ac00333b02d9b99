"""Running sums and products."""

from collections.abc import Callable

import numpy as np

from trunkline.graph import Node
from trunkline.ops import rules
from trunkline.ops.registry import AxisMap, op
from trunkline.ops.rules import widened

Array = np.ndarray


def _running_axes(node: Node) -> list[AxisMap | None]:
    rank = node.input(0).rank
    return [rules.all_but(rank, rules.normal_axis(rules.scalar(node.input(1)), rank)), None]


def _running(
    accumulate: Callable[..., Array], neutral: int, x: Array, axis: Array, exclusive: int, reverse: int
) -> Array:
    along = rules.normal_axis(rules.scalar(axis), x.ndim)
    steps = np.moveaxis(widened(x), along, -1)[..., :: -1 if reverse else 1]
    totals = accumulate(steps, axis=-1, dtype=steps.dtype)
    if exclusive:
        totals = np.concatenate([np.full_like(totals[..., :1], neutral), totals[..., :-1]], axis=-1)
    return np.moveaxis(totals[..., :: -1 if reverse else 1], -1, along).astype(x.dtype, copy=False)


@op("CumSum", shape=rules.like_input, axes=_running_axes)
def cumulative_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _running(np.cumsum, 0, x, axis, exclusive, reverse)


@op("CumProd", shape=rules.like_input, axes=_running_axes)
def cumulative_product(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _running(np.cumprod, 1, x, axis, exclusive, reverse)


@op("LogCumSumExp", shape=rules.like_input, axes=rules.mixes_along_axis)
def log_cumulative_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return np.logaddexp.accumulate(x, rules.normal_axis(axis, x.ndim), np.float64).astype(x.dtype)
