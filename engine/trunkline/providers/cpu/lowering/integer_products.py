"""MatMulInteger and ConvInteger, in the form that `passes.integers` leaves them in."""

import math
from functools import partial

import numpy as np

from trunkline.graph import Node
from trunkline.graph.dims import ceil_div
from trunkline.graph.dims import product as size_of
from trunkline.ops.windows import window_of
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.jit import I32, U8, Target
from trunkline.providers.cpu.kernels.integer_tile import (
    chunk_quads,
    integer_product,
    sums_in_16_bits,
)
from trunkline.providers.cpu.kernels.overflow import LIMIT_WORDS, QUAD, limits
from trunkline.providers.cpu.kernels.product import product
from trunkline.providers.cpu.kernels.register_tile import panel_width
from trunkline.providers.cpu.kernels.unfold import unfold
from trunkline.providers.cpu.lowering.convolution import by_group, filters_by_group
from trunkline.providers.cpu.lowering.packing import panels_of, unpacked
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.cpu.lowering.shallow_integers import centred_pairs, pair_panels, suits_pairs
from trunkline.providers.cpu.lowering.windows import windows
from trunkline.providers.lowering import channels_last, has_known_window
from trunkline.providers.strided import Buffer, View, merged
from trunkline.providers.terms import Term, expression
from trunkline.weights import allocate, derive, intern


@native("MatMulInteger", epilogue=True)
def lower_matmul_integer(low: CpuLowering, group: Group) -> None:
    node = group.anchor
    assert node
    a, weights = low.view(node.input(0)), low.view(node.input(1))
    epilogue = expression(group, lambda value: low.view(value).broadcast(group.domain))
    out, depth = low.new(group.output), int(weights.shape[0])
    if suits_pairs(low.target, depth, depth):
        a = centred_pairs(low, a, a.rank - 1, depth, _zero_point(low, node))
        low.launch(product, a, pair_panels(low, weights, 0), epilogue, out)
    else:
        _multiply(low, node, a, weights, epilogue, out, 0)


@native("ConvInteger", when=has_known_window, epilogue=True)
def lower_conv_integer(low: CpuLowering, group: Group) -> None:
    node = group.anchor
    assert node
    x, groups, order = low.view(node.input(0)), node.attrs["group"], channels_last(node.output.rank)
    out = low.new_framed(group.output, order)
    epilogue = expression(group, lambda value: by_group(low.view(value).broadcast(out.shape), groups))
    weights = filters_by_group(low.view(node.input(1)), groups)
    if _by_pairs(low.target, node):
        patches = windows(
            low, centred_pairs(low, x, 1, int(weights.shape[-2]), _zero_point(low, node)), window_of(node), 0
        )
        low.launch(product, by_group(patches, 1), pair_panels(low, weights, 1), epilogue, by_group(out, 1))
    else:
        patches = windows(low, x, window_of(node), _zero_point(low, node))
        _multiply(low, node, by_group(patches, groups), weights, epilogue, by_group(out, groups), 1)


def _by_pairs(target: Target, node: Node) -> bool:
    _, channels, *taps = map(int, node.input(1).shape)
    return node.attrs["group"] == 1 and suits_pairs(target, channels, channels * math.prod(taps))


def _zero_point(low: CpuLowering, node: Node) -> View:
    given = node.optional(2)
    return low.view(given).restrided((), ()) if given else View.of(intern(np.zeros((), U8)))


