"""8-bit products of little depth, as pairs of int16 in the kernel for floats.

The 8-bit tile spends more on measuring and on each call than such a product needs for its arithmetic.
"""

import numpy as np

from trunkline.providers.cpu.jit import I32, U8, Target
from trunkline.providers.cpu.jit.integers import I16, has_quad_sums
from trunkline.providers.cpu.kernels.overflow import QUAD
from trunkline.providers.cpu.kernels.register_tile import panel_width
from trunkline.providers.cpu.lowering.packing import panels_of
from trunkline.providers.cpu.lowering.registry import CpuLowering
from trunkline.providers.strided import View
from trunkline.providers.terms import Term
from trunkline.weights import derive

_DEEPEST = 48


def suits_pairs(target: Target, channels: int, depth: int) -> bool:
    """An image's few channels also count: they would need unfolding, and they fill their range."""
    return target.is_x86 and not has_quad_sums(target) and (depth <= _DEEPEST or channels < QUAD)


def centred_pairs(low: CpuLowering, x: View, axis: int, channels: int, zero_point: View) -> View:
    """A channel that evens the count is never set: its weights are 0."""
    shape = [channels + channels % 2 if each == axis else size for each, size in enumerate(x.shape)]
    wide = View.new(I16, shape, [*(each for each in range(x.rank) if each != axis), axis])
    inside = wide.sliced(axis, 0, channels)
    levels = (Term.load(view) for view in (x.restrided(inside.shape, x.strides), zero_point.broadcast(inside.shape)))
    low.compute(Term.of("Sub", *(Term("Cast", I16, (each,)) for each in levels)), inside)
    return wide.in_pairs(axis, I32)


def pair_panels(low: CpuLowering, b: View, batch_rank: int) -> View:
    """[batch..., depth..., column] as [batch..., panel, depth / 2, width]. Unsigned weights are stored less 128."""
    source, width = b.buffer.weight, panel_width(low.target, I32, int(b.shape[-1]))
    assert source

    def make() -> np.ndarray:
        by_column = b.over(source.array).swapaxes(-1, -2).astype(I16) - 128 * (b.dtype == U8)
        even = np.pad(by_column, [(0, 0)] * (b.rank - 1) + [(0, by_column.shape[-1] % 2)])
        return panels_of(np.ascontiguousarray(even).view(I32).swapaxes(-1, -2), batch_rank, width)

    return View.of(derive(f"pairs {width} {batch_rank} {b.shape} {b.strides} {b.offset}", [source], make))
