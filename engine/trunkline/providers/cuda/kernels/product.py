"""Matrix products on the matrix units, with a fused epilogue. A convolution is one whose left operand shows windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div, product
from trunkline.ops.windows import Window
from trunkline.providers.cuda.kernel import COUNTERS, F32, I32, SCRATCH, Index, Kernel, Target, all_of
from trunkline.providers.cuda.kernels.elements import finish
from trunkline.providers.cuda.kernels.windows import tap_address
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

_TO_TF32 = "tl.inline_asm_elementwise('cvt.rna.tf32.f32 $0, $1;', '=r,r', [{}], tl.float32, True, 1)"


class Arithmetic(NamedTuple):
    dtype: np.dtype
    mode: str = "tf32x3"
    """For float32. `tf32x3` splits each operand in two and takes three products, which keeps float32's accuracy."""

    def dot(self, a: str, b: str, total: str | None = None, *, b_is_rounded: bool = False) -> str:
        if self.mode == "tf32":  # the matrix units would truncate, which shrinks every layer's result a little
            a, b = _TO_TF32.format(a), b if b_is_rounded else _TO_TF32.format(b)
        return f"tl.dot({a}, {b}, {total}{f', input_precision={self.mode!r}' if self.dtype == F32 else ''})"

    def round_in_place(self, array: np.ndarray) -> None:
        """What `dot` would do to weights of this dtype."""
        if self.mode == "tf32":
            bits = array.view(np.uint32)
            np.copyto(bits, (bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000), where=np.isfinite(array))


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    """How many programs share one tile's sum, when there are too few tiles to occupy the device."""


@dataclass(frozen=True)
class Product:
    """`out` is [batch..., row..., column], `a` is [batch..., row..., inner] and `b` is [batch..., inner, column].

    With a `window`, `a` is [batch..., image, position..., channel], and `inner` counts taps and then channels.
    """

    a: View
    b: View
    out: View
    epilogue: Term
    arithmetic: Arithmetic
    window: Window | None = None
    b_is_prepared: bool = False

    @property
    def sizes(self) -> tuple[Dim, Dim, Dim, Dim]:
        """Matrices, rows, columns and inner size."""
        batch, shape = self.b.rank - 2, self.out.shape
        return product(shape[:batch]), product(shape[batch:-1]), shape[-1], self.b.shape[-2]


def multiply(target: Target, p: Product, tile: Tile) -> Kernel:
    matrices, height, width, depth = p.sizes
    box = [matrices, ceil_div(height, tile.rows), ceil_div(width, tile.columns), tile.splits]
    k = Kernel("convolution" if p.window else "product", target, product(box), tile.warps, tile.stages)
    matrix, row, column, split = map(k.let, k.digits("program", box))
    batch_rank, last = p.b.rank - 2, p.out.rank - 1
    batch = Index(matrix, range(batch_rank))
    rows = k.span(f"{row} * {tile.rows}", tile.rows, height, range(batch_rank, last), along=0)
    columns = k.span(f"{column} * {tile.columns}", tile.columns, width, [last], along=1)
    steps = ceil_div(depth, tile.depth * tile.splits)
    ragged = steps * tile.depth * tile.splits != depth
    total = k.let(f"tl.full([{tile.rows}, {tile.columns}], 0, tl.float32)")
    with k.block(f"for step in range({k.size(steps)})"):
        block = k.let(f"{split} * {k.size(steps)} + step" if tile.splits > 1 else "step")
        start = k.let(f"{block} * {tile.depth}")
        across, down = (k.let(f"({start} + tl.arange(0, {tile.depth})){axis}") for axis in ("[None, :]", "[:, None]"))
        inner_a = Index(across, [last], f"({across} < {k.size(depth)})" if ragged else None)
        inner_b = Index(down, [batch_rank], f"({down} < {k.size(depth)})" if ragged else None)
        if p.window:
            a = _patches(k, p, batch, rows, inner_a, block, tile.depth)
        else:
            a = k.tile(p.a, [batch, rows, inner_a], p.arithmetic.dtype)
        b = k.tile(p.b, [batch, inner_b, columns._replace(axes=[batch_rank + 1])], p.arithmetic.dtype)
        k.line(f"{total} = {p.arithmetic.dot(a, b, total, b_is_rounded=p.b_is_prepared)}")
    if tile.splits == 1:
        finish(k, p.epilogue, total, p.out, [batch, rows, columns])
    else:
        _finish_last(k, p, tile, total, [batch, rows, columns])
    return k


def _patches(k: Kernel, p: Product, batch: Index, rows: Index, inner: Index, block: str, depth: int) -> str:
    assert p.window
    channels = p.a.shape[-1]
    if channels % depth == 0:  # the whole step lies in one tap, which is then a scalar
        tap, part = k.digits(block, [product(p.window.kernel), channels // depth])
        channel = f"{part} * {depth} + tl.arange(0, {depth})[None, :]"
    else:
        tap, channel = k.digits(inner.name, [product(p.window.kernel), channels])
    image, *positions = k.digits(rows.name, [p.out.shape[axis] for axis in rows.axes])
    taps = k.digits(k.let(tap), p.window.kernel)
    others = [batch, Index(image, rows.axes[:1]), Index(k.let(channel), inner.axes)]
    pointers, inside = tap_address(k, p.a, others, rows.axes[1], p.window, positions, taps)
    whole = f"{pointers} + ({rows.name} * 0 + {inner.name} * 0)"
    return k.load_at(whole, all_of(rows.mask, inner.mask, inside), p.arithmetic.dtype)


def _finish_last(k: Kernel, p: Product, tile: Tile, total: str, indices: Sequence[Index]) -> None:
    """The program that arrives last adds up the parts, always in one order, so that results repeat exactly."""
    size = tile.rows * tile.columns
    k.scratch_bytes = k.programs * size * F32.itemsize
    counter = k.let(f"{k.pointer(View(COUNTERS, I32, (), ()))} + program // {tile.splits}")
    within = f"tl.arange(0, {tile.rows})[:, None] * {tile.columns} + tl.arange(0, {tile.columns})[None, :]"
    parts = k.let(
        f"{k.pointer(View(SCRATCH, F32, (), ()))} + (program // {tile.splits} * {tile.splits * size} + {within})"
    )
    k.line(f"tl.store({parts} + program % {tile.splits} * {size}, {total})", "tl.debug_barrier()")
    with k.block(f"if tl.atomic_add({counter}, 1, sem='acq_rel') == {tile.splits - 1}"):
        k.line(f"tl.store({counter}, 0)")
        whole = " + ".join(f"tl.load({parts} + {part * size}, cache_modifier='.cg')" for part in range(tile.splits))
        finish(k, p.epilogue, k.let(whole), p.out, indices)
