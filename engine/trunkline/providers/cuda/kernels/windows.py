"""Pools and depthwise convolutions. Padding is a mask, so nothing is copied to make room for it."""

from collections.abc import Sequence
from typing import NamedTuple

from trunkline.graph.dims import ceil_div, product
from trunkline.ops.windows import Window
from trunkline.providers.cuda.kernel import Index, Kernel, Target, all_of, number, type_name, working
from trunkline.providers.cuda.kernels.elements import finish
from trunkline.providers.cuda.kernels.loop_nest import TILE, identity
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

_MOST_UNROLLED_TAPS = 25


class Pool(NamedTuple):
    """`x` and `out` are [batch, position..., channel]. `weights` are [tap, channel]."""

    kind: str
    """MaxPool, AveragePool or Conv."""
    x: View
    out: View
    epilogue: Term
    window: Window
    weights: View | None = None
    counts_padding: bool = False


def tap_address(
    k: Kernel,
    x: View,
    others: Sequence[Index],
    first_axis: int,
    window: Window,
    positions: Sequence[str],
    taps: Sequence[str],
) -> tuple[str, str | None]:
    """What a tap of the window at an output position reads, and whether that is inside the input."""
    indices, masks = list(others), []
    for axis, coordinate in enumerate(_coordinates(k, window, positions, taps)):
        size, before = x.shape[first_axis + axis], window.pads_before[axis]
        reach = (window.output[axis] - 1) * window.strides[axis] + window.extents[axis] - before
        indices.append(Index(coordinate, [first_axis + axis]))
        masks.append(None if before == 0 else f"({coordinate} >= 0)")
        fits = isinstance(size - reach, int) and size - reach >= 0
        masks.append(None if fits else f"({coordinate} < {k.size(size)})")
    return k.address(x, indices)[0], all_of(*masks)


def _coordinates(k: Kernel, window: Window, positions: Sequence[str], taps: Sequence[str]) -> list[str]:
    return [
        k.let(f"{position} * {stride} - {k.size(before)} + {tap} * {dilation}")
        for position, tap, stride, before, dilation in zip(
            positions, taps, window.strides, window.pads_before, window.dilations
        )
    ]


def pool(target: Target, p: Pool) -> Kernel:
    count, last, dtype = product(p.out.shape), p.out.rank - 1, working(p.x.dtype)
    k = Kernel("windows", target, ceil_div(count, TILE))
    elements = k.span(f"program * {TILE}", TILE, count, range(p.out.rank))
    image, *positions, channel = map(k.let, k.digits(elements.name, p.out.shape))
    channels, taps = Index(channel, [last]), int(product(p.window.kernel))
    nothing = k.let(
        f"tl.broadcast_to({identity('ReduceMax' if p.kind == 'MaxPool' else 'ReduceSum', dtype)}, [{TILE}])"
    )
    total, counted = k.let(nothing), k.let(nothing)
    with k.block(f"for tap in {'tl.static_range' if taps <= _MOST_UNROLLED_TAPS else 'range'}({taps})"):
        offsets = k.digits("tap", p.window.kernel)
        pointers, inside = tap_address(k, p.x, [Index(image, [0]), channels], 1, p.window, positions, offsets)
        value = k.load_at(f"{pointers} + {elements.name} * 0", all_of(elements.mask, inside), dtype)
        if p.weights:
            value += " * " + k.load(p.weights, [Index("tap", [0]), Index(channel, [1])])
        if p.kind == "MaxPool":
            k.line(f"{total} = maximum({total}, {f'tl.where({inside}, {value}, {nothing})' if inside else value})")
        else:
            k.line(f"{total} = {total} + {value}")
        if p.kind == "AveragePool":
            counts = _within_padding(k, p, positions, offsets) if p.counts_padding else inside
            k.line(
                f"{counted} = {counted} + {f'tl.cast({counts}, {type_name(dtype)})' if counts else number(1, dtype)}"
            )
    finish(k, p.epilogue, k.let(f"{total} / {counted}") if p.kind == "AveragePool" else total, p.out, [elements])
    return k


def _within_padding(k: Kernel, p: Pool, positions: Sequence[str], taps: Sequence[str]) -> str | None:
    ends = (size + after for size, after in zip(p.x.shape[1:], p.window.pads_after))
    return all_of(*(f"({at} < {k.size(end)})" for at, end in zip(_coordinates(k, p.window, positions, taps), ends)))
