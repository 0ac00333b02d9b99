"""Resize along one axis: a table says where each output position lies, and the rest only looks it up."""

from collections.abc import Callable
from typing import NamedTuple

from trunkline.graph import Dim
from trunkline.providers.cpu.jit import F32, I64, Val
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.lookup import walk
from trunkline.providers.strided import View

ROUNDINGS: dict[str, Callable[[Val], Val]] = {
    "round_prefer_floor": lambda x: (x - 0.5).apply("ceil"),
    "round_prefer_ceil": lambda x: (x + 0.5).apply("floor"),
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
}
TRANSFORMS: dict[str, Callable[[Val, Val, Val, Val], Val]] = {
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: (new > 1.0).select((at + 0.5) / scale - 0.5, at),
    "asymmetric": lambda at, scale, old, new: at / scale,
    "align_corners": lambda at, scale, old, new: at * (old - 1.0) / (new - 1.0).at_least(1.0),
}


class Sampling(NamedTuple):
    size: Dim
    scale: float | None
    """None for the ratio of the sizes."""
    transform: str
    rounding: str | None
    """None to interpolate."""


def sample(k: Kernel, how: Sampling, stride: Dim, offsets: View, fractions: View) -> None:
    """For each output position, the offsets of its neighbours in the input [2, n], and how near the second it is."""
    length = fractions.shape[0]
    each, k.tiles = k.tiling(blocks, 2, length, 16)
    old, new, last = k.size(how.size).to(F32), k.size(length).to(F32), k.size(how.size) - 1
    scale = new / old if how.scale is None else k.const(how.scale, F32)
    with k.loop(*k.share(k.tile, each, length)) as index:
        source = TRANSFORMS[how.transform](index.to(F32), scale, old, new)
        whole = ROUNDINGS[how.rounding or "floor"](source)
        k.pointer(fractions)[index] = source - whole
        for side in (0, 1):
            place = (whole.to(I64) + side).at_least(0).at_most(last)
            k.pointer(offsets)[index + side * k.size(length)] = place * k.size(stride)


def nearest(k: Kernel, data: View, offsets: View, out: View) -> None:
    for target, source, offset in walk(k, [out, data, offsets]):
        target.store(source.load(offset.load()))


def between(k: Kernel, data: View, below: View, above: View, fractions: View, out: View) -> None:
    for target, source, low, high, fraction in walk(k, [out, data, below, above, fractions], 2):
        share = fraction.load()
        target.store(source.load(high.load()).fma(share, source.load(low.load()) * (1.0 - share)))
