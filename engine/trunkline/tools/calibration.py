"""Chooses each activation's 8-bit grid from its values on sample inputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trunkline.errors import InvalidArgument
from trunkline.session.session import InferenceSession
from trunkline.tools.samples import Feed

Track = Callable[[Sequence[Feed], str], Iterable[Feed]]
"""Goes through feeds, perhaps showing progress under a description."""

_BINS = 2048
_LEVELS = 255
_SHARES_KEPT = np.linspace(1, 0.3, 29)
# Few samples understate the tails, and a large activation matters more to the result than a typical one.
_CLIPPING_PENALTY = 16


class Grid(NamedTuple):
    scale: np.float32
    zero_point: np.uint8


@dataclass
class Statistics:
    low: float = 0.0
    high: float = 0.0
    counts: np.ndarray = field(default_factory=lambda: np.zeros(_BINS))
    channel_means: list[np.ndarray] = field(default_factory=list)
    """For each sample, the mean over all axes but the second."""

    def grid(self) -> Grid:
        """Of the ranges within the one seen, that which rounds and clips with the least squared error."""
        if self.high - self.low < 1e-30:
            return Grid(np.float32(1), np.uint8(0))
        centres = self.low + (np.arange(_BINS) + 0.5) * (self.high - self.low) / _BINS
        ranges = np.unique([(self.low * a, self.high * b) for a in _SHARES_KEPT[::4] for b in _SHARES_KEPT], axis=0)
        low, high = ranges[:, :1], ranges[:, 1:]
        clipping = (centres - centres.clip(low, high)) ** 2 @ self.counts
        rounding = ((high - low)[:, 0] / _LEVELS) ** 2 / 12 * self.counts.sum()
        low, high = ranges[np.argmin(rounding + _CLIPPING_PENALTY * clipping)]
        scale = np.float32((high - low) / _LEVELS)
        return Grid(scale, np.uint8(np.clip(np.rint(-low / scale), 0, _LEVELS)))


def calibrate(
    session: InferenceSession, names: Collection[str], feeds: Sequence[Feed], track: Track
) -> dict[str, Statistics]:
    """Goes over the feeds twice, so that memory holds only one feed's activations."""
    found = {name: Statistics() for name in names}

    def activations(description: str) -> Iterator[tuple[str, Statistics, np.ndarray]]:
        for feed in track(feeds, description):
            yield from zip(found, found.values(), session.run(list(found), feed))

    for name, seen, array in activations("Finding ranges"):
        low, high = float(array.min(initial=0)), float(array.max(initial=0))
        if not np.isfinite([low, high]).all():
            raise InvalidArgument(f"tensor {name!r} is not finite on the calibration data")
        seen.low, seen.high = min(seen.low, low), max(seen.high, high)
        if array.ndim > 1 and array.size:
            seen.channel_means.append(array.mean(axis=(0, *range(2, array.ndim)), dtype=np.float64))
    for _, seen, array in activations("Choosing scales"):
        if seen.high - seen.low >= 1e-30:
            values = array[array != 0]  # zero is always on the grid
            bins = ((values - seen.low) * (_BINS / (seen.high - seen.low))).astype(np.intp).clip(0, _BINS - 1)
            seen.counts += np.bincount(bins, minlength=_BINS)
    return found
