"""Operators that read an image at positions that the data gives."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from trunkline.graph import Node, Type, facts
from trunkline.ops.conv import add_bias
from trunkline.ops.limits import check_tensor
from trunkline.ops.registry import AxisMap, op
from trunkline.ops.resize import cubic_weights, linear_weights
from trunkline.ops.rules import widened
from trunkline.ops.windows import window

Taps: TypeAlias = list[tuple[np.ndarray, np.ndarray]]
"""Along one axis: the indices that positions read, each with its weights."""


def _reflected(position: np.ndarray, size: int, align_corners: int) -> np.ndarray:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    return low + span - np.abs((position - low) % (2 * span) - span) if span else np.zeros_like(position)


def _taps(position: np.ndarray, size: int, mode: str, padding: str = "zeros", align_corners: int = 0) -> Taps:
    if padding == "reflection" and mode != "cubic":
        position = _reflected(position, size, align_corners)
    if padding != "zeros" and mode != "cubic":
        position = position.clip(0, size - 1)
    if mode == "nearest":
        pairs = [(np.rint(position), np.ones_like(position))]
    else:
        weigh, steps = (cubic_weights, (-1, 0, 1, 2)) if mode == "cubic" else (linear_weights, (0, 1))
        pairs = [(index, weigh(position - index)) for index in (np.floor(position) + step for step in steps)]
    if padding == "zeros":
        pairs = [(index, np.where((index >= 0) & (index < size), weight, 0)) for index, weight in pairs]
    elif padding == "reflection":
        pairs = [(_reflected(index, size, align_corners), weight) for index, weight in pairs]
    return [(np.fmin(np.fmax(index, 0), size - 1).astype(np.int64), weight) for index, weight in pairs]


def _sampled(images: np.ndarray, taps: Sequence[Taps]) -> np.ndarray:
    """[batch, channels, *spatial] read at positions of shape [batch, *any], as [batch, channels, *any]."""
    shape = taps[0][0][0].shape
    rows = np.arange(len(images), like=images).reshape(-1, *(1,) * (len(shape) - 1))
    total = np.zeros(check_tensor((*shape, images.shape[1]), images.dtype), images.dtype, like=images)
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner)
        total += np.moveaxis(images, 1, -1)[rows, *indices] * np.expand_dims(math.prod(weights), -1)
    return np.moveaxis(total, -1, 1)


def _grid_sample_type(node: Node) -> Type:
    x, grid = node.input(0), node.input(1)
    problem = f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}"
    facts.require_equal(grid.rank, x.rank, problem)
    facts.require_equal(grid.shape[0], x.shape[0], problem)
    facts.require_equal(grid.shape[-1], x.rank - 2, problem)
    return Type(x.dtype, (*x.shape[:2], *grid.shape[1:-1]))


def _grid_sample_axes(node: Node) -> list[AxisMap]:
    rank = node.input(0).rank
    return [(0, 1, *(None,) * (rank - 2)), (0, *range(2, rank), None)]


@op("GridSample", since=16, shape=_grid_sample_type, axes=_grid_sample_axes)
def grid_sample(
    x: np.ndarray, grid: np.ndarray, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> np.ndarray:
    mode = mode.removeprefix("bi")
    if mode not in ("nearest", "linear", "cubic") or padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"unknown mode {mode!r} or padding_mode {padding_mode!r}")
    if (grid.ndim, len(grid), grid.shape[-1]) != (x.ndim, len(x), x.ndim - 2):
        raise ValueError(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = widened(grid[..., -1 - axis]) + 1
        position = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        taps.append(_taps(position, size, mode, padding_mode, align_corners))
    values = x.astype(np.float64) if x.dtype.kind in "iub" else widened(x)
    return _sampled(values, taps).astype(x.dtype, order="C")


def _deform_conv_type(node: Node) -> Type:
    x, w, offset = node.operands[:3]
    return Type(x.dtype, (x.shape[0], w.shape[0], *offset.shape[2:]))


def _deform_conv_axes(node: Node) -> list[AxisMap | None]:
    return [v and (None if i in (1, 3) else 0, *(None,) * (v.rank - 1)) for i, v in enumerate(node.inputs)]


@op("DeformConv", since=19, shape=_deform_conv_type, axes=_deform_conv_axes)
def deform_conv(
    x: np.ndarray,
    w: np.ndarray,
    offset: np.ndarray,
    bias: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attrs: Any,
) -> np.ndarray:
    geometry, rank = window(x.shape[2:], w.shape[2:], attrs), x.ndim - 2
    output, images, area = tuple(map(int, geometry.output)), len(x) * offset_group, math.prod(w.shape[2:])
    if offset.shape[2:] != output:
        raise ValueError(f"the offsets must cover an output of size {list(output)}")
    offsets, taps = widened(offset).reshape(images, area, rank, math.prod(output)), []
    within, starts = np.indices(geometry.kernel).reshape(rank, -1, 1), np.indices(output).reshape(rank, 1, -1)
    for axis, size in enumerate(x.shape[2:]):
        plain = within[axis] * geometry.dilations[axis] + starts[axis] * geometry.strides[axis]
        plain = np.asarray(plain - int(geometry.pads_before[axis]), offsets.dtype, like=x)
        taps.append(_taps(offsets[:, :, axis] + plain, size, "linear"))
    columns = _sampled(widened(x).reshape(images, x.shape[1] // offset_group, *x.shape[2:]), taps)
    if mask is not None:
        columns = columns * widened(mask).reshape(images, 1, *columns.shape[2:])
    filters = widened(w).reshape(group, len(w) // group, -1)
    y = filters @ columns.reshape(len(x), group, filters.shape[2], math.prod(output))
    return add_bias(y.reshape(len(x), len(w), *output), bias).astype(x.dtype, copy=False)
