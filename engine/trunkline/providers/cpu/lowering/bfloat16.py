"""Products with constant weights in bfloat16, for a session that asks for it. Sums and results stay in float32.

Where the processor multiplies pairs of bfloat16, the activations are rounded too. Elsewhere only the weights are, which
halves their memory and the time to fetch them.
"""

import ml_dtypes
import numpy as np

from trunkline.graph.dims import symbols_in
from trunkline.providers.cpu.jit import F32
from trunkline.providers.cpu.jit.bfloat16 import BITS, PAIRS, has_pair_sums
from trunkline.providers.cpu.kernels.register_tile import panel_width
from trunkline.providers.cpu.lowering.packing import packed, panels_of
from trunkline.providers.cpu.lowering.registry import CpuLowering
from trunkline.providers.strided import View
from trunkline.providers.terms import Term
from trunkline.weights import allocate, derive


def operands(low: CpuLowering, a: View, depth_axis: int, b: View, batch_rank: int) -> tuple[View, View]:
    """`a` and the panels of `b` [batch..., depth..., column], in the session's precision."""
    source = b.buffer.weight
    if not (low.in_bfloat16 and source and b.dtype == F32) or symbols_in((*b.shape, b.offset)):
        return a, packed(low, b, batch_rank)
    in_pairs = has_pair_sums(low.target) and b.shape[-2] % 2 == 0 and isinstance(a.shape[depth_axis], int)
    width = panel_width(low.target, F32, int(b.shape[-1]))
    transform = f"bfloat16 {in_pairs} {width} {batch_rank} {b.shape} {b.strides} {b.offset}"
    panels = derive(transform, [source], lambda: _panels(b.over(source.array), batch_rank, width, in_pairs))
    if b.is_whole_buffer:
        source.page_out()
    return _paired(low, a, depth_axis) if in_pairs else a, View.of(panels)


def _panels(b: np.ndarray, batch_rank: int, width: int, in_pairs: bool) -> np.ndarray:
    """Each word holds two steps of depth or, as `unpaired` wants, a column from each half of the panel."""
    plain = panels_of(b.astype(ml_dtypes.bfloat16).view(BITS), batch_rank, width)
    *outer, depth, _ = plain.shape
    apart = plain.reshape(*outer, -1, 2, width if in_pairs else width // 2)
    woven = allocate((*apart.shape[:-2], apart.shape[-1], 2), BITS)
    woven[...] = apart.swapaxes(-1, -2)
    return woven.view(PAIRS).reshape(*outer, depth // 2, width) if in_pairs else woven.reshape(plain.shape)


def _paired(low: CpuLowering, a: View, axis: int) -> View:
    """Rounded once for all the products that read it, and once for all the places that it is broadcast to."""
    if (a, axis) not in low.paired:
        shape = [
            size if stride != 0 or each == axis else 1 for each, (size, stride) in enumerate(zip(a.shape, a.strides))
        ]
        bits = View.new(BITS, shape, [*(each for each in range(a.rank) if each != axis), axis])
        low.compute(Term("BFloat16", BITS, (Term.load(a.restrided(shape, a.strides)),)), bits)
        low.paired[a, axis] = bits.broadcast(a.shape).in_pairs(axis, PAIRS)
    return low.paired[a, axis]
