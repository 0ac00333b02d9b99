"""Which kernel a float convolution takes, and its operands in that kernel's form. Channels go last."""

from dataclasses import astuple

from trunkline.graph import Graph, Node, Value
from trunkline.graph.dims import symbols_in
from trunkline.ops.windows import Window, window_of
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.kernels.depthwise import LONGEST_SIDE, depthwise
from trunkline.providers.cpu.kernels.product import product
from trunkline.providers.cpu.lowering.bfloat16 import operands
from trunkline.providers.cpu.lowering.matmul import is_floating, stagger
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.cpu.lowering.windows import frame_for, reduce_windows, windows
from trunkline.providers.cpu.lowering.winograd import lower_winograd, suits_winograd
from trunkline.providers.lowering import Frame, channels_last, has_known_window
from trunkline.providers.strided import View
from trunkline.providers.terms import Term, expression
from trunkline.weights import derive

_MOST_REPEATS = 7
"""The depthwise kernel needs a copy of a channel for each of its filters. With more, they fill a product's vectors."""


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
    if node.kind != "Conv" or not 1 < node.attrs["group"] == node.input(0).shape[1]:
        return False
    filters = node.output.shape[1]
    has_few_filters = isinstance(filters, int) and filters <= _MOST_REPEATS * node.attrs["group"]
    return has_few_filters and node.output.rank <= 4 and max(window_of(node).kernel) <= LONGEST_SIDE


def _by_winograd(node: Node) -> bool:
    weight = node.input(1).weight if node.kind == "Conv" and node.attrs["group"] == 1 else None
    return weight is not None and suits_winograd(window_of(node), weight)


@native("Conv", when=lambda node: is_floating(node) and has_known_window(node), epilogue=True)
def lower_conv(low: CpuLowering, group: Group) -> None:
    node = group.anchor
    assert node
    window, groups, rank = window_of(node), node.attrs["group"], node.output.rank
    x, weights = low.view(node.input(0)), low.view(node.input(1))
    stagger(low, group.output, channels_last(rank))
    out = low.new_framed(group.output, channels_last(rank))
    if _pads_itself(node):
        x = low.with_contiguous_channels(x)
        result = expression(group, lambda value: _as_plane(low.view(value).broadcast(out.shape)))
        (lower_winograd if groups == 1 else _lower_depthwise)(low, x, weights, window, result, out)
        return
    if groups > 1 and x.shape[1] == out.shape[1] == groups:
        _depthwise_by_reduction(low, group, windows(low, x, window, 0), weights, out)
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
    if (repeats := int(out.shape[1]) // int(x.shape[1])) > 1:  # several filters for each channel
        copies = low.copy(x.with_axes(2, [repeats]), [0, *range(3, x.rank + 1), 1, 2])
        x = low.reshaped(copies, (x.shape[0], out.shape[1], *x.shape[2:]))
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


def _depthwise_by_reduction(low: CpuLowering, group: Group, patches: View, weights: View, out: View) -> None:
    taps, weights = weights.shape[2:], _by_tap(weights)
    per_channel = weights.restrided(patches.shape, (0, weights.strides[-2], *[0] * len(taps), *weights.strides[:-2]))
    reduce_windows(
        low, group, Term.of("ReduceSum", Term.of("Mul", Term.load(patches), Term.load(per_channel))), out, taps
    )
