"""Non-maximum suppression and RoiAlign."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trunkline.graph import Dim
from trunkline.graph.dims import product
from trunkline.ops import limits
from trunkline.providers import Sizes
from trunkline.providers.cpu.jit import F32, I32, I64, Pointer, Val
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.strided import View

_LOW_HALF = 2**32 - 1
_NO_SUCH_IMAGE, _TOO_MANY_SAMPLES = 1, 2
_SLACK = 8.0
"""Pixels. Samples lie a little less than one apart, which adds up to one, and their positions are rounded."""


def survivors(
    k: Kernel, boxes: View, scores: View, parameters: Sequence[View | None], centred: bool, out: View
) -> None:
    """For each class, boxes come off a heap, best first, and are held against a vector of the kept ones at a time."""
    most, overlap, least = (k.pointer(view)[0] if view else None for view in parameters)
    assert most is not None and overlap is not None
    (*grid, count), width, lanes = scores.shape, k.size(out.shape[2]), k.target.lanes
    each, k.tiles = k.tiling(blocks, 2, product(grid), 8 * count)
    heap, kept = k.scratch(I64, count), [k.scratch(F32, out.shape[2] + lanes) for _ in range(4)]
    with k.grid(*k.share(k.tile, each, product(grid)), [k.size(size) for size in grid]) as (row, (image, _)):
        left = k.variable(_candidates(k, k.pointer(scores) + row * k.size(count), count, least, heap))
        with k.loop(0, half := left.value >> 1) as step:
            _sift(k, heap, half - 1 - step, heap[half - 1 - step], left.value)
        found, picks = k.variable(0), k.pointer(out) + row * width
        with k.while_(lambda: (left.value > 0) & (found.value < most.at_most(width))):
            index = ~heap[0] & _LOW_HALF
            left.value -= 1
            _sift(k, heap, k.const(0), heap[left.value], left.value)
            box = _corners(k.pointer(boxes) + (image * k.size(count) + index) * 4, centred)
            for side in kept:  # what follows the kept boxes is NaN, which overlaps nothing
                side[found.value] = k.const(np.nan, F32, lanes)
            start = k.variable(0)
            with k.while_(
                lambda: (
                    (start.value < found.value)
                    & ~(_shared_part(box, [(side + start.value).load(lanes) for side in kept]) > overlap).any()
                )
            ):
                start.value += lanes
            with k.when(start.value >= found.value):
                for side, edge in zip(kept, box):
                    side[found.value] = edge
                picks[found.value] = index.to(I32)
                found.value += 1
        with k.loop(found.value, width) as rest:
            picks[rest] = -1


def _candidates(k: Kernel, scores: Pointer, count: Dim, least: Val | None, keys: Pointer) -> Val:
    """Keys that order as the scores do, with NaN last and ties going to the lower index. Returns how many."""
    found = k.variable(0)
    for start, lanes in k.spans(0, k.size(count), count, k.target.lanes):
        with k.when(k.const(True, np.dtype(bool)) if least is None else ((scores + start).load(lanes) > least).any()):  # noqa: SIM117
            with k.loop(start, start + lanes) as index:
                score = scores[index] + 0.0
                bits = score.bits_as(I32).to(I64)
                rank = score.differs(score).select(-(2**31), (bits < 0).select(bits ^ 2**31 - 1, bits))
                keys[found.value] = rank << 32 | ~index & _LOW_HALF
                found.value += 1 if least is None else (score > least).to(I64)
    return found.value


def _sift(k: Kernel, heap: Pointer, start: Val, key: Val, length: Val) -> None:
    """Puts `key` at `start` or below it."""
    hole = k.variable(start)

    def greater_child() -> Val:
        first, second = ((2 * hole.value + extra).at_most(length - 1).at_least(0) for extra in (1, 2))
        return (heap[second] > heap[first]).select(second, first)

    with k.while_(lambda: (2 * hole.value + 1 < length) & (heap[greater_child()] > key)):
        child = greater_child()
        heap[hole.value], hole.value = heap[child], child
    heap[hole.value] = key


def _corners(box: Pointer, centred: bool) -> list[Val]:
    """The low edge on each axis, and then the high one."""
    first, second = box.load(2), (box + 2).load(2)
    if centred:
        low, high = first - second / 2.0, first + second / 2.0
    else:
        low, high = first.apply("minimum", second), first.apply("maximum", second)
    return [edges.lane(axis) for edges in (low, high) for axis in range(2)]


def _shared_part(a: Sequence[Val], b: Sequence[Val]) -> Val:
    """Intersection over union."""
    high, wide = ((a[axis + 2].at_most(b[axis + 2]) - a[axis].at_least(b[axis])).at_least(0.0) for axis in range(2))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return high * wide / (first + second - high * wide)


class Regions(NamedTuple):
    scale: float
    shift: float
    least_side: float
    samples: int
    """For each bin and axis; 0 for one a pixel."""


def roi_align(k: Kernel, x: View, boxes: View, images: View, how: Regions, out: View) -> None:
    """A bin is a sum of pixels, each weighed by its row and its column. `x` and `out` have contiguous channels."""
    bins, channels = (out.shape[0], *out.shape[2:]), x.shape[1]
    each, k.tiles = k.tiling(blocks, 2, product(bins), 2 * channels + 64)
    k.explain = _explain_region
    down, across = (k.scratch(F32, size + 1) for size in x.shape[2:])
    with k.grid(*k.share(k.tile, each, product(bins)), [k.size(size) for size in bins]) as (_, (region, i, j)):
        image = k.pointer(images)[region].to(I64)
        with k.when((image < 0) | (image >= k.size(x.shape[0]))):
            k.leave(_NO_SUCH_IMAGE)
        left, top, right, bottom = (k.pointer(boxes)[region * 4 + edge] * how.scale - how.shift for edge in range(4))
        rows = _bin_weights(k, top, bottom, i, bins[1], x.shape[2], how, down)
        columns = _bin_weights(k, left, right, j, bins[2], x.shape[3], how, across)
        target, source = k.pixels(out)(region, i, j), k.pixels(x)
        for channel, lanes in k.spans(0, k.size(channels), channels, 8 * k.target.lanes):
            total = k.variable(0.0, F32, lanes)
            with k.loop(*rows) as row, k.when(down[row].differs(0.0)):  # noqa: SIM117
                with k.loop(*columns) as column, k.when(across[column].differs(0.0)):
                    pixel = (source(image, row, column) + channel).load(lanes)
                    total.value = pixel.fma(down[row] * across[column], total.value)
            target[channel] = total.value


def _explain_region(code: int, sizes: Sizes) -> str:
    if code == _TOO_MANY_SAMPLES:
        limits.check_iterations(limits.MAX_ITERATIONS + 1, "the number of samples along a region's side")
    return "a region names an image that is not in the batch"


def _bin_weights(
    k: Kernel, start: Val, end: Val, bin: Val, bins: Dim, size: Dim, how: Regions, weights: Pointer
) -> tuple[Val, Val]:
    """Fills in the weights of the pixels that a bin reaches along one axis, and returns their range."""
    step, last = (end - start).at_least(how.least_side) / k.size(bins).to(F32), k.size(size) - 1
    samples = k.const(how.samples, F32) if how.samples > 0 else step.apply("ceil").at_least(0.0)
    with k.when(~(samples * k.size(bins).to(F32) <= limits.MAX_ITERATIONS)):
        k.leave(_TOO_MANY_SAMPLES)

    def position(sample: Val) -> Val:
        return start + bin.to(F32) * step + (sample.to(F32) + 0.5) * step / samples

    def pixel(place: Val) -> Val:
        return (place > 0.0).select(place, 0.0).at_most(last.to(F32)).to(I64).at_most(last)

    ends = [pixel(position(sample)) for sample in (k.const(0), samples.to(I64) - 1)]
    first, stop = ends[0].at_most(ends[1]), ends[0].at_least(ends[1]) + 2
    with k.loop(first, stop) as index:
        weights[index] = 0.0
    with k.loop(*(_near(k, position(k.const(0)), samples, size) if how.samples <= 0 else (0, how.samples))) as sample:
        place = position(sample)
        with k.when((place >= -1.0) & (place <= k.size(size).to(F32))):
            below = pixel(place)
            share = place.at_least(0.0).at_most(last.to(F32)) - below.to(F32)
            weights[below] += (1.0 - share) / samples
            weights[below + 1] += share / samples
    return first, stop.at_most(last + 1)


def _near(k: Kernel, first: Val, samples: Val, size: Dim) -> tuple[Val, Val]:
    """Of samples a pixel apart from `first` on, a range with all that meet the image. A region may be far larger."""
    distances = k.const(-_SLACK, F32) - first, k.size(size).to(F32) + _SLACK - first
    start, stop = ((distance > 0.0).select(distance, 0.0).at_most(samples).to(I64) for distance in distances)
    return start, stop
