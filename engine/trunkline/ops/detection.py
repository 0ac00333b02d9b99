"""Operators over boxes."""

import math
from collections.abc import Sequence

import numpy as np

from trunkline.graph import Dim, Node, Type, Value, facts
from trunkline.graph.facts import ShapeError
from trunkline.ops.builder import Builder
from trunkline.ops.limits import check_iterations, check_tensor
from trunkline.ops.registry import INTERNAL, lowering, op
from trunkline.ops.rules import INT64, scalar, widened

SURVIVORS = f"{INTERNAL}.Survivors"
_WIDEST_LIST = 1024


def _image(x: np.ndarray, index: int) -> np.ndarray:
    if not 0 <= index < len(x):
        raise IndexError(f"a region names image {index} of a batch of {len(x)}")
    return x[index]


def _bin_taps(
    start: float, end: float, bins: int, ratio: int, size: int, least: float
) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis: the indices that each bin's samples read, and their weights, both [bins, 2 * samples]."""
    step = np.float32(max(end - start, least)) / bins
    samples = ratio if ratio > 0 else max(math.ceil(step), 0)
    check_iterations(samples * bins, "the number of samples along a region's side")
    within = (np.arange(samples, dtype=np.float32) + 0.5) * step / max(samples, 1)
    position = start + np.arange(bins, dtype=np.float32)[:, None] * step + within
    inside, position = (position >= -1) & (position <= size), position.clip(0, size - 1)
    low = np.floor(position)
    indices = np.hstack([low, np.minimum(low + 1, size - 1)]).astype(np.int64)
    return indices, np.hstack([(1 - (position - low)) * inside, (position - low) * inside])


def _averaging_matrix(indices: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    flat = (indices + size * np.arange(len(indices))[:, None]).ravel()
    totals = np.bincount(flat, weights.ravel(), len(indices) * size).reshape(-1, size)
    return totals / (indices.shape[1] // 2)


def _aligned(image: np.ndarray, rows: Sequence[np.ndarray], columns: Sequence[np.ndarray], mode: str) -> np.ndarray:
    if mode == "max":  # of the weighted corners, not of the interpolated values
        check_tensor((len(image), rows[0].size, columns[0].size), image.dtype)
        corners = image[:, rows[0][:, :, None, None], columns[0]] * (rows[1][:, :, None, None] * columns[1])
        return corners.max((2, 4))
    (top, bottom), (left, right) = ((taps[0].min(), taps[0].max() + 1) for taps in (rows, columns))
    down = _averaging_matrix(rows[0] - top, rows[1], bottom - top).astype(image.dtype)
    across = _averaging_matrix(columns[0] - left, columns[1], right - left).astype(image.dtype)
    return down @ image[:, top:bottom, left:right] @ across.T


def _roi_align_type(node: Node) -> Type:
    x, attrs = node.input(0), node.attrs
    facts.require_equal(node.input(1).shape[0], node.input(2).size, "each region needs one batch index")
    return Type(x.dtype, (node.input(1).shape[0], x.shape[1], attrs["output_height"], attrs["output_width"]))


def _roi_align(since: int, until: int, default_coordinates: str) -> None:
    @op("RoiAlign", since=since, until=until, shape=_roi_align_type)
    def roi_align(
        x: np.ndarray,
        regions: np.ndarray,
        batch_indices: np.ndarray,
        *,
        coordinate_transformation_mode: str = default_coordinates,
        mode: str = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
    ) -> np.ndarray:
        shift, least = (0.5, -math.inf) if coordinate_transformation_mode == "half_pixel" else (0.0, 1.0)
        y = np.zeros(check_tensor((len(regions), x.shape[1], output_height, output_width), x.dtype), x.dtype)
        wide, boxes = widened(x), widened(regions) * spatial_scale - shift
        for result, (left, top, right, bottom), index in zip(y, boxes, batch_indices.tolist(), strict=True):
            rows = _bin_taps(top, bottom, output_height, sampling_ratio, x.shape[2], least)
            columns = _bin_taps(left, right, output_width, sampling_ratio, x.shape[3], least)
            if rows[0].size and columns[0].size:
                result[...] = _aligned(_image(wide, index), rows, columns, mode.lower())
        return y


_roi_align(10, 15, "output_half_pixel")
_roi_align(16, 2**31, "half_pixel")


def _bins(first: float, last: float, count: int, size: int) -> list[slice]:
    start, end = (int(math.copysign(math.floor(abs(edge) + 0.5), edge)) for edge in (first, last))
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(end - start + 1, 1)) / count)
    lows, highs = ((rounded + start).clip(0, size).astype(int) for rounded in (np.floor(edges), np.ceil(edges)))
    return list(map(slice, lows[:-1], highs[1:]))


