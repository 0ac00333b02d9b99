"""The view that shows every window of an input, and the pools, which reduce it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node
from trunkline.graph.dims import symbols_in
from trunkline.ops.windows import Window, window_of
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.lowering.matmul import is_floating
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.lowering import Frame, channels_last, has_known_window, padded
from trunkline.providers.strided import View
from trunkline.providers.terms import Term, expression, mean
from trunkline.weights import intern

_NARROWEST_PLANE = 16


def frame_for(window: Window, ceil_mode: bool = False) -> Frame | None:
    """The margins that let every window be read without a test, if any are needed."""
    before, after = window.pads_before, window.pads_after
    if ceil_mode:
        after = tuple(pad + stride - 1 for pad, stride in zip(after, window.strides))
    if symbols_in((*before, *after)):  # such a margin may be empty, which a kernel's loops may not be
        before, after = tuple(pad + 1 for pad in before), tuple(pad + 1 for pad in after)
    frame = Frame((0, 0, *before), (0, 0, *after), tuple(channels_last(2 + len(before))))
    return frame if any(pad != 0 for pad in (*before, *after)) else None


def windows(
    low: CpuLowering, x: View, window: Window, fill: Any, ceil_mode: bool = False, order: Sequence[int] = ()
) -> View:
    """[batch, channel, position...] as [batch, channel, output position..., tap...]."""
    before = window.pads_before
    if frame := frame_for(window, ceil_mode):
        x, before = padded(low, x, frame.before, frame.after, fill, order or frame.order), frame.before[2:]
    elif not order and x.strides[1] not in (0, 1):
        x = low.dense(x, channels_last(x.rank))
    spatial = x.strides[2:]
    steps = [stride * step for stride, step in zip(spatial * 2, (*window.strides, *window.dilations))]
    spare: Dim = sum((pad - wanted) * stride for pad, wanted, stride in zip(before, window.pads_before, spatial))
    return x.restrided((*x.shape[:2], *window.output, *window.kernel), (*x.strides[:2], *steps), spare)


def reduce_windows(low: CpuLowering, group: Group, reduction: Term, out: View, taps: tuple[Dim, ...]) -> None:
    result = expression(group, lambda value: low.view(value).broadcast(out.shape).with_axes(out.rank, taps), reduction)
    low.compute(result, out.with_axes(out.rank, taps), range(out.rank, out.rank + len(taps)))


def _planar_order(x: View, window: Window) -> Sequence[int]:
    """Row-major, if a pool's vectors can run along the rows that it is given. That saves turning the input."""
    width = window.output[-1]
    is_wide = isinstance(width, int) and width >= _NARROWEST_PLANE
    return range(x.rank) if is_wide and x.strides[-1] == 1 and window.strides[-1] <= 2 else ()


@native("MaxPool", when=lambda node: len(node.types) == 1 and has_known_window(node), epilogue=True)
def lower_max_pool(low: CpuLowering, group: Group) -> None:
    node = group.anchor
    assert node
    x, window = low.view(node.input(0)), window_of(node)
    least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    order = _planar_order(x, window)
    patches = windows(low, x, window, least, node.attrs["ceil_mode"], order)
    out = low.new_framed(group.output, order or channels_last(x.rank))
    reduce_windows(low, group, Term.of("ReduceMax", Term.load(patches)), out, window.kernel)


def _has_simple_divisor(node: Node) -> bool:
    window = window_of(node)
    counts_padding = node.attrs["count_include_pad"] and any(
        pad != 0 for pad in (*window.pads_before, *window.pads_after)
    )
    return is_floating(node) and has_known_window(node) and not (counts_padding and node.attrs["ceil_mode"])


@native("AveragePool", when=_has_simple_divisor, epilogue=True)
def lower_average_pool(low: CpuLowering, group: Group) -> None:
    node = group.anchor
    assert node
    x, window, ceil_mode = low.view(node.input(0)), window_of(node), node.attrs["ceil_mode"]
    order = _planar_order(x, window)
    patches = windows(low, x, window, 0, ceil_mode, order)
    total = Term.of("ReduceSum", Term.load(patches))
    if not frame_for(window, ceil_mode) or (node.attrs["count_include_pad"] and not ceil_mode):
        average = mean(total, math.prod(window.kernel))
    else:
        ones = View.of(intern(np.ones((), x.dtype))).broadcast((1, 1, *x.shape[2:]))
        inside = windows(low, ones, window, 0, ceil_mode, order)
        counts = View.new(x.dtype, inside.shape[: x.rank]).with_axes(x.rank, window.kernel)
        low.compute(Term.of("ReduceSum", Term.load(inside)), counts, range(x.rank, inside.rank))
        average = Term.of("Div", total, Term.load(counts.broadcast(patches.shape)))
    reduce_windows(low, group, average, low.new_framed(group.output, order or channels_last(x.rank)), window.kernel)
