"""ConvTranspose as ordinary convolutions.

Outputs a stride apart form a phase. All of a phase's outputs are reached by the same few taps, so each phase is a small
convolution that writes into the gaps of the others. No zero is multiplied, and nothing is accumulated in memory.
"""

import itertools
import math
from typing import NamedTuple

from trunkline.graph import Dim, Node
from trunkline.graph.dims import ceil_div, lower_bound, symbols_in
from trunkline.ops.conv import transposed_window_of
from trunkline.ops.windows import Window
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.kernels.product import product
from trunkline.providers.cpu.lowering.convolution import by_group, filters_by_group
from trunkline.providers.cpu.lowering.matmul import is_floating
from trunkline.providers.cpu.lowering.packing import packed
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.lowering import channels_last, padded
from trunkline.providers.strided import View
from trunkline.providers.terms import Term, expression

_MOST_PHASES = 64


class _Phase(NamedTuple):
    """Along one axis: its output `m` reads input `m + first_input + n * input_step` through `taps[n]`."""

    first_output: int
    outputs: Dim
    taps: range
    first_input: int
    input_step: int


def _phases(window: Window, axis: int) -> list[_Phase]:
    stride, dilation, before = window.strides[axis], window.dilations[axis], int(window.pads_before[axis])
    common, phases = math.gcd(stride, dilation), []
    for first in range(stride):
        last_tap = max(
            (t for t in range(window.kernel[axis]) if (first + before - t * dilation) % stride == 0), default=-1
        )
        outputs, taps = ceil_div(window.output[axis] - first, stride), range(last_tap, -1, -(stride // common))
        if outputs != 0:
            phases.append(
                _Phase(first, outputs, taps, (first + before - last_tap * dilation) // stride, dilation // common)
            )
    return phases


def _has_phases(node: Node) -> bool:
    window, groups = transposed_window_of(node), node.attrs["group"]
    if not is_floating(node) or math.prod(window.strides) > _MOST_PHASES or symbols_in(node.input(1).shape):
        return False
    if (
        groups < 1
        or node.input(1).shape[0] % groups
        or (node.optional(2) and node.input(2).shape != node.output.shape[1:2])
    ):
        return False
    return all(
        lower_bound(phase.outputs) >= 1 and isinstance(phase.outputs - size, int)
        for axis, size in enumerate(node.input(0).shape[2:])
        for phase in _phases(window, axis)
    )


@native("ConvTranspose", when=_has_phases, epilogue=True)
def lower_conv_transpose(low: CpuLowering, group: Group) -> None:
    node = group.anchor
    assert node
    window, x = transposed_window_of(node), low.view(node.input(0))
    phases = [_phases(window, axis) for axis in range(x.rank - 2)]
    x, out = _with_margins(low, x, phases), low.new(group.output, channels_last(x.rank))
    for phase in itertools.product(*phases):
        _lower_phase(low, group, x, phase, window.strides, out)


def _with_margins(low: CpuLowering, x: View, phases: list[list[_Phase]]) -> View:
    """`x` itself, channels last, with zeros around it as far as any phase reads."""
    before, after = [0, 0], [0, 0]
    for size, along in zip(x.shape[2:], phases):
        reading = [phase for phase in along if phase.taps]
        reaches = (p.outputs + p.first_input + (len(p.taps) - 1) * p.input_step - size for p in reading)
        before.append(max([0, *(-phase.first_input for phase in reading)]))
        after.append(max([0, *map(int, reaches)]))
    if not any(before + after):
        return x if x.strides[1] in (0, 1) else low.dense(x, channels_last(x.rank))
    whole = padded(low, x, before, after, 0, channels_last(x.rank))
    return whole.restrided(whole.shape, whole.strides, sum(b * stride for b, stride in zip(before, whole.strides)))


def _lower_phase(
    low: CpuLowering, group: Group, x: View, phase: tuple[_Phase, ...], strides: tuple[int, ...], out: View
) -> None:
    def in_phase(view: View) -> View:
        view = view.broadcast(out.shape)
        for axis, (along, stride) in enumerate(zip(phase, strides), 2):
            view = view.sliced(axis, along.first_output, along.outputs, stride)
        return view

    assert group.anchor
    if not all(along.taps for along in phase):
        zero = Term("Number", x.dtype, number=0)
        low.compute(expression(group, lambda value: in_phase(low.view(value)), zero), in_phase(out))
        return
    weights, groups, spatial = low.view(group.anchor.input(1)), group.anchor.attrs["group"], x.strides[2:]
    for axis, along in enumerate(phase, 2):
        weights = weights.sliced(axis, along.taps.start, len(along.taps), along.taps.step)
    patches = x.restrided(
        (*x.shape[:2], *(along.outputs for along in phase), *weights.shape[2:]),
        (*x.strides, *(along.input_step * stride for along, stride in zip(phase, spatial))),
        sum(along.first_input * stride for along, stride in zip(phase, spatial)),
    )
    filters = filters_by_group(weights, groups)  # channels and filters trade places in a transposed convolution
    panels = packed(low, filters.permuted([*range(filters.rank - 2), -1, -2]), 1)
    epilogue = expression(group, lambda value: by_group(in_phase(low.view(value)), groups))
    low.launch(product, by_group(patches, groups), panels, epilogue, by_group(in_phase(out), groups))
