"""DynamicQuantizeLinear, in two passes over contiguous floats: the extremes of each part, then the levels."""

import math

from trunkline.graph import Dim
from trunkline.providers.cpu.jit import F32, I32, U8, Pointer, Val
from trunkline.providers.cpu.jit.integers import nearest_integer
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.elements import fold
from trunkline.providers.strided import View

MOST_PARTS = 1024
_CHAINS = 4


def extremes_of_parts(k: Kernel, x: View, extremes: View) -> None:
    """`extremes` has room for two floats for each part."""
    (start, stop), _ = _own_part(k, x)
    for position, extreme in enumerate(extremes_of(k, k.pointer(x), start, stop, x.shape[0])):
        k.pointer(extremes)[k.tile * 2 + position] = extreme


def quantize_parts(k: Kernel, x: View, extremes: View, y: View, scale_out: View, zero_point_out: View) -> None:
    (start, stop), parts = _own_part(k, x)
    scale, zero_point = parameters(k, *extremes_of(k, k.pointer(extremes), 0, k.size(2 * parts), 2 * parts))
    with k.when(k.tile.equals(0)):
        k.pointer(scale_out)[0], k.pointer(zero_point_out)[0] = scale, zero_point.to(U8)
    for index, lanes in k.spans(start, stop, x.shape[0], _CHAINS * k.target.lanes):
        k.pointer(y)[index] = levels(k, (k.pointer(x) + index).load(lanes), scale, zero_point).to(U8)


def _own_part(k: Kernel, x: View) -> tuple[tuple[Val, Val], Dim]:
    each, k.tiles = k.tiling(_tiling, 2, x.shape[0], _CHAINS * k.target.lanes)
    return k.share(k.tile, each, x.shape[0]), k.tiles


def _tiling(threads: int, size: int, multiple: int) -> tuple[int, int]:
    each = max(blocks(threads, -(-size // multiple), 8)[0], -(-size // (multiple * MOST_PARTS))) * multiple
    return each, -(-size // each)


def extremes_of(k: Kernel, values: Pointer, start: Val | int, stop: Val, total: Dim) -> tuple[Val, Val]:
    """The least and the greatest of 0 and the values. The least is NaN if any is. `Kernel.spans` takes the range."""
    widest = _CHAINS * k.target.lanes
    low, high, nans = k.variable(0.0, F32, widest), k.variable(0.0, F32, widest), k.variable(0, I32, widest)
    for index, lanes in k.spans(start, stop, total, widest):
        vector = (values + index).load(lanes)
        vector = vector.shuffle([lane % lanes for lane in range(widest)]) if 1 < lanes < widest else vector
        low.value, high.value = low.value.at_most(vector), high.value.at_least(vector)
        nans.value |= vector.differs(vector).select(k.const(-1, I32), 0)
    any_nan = fold(nans.value, Val.__or__).differs(0)
    return any_nan.select(math.nan, fold(low.value, Val.at_most)), fold(high.value, Val.at_least)


def parameters(k: Kernel, least: Val, greatest: Val) -> tuple[Val, Val]:
    """The scale, and the zero point as int32."""
    scale = greatest.equals(least).select(1.0, (greatest - least) / 255.0)
    return scale, levels(k, -least, scale, k.const(0, I32))


def levels(k: Kernel, x: Val, scale: Val, zero_point: Val) -> Val:
    """As int32. NaN gives 0."""
    y, least = x / scale, -zero_point.to(F32)
    return nearest_integer(k.target, (y > least).select(y, least).at_most(least + 255.0)) + zero_point