def _max_roi_pool_type(node: Node) -> Type:
    return Type(node.input(0).dtype, (node.input(1).shape[0], node.input(0).shape[1], *node.attrs["pooled_shape"]))


@op("MaxRoiPool", shape=_max_roi_pool_type)
def max_roi_pool(
    x: np.ndarray, regions: np.ndarray, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> np.ndarray:
    y = np.zeros((len(regions), x.shape[1], *pooled_shape), x.dtype)
    for result, region in zip(y, widened(regions)):
        image, (left, top, right, bottom) = _image(x, int(region[0])), region[1:] * spatial_scale
        across = _bins(left, right, pooled_shape[1], x.shape[3])
        for i, rows in enumerate(_bins(top, bottom, pooled_shape[0], x.shape[2])):
            for j, columns in enumerate(across):
                if (cell := image[:, rows, columns]).size:
                    result[:, i, j] = cell.max((1, 2))
    return y


def _kept(low: np.ndarray, high: np.ndarray, ranked: np.ndarray, most: int, threshold: float) -> list[int]:
    """Each box kept removes all that overlap it in one step, so the loop runs once for each result."""
    kept: list[int] = []
    while ranked.size and len(kept) < most:
        best, ranked = ranked[0], ranked[1:]
        kept.append(best)
        lows, highs = low[ranked], high[ranked]
        shared = np.maximum(np.minimum(highs, high[best]) - np.maximum(lows, low[best]), 0).prod(1)
        union = (high[best] - low[best]).prod() + (highs - lows).prod(1) - shared
        ranked = ranked[~(shared / union > threshold)]
    return kept


@lowering("NonMaxSuppression", since=10)
def non_max_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    most_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """The search has an output of known size, so a kernel can do it."""
    most, overlap = most_per_class or b.constant(0), iou_threshold or b.constant(0, np.float32)
    width = scalar(most) if most.weight and 0 < scalar(most) <= _WIDEST_LIST else None
    inputs = boxes, scores, most, overlap, score_threshold
    picks = b.op("Survivors", *inputs, domain=INTERNAL, centred=center_point_box, width=width)
    return b.op("ListSurvivors", picks, domain=INTERNAL)


def _check_scored(boxes: Sequence[Dim], scores: Sequence[Dim]) -> None:
    problem = f"boxes of shape {list(boxes)} do not fit scores of shape {list(scores)}"
    if not len(boxes) == len(scores) == 3:
        raise ShapeError(problem)
    for size, wanted in zip(boxes, (scores[0], scores[2], 4)):
        facts.require_equal(size, wanted, problem)


def _survivors_type(node: Node) -> Type:
    boxes, scores, *parameters = node.operands
    _check_scored(boxes.shape, scores.shape)
    for value in parameters:
        facts.require_equal(value.size, 1, "a limit or threshold must be one value")
    return Type(np.dtype(np.int32), (*scores.shape[:2], node.attrs["width"] or scores.shape[2]))


@op("Survivors", domain=INTERNAL, shape=_survivors_type)
def survivors(
    boxes: np.ndarray,
    scores: np.ndarray,
    most: np.ndarray,
    overlap: np.ndarray,
    least_score: np.ndarray | None = None,
    *,
    centred: int,
    width: int | None,
) -> np.ndarray:
    """For each image and class, the indices of the boxes kept, best first, and then -1."""
    _check_scored(boxes.shape, scores.shape)
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    eligible = np.ones(scores.shape, bool) if least_score is None else scores > scalar(least_score)
    picks = np.full(check_tensor((*scores.shape[:2], width or scores.shape[2]), np.int32), -1, np.int32)
    for image, label in np.argwhere(eligible.any(2)):
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _kept(low[image], high[image], ranked, scalar(most), scalar(overlap))
        picks[image, label, : len(kept)] = kept
    return picks


@op("ListSurvivors", domain=INTERNAL, shape=lambda node: Type(INT64, (facts.fresh(), 3)))
def list_survivors(picks: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(picks >= 0)
    listed = np.empty((len(places), 3), np.int64)
    np.divmod(places // picks.shape[2], picks.shape[1], listed[:, 0], listed[:, 1])
    listed[:, 2] = picks.take(places)
    return listed
