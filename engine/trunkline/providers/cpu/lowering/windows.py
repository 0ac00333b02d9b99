"""Convolution and pooling. Both read a channels-last input through a view that shows every window."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from trunkline.graph import Dim, Graph, Node, Value
from trunkline.graph.dims import symbols_in
from trunkline.ops.windows import Window, window_of
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.kernels.depthwise import MOST_TAPS_IN_A_ROW, depthwise
from trunkline.providers.cpu.kernels.product import product
from trunkline.providers.cpu.lowering.bfloat16 import operands
from trunkline.providers.cpu.lowering.matmul import is_floating, stagger
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.cpu.lowering.winograd import lower_winograd, suits_winograd
from trunkline.providers.lowering import Frame, channels_last, has_known_window, padded
from trunkline.providers.strided import View
from trunkline.providers.terms import Term, expression, mean
from trunkline.weights import derive, intern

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


def wanted_frames(graph: Graph) -> dict[Value, Frame]:
    """A producer that writes into the middle of such a frame saves its reader a copy."""
    readers = (
        node
        for node in graph.nodes
        if node.kind in ("Conv", "ConvInteger", "MaxPool", "AveragePool") and not _pads_itself(node)
    )
    frames = {node.input(0): frame_for(window_of(node), node.attrs.get("ceil_mode", False)) for node in readers}
    return {value: frame for value, frame in frames.items() if frame and graph.uses[value] == 1}


def _pads_itself(node: Node) -> bool:
    return _by_winograd(node) or _by_strips(node)


def _by_strips(node: Node) -> bool:
    """Whether it is a depthwise convolution that has its own kernel."""
    if node.kind != "Conv" or not 1 < node.attrs["group"] == node.input(0).shape[1] == node.output.shape[1]:
        return False
    return node.output.rank <= 4 and window_of(node).kernel[-1] <= MOST_TAPS_IN_A_ROW


def _by_winograd(node: Node) -> bool:
    weight = node.input(1).weight if node.kind == "Conv" and node.attrs["group"] == 1 else None
    return weight is not None and suits_winograd(window_of(node), weight)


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


@native("Conv", when=lambda node: is_floating(node) and has_known_window(node), epilogue=True)
def lower_conv(low: CpuLowering, group: Group) -> None:
    node = group.anchor
    assert node
    window, groups, rank = window_of(node), node.attrs["group"], node.output.rank
    x, weights = low.view(node.input(0)), low.view(node.input(1))
    stagger(low, group.output, channels_last(rank))
    out = low.new_framed(group.output, channels_last(rank))
    if _pads_itself(node):
        x = x if x.strides[1] == 1 else low.dense(x, channels_last(rank))
        result = expression(group, lambda value: _as_plane(low.view(value).broadcast(out.shape)))
        (lower_winograd if groups == 1 else _lower_depthwise)(low, x, weights, window, result, out)
        return
    if groups > 1 and x.shape[1] == out.shape[1] == groups:
        _depthwise(low, group, windows(low, x, window, 0), weights, out)
        return
    x, panels = operands(low, x, 1, filters_by_group(weights, groups), 1)
    patches = windows(low, x, window, 0)
    epilogue = expression(group, lambda value: by_group(low.view(value).broadcast(out.shape), groups))
    low.launch(product, by_group(patches, groups), panels, epilogue, by_group(out, groups))


def by_group(view: View, groups: int) -> View:
    """[batch, channel, ...] as [group, batch, ..., channel within the group]."""
    return view.split(1, groups).permuted([1, 0, *range(3, view.rank + 1), 2])


def filters_by_group(weights: View, groups: int) -> View:
    """[filter, channel, tap...] as [group, tap..., channel, filter within the group]."""
    return weights.split(0, groups).permuted([0, *range(3, weights.rank + 1), 2, 1])


def _as_plane(view: View) -> View:
    return view.with_axes(2, [1] * (4 - view.rank))


def _lower_depthwise(low: CpuLowering, x: View, weights: View, window: Window, result: Term, out: View) -> None:
    if x.rank == 3:
        window = Window(*((first, *rest) for first, rest in zip((1, 1, 1, 0, 0, 1), astuple(window))))
    taps = low.dense(_by_tap(_as_plane(weights)))
    low.launch(depthwise, _as_plane(x), taps, window, result, _as_plane(out))


def _by_tap(weights: View) -> View:
    """[channel, 1, tap...] as [tap..., channel, 1]. A constant is laid out so, once."""
    layout = weights.permuted([*range(2, weights.rank), 0, 1])
    if not (source := weights.buffer.weight) or symbols_in((*weights.shape, weights.offset)):
        return layout
    transform = f"layout {layout.shape} {layout.strides} {layout.offset}"
    return View.of(derive(transform, [source], lambda: layout.over(source.array).copy()))


def _depthwise(low: CpuLowering, group: Group, patches: View, weights: View, out: View) -> None:
    taps, weights = weights.shape[2:], _by_tap(weights)
    per_channel = weights.restrided(patches.shape, (0, weights.strides[-2], *[0] * len(taps), *weights.strides[:-2]))
    _reduce_windows(
        low, group, Term.of("ReduceSum", Term.of("Mul", Term.load(patches), Term.load(per_channel))), out, taps
    )


def _reduce_windows(low: CpuLowering, group: Group, reduction: Term, out: View, taps: tuple[Dim, ...]) -> None:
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
    _reduce_windows(low, group, Term.of("ReduceMax", Term.load(patches)), out, window.kernel)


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
    _reduce_windows(low, group, average, low.new_framed(group.output, order or channels_last(x.rank)), window.kernel)