def _multiply(low: CpuLowering, node: Node, a: View, b: View, epilogue: Term, out: View, batch_rank: int) -> None:
    a = a.restrided((*a.shape[:-1], b.shape[-2]), a.strides)  # a named size is known to be this constant
    if int(b.shape[-2]) % QUAD or a.strides[-1] != 1:
        a = _unfolded(low, a, out.rank - 1)
    run = merged(range(out.rank - 1, a.rank), [a])[-1]
    panels = _packed(b, batch_rank, panel_width(low.target, I32, int(b.shape[-1])))
    chunks = summaries(low.target, panels, int(run.size) // QUAD)
    low.launch(integer_product, a, _zero_point(low, node), panels, chunks, epilogue, out)


def _unfolded(low: CpuLowering, a: View, row_rank: int) -> View:
    """A copy in which each row is one run of whole quads. The spare bytes are never set: their weights are 0."""
    depth = size_of(a.shape[row_rank:])
    rows = View.new(U8, (*a.shape[:row_rank], ceil_div(depth, QUAD) * QUAD))
    within_a_row = View.new(U8, a.shape[row_rank:]).strides
    low.launch(unfold, a, rows.restrided(a.shape, (*rows.strides[:-1], *within_a_row)), row_rank)
    return rows


def _packed(b: View, batch_rank: int, width: int) -> View:
    """[batch..., depth..., column] as quads [batch..., panel, depth / 4, width]."""
    source = b.buffer.weight
    assert source
    transform = f"quads {width} {batch_rank} {b.shape} {b.strides}"
    panels = derive(transform, [source], lambda: quad_panels(b.over(source.array), batch_rank, width))
    layout = View(Buffer(b.buffer.nbytes), b.dtype, b.shape, b.strides)
    source.give_way_to(panels, partial(_unpacked, layout, source.shape, int(size_of(b.shape[batch_rank:-1]))))
    return View.of(panels)


def quad_panels(b: np.ndarray, batch_rank: int, width: int) -> np.ndarray:
    """Unsigned weights are stored less 128. Zeros fill the last quad."""
    batch, columns = b.shape[:batch_rank], b.shape[-1]
    by_column = np.moveaxis(b, -1, batch_rank).reshape(*batch, columns, -1).view(U8)
    signed = np.zeros((*batch, columns, -(-by_column.shape[-1] // QUAD) * QUAD), U8)
    np.bitwise_xor(by_column, 128 * (b.dtype == U8), out=signed[..., : by_column.shape[-1]])
    return panels_of(signed.view(I32).swapaxes(-1, -2), batch_rank, width)


def _unpacked(layout: View, shape: tuple[int, ...], depth: int, panels: np.ndarray) -> np.ndarray:
    return unpacked(layout, shape, from_quads(panels, layout.dtype)[..., :depth, :])


def from_quads(panels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """[..., depth / 4, width] as [..., depth, width]."""
    *outer, quads, width = panels.shape
    signed = panels.view(U8).reshape(*outer, quads, width, QUAD).swapaxes(-1, -2).reshape(*outer, -1, width)
    return signed ^ 0x80 if dtype == U8 else signed.view(dtype)


def summaries(target: Target, panels: View, run_quads: int) -> View:
    """[batch..., panel, chunk, word], for rows that come in runs of `run_quads`."""
    source, chunk, with_limits = panels.buffer.weight, chunk_quads(target), sums_in_16_bits(target)
    assert source

    def make() -> np.ndarray:
        *outer, quads, width = source.shape
        runs, chunks = quads // run_quads, -(-run_quads // chunk)
        result = allocate((math.prod(outer), runs * chunks, width + LIMIT_WORDS), I32)
        padded = np.zeros((runs, chunks * chunk, width), I32)
        for words, panel in zip(result, source.array.reshape(-1, runs, run_quads, width)):
            padded[:, :run_quads] = panel
            weights = padded.view(np.int8).reshape(runs * chunks, chunk, -1)
            even, odd = weights[..., 0::2].astype(np.int16), weights[..., 1::2].astype(np.int16)
            words[:, :width] = (even + odd).sum(1, np.int16).view(I32)
            if with_limits:
                words[:, width:] = limits(even, odd).view(I32)
        return result.reshape(*outer, *result.shape[1:])

    return View.of(derive(f"summaries {run_quads} {chunk} {with_limits}", [source], make))
