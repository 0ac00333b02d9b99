"""The inner loop of a float product whose weights have 4 or 8 bits. They are never floats for long.

A panel's element is a 32-bit word of unsigned levels that are consecutive in depth, lowest first.
"""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from trunkline.providers.cpu.jit import F32, I32, I64, U8, Function, Pointer, Target, Val, load
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels.product import float_tiles, product
from trunkline.providers.cpu.kernels.register_tile import Prefetcher, Rows, Work
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

_WORD_BITS = 32


def compact_product(
    k: Kernel, a: View, panels: View, scales: View, zero_points: View, block: int, epilogue: Term, out: View
) -> None:
    """The scales and zero points are [panel, block of depth, width]."""
    bits = _WORD_BITS * int(panels.shape[-2]) // int(a.shape[-1])

    def tiles(k: Kernel, rows: Rows, width: int, origin: Callable[[View], Pointer]) -> Callable[[Work], None]:
        floats, by_floats = k.scratch(F32, a.shape[-1] * width), float_tiles(k, rows, width, origin)

        def multiply(work: Work) -> None:
            """A lone strip decodes the weights in registers. Several share one panel of floats."""
            own = [k.pointer(view) + work.panel * k.size(view.strides[0]) for view in (scales, zero_points)]
            with k.when(rows.count <= rows.height):
                work.call(k, _subroutines(k.target, width, bits, rows.height), k.size(block), *own)
            with k.when(rows.count > rows.height):
                with k.when(work.strip.number.equals(0)):
                    expand = k.constants(_expanding_subroutine(k.target, width, bits))[0]
                    k.call(expand, floats, work.lines, k.size(rows.run_length), k.size(block), *own)
                by_floats(work._replace(lines=floats))

        return multiply

    product(k, a, panels, epilogue, out, tiles)


@cache
def _subroutines(target: Target, width: int, bits: int, height: int) -> np.ndarray:
    return np.array([0, *(load(compact_tile(target, rows, width, bits)) for rows in range(1, height + 1))])


@cache
def _expanding_subroutine(target: Target, width: int, bits: int) -> np.ndarray:
    f = Function(target, 6)
    for d, _, weights in _decoded(f, width, bits, *f.parameters[1:]):
        f.at(f.parameters[0], F32)[d * width] = weights
    return np.array([load(f)])


def compact_tile(target: Target, rows: int, width: int, bits: int) -> Function:
    """Takes what `register_tile` does, with one run, then the length of a block and the panel's parameters."""
    f = Function(target, 13)
    a, row_offsets, _, _, depth, _, panel, result, ahead, round_bytes, *blocks = f.parameters
    sums = [f.variable(0.0, F32, width) for _ in range(rows)]
    prefetcher = Prefetcher(f, ahead, round_bytes, rows, width * bits // 8)
    starts = [f.at(a, F32) + f.at(row_offsets, I64)[row] for row in range(rows)]
    for d, field, weights in _decoded(f, width, bits, panel, depth, *blocks):
        prefetcher.advance(field)
        for total, start in zip(sums, starts):
            total.value = start[d].fma(weights, total.value)
        f.in_order()
    for row, total in enumerate(sums):
        f.at(result, F32)[row * width] = total.value
    return f


def _decoded(f: Function, width: int, bits: int, *arguments: Val) -> Iterator[tuple[Val, int, Val]]:
    """Emits the caller's loop body for each step of depth, giving it, its place in its word and its weights."""
    (panel, depth, block, scales, zero_points), in_a_word, blocks = arguments, _WORD_BITS // bits, f.variable(0)
    with f.loop(0, depth, block) as first:
        scale = (f.at(scales, F32) + blocks.value * width).load(width)
        offset = -scale * (f.at(zero_points, U8) + blocks.value * width).load(width).to(F32)
        blocks.value += 1
        with f.loop(first, (first + block).at_most(depth), in_a_word) as d:
            words = f.at(panel, I32) + (d >> in_a_word.bit_length() - 1) * width
            for field in range(in_a_word):
                yield d + field, field, (words.load(width) >> field * bits & 2**bits - 1).to(F32).fma(scale, offset)
