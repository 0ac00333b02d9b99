"""Convolutions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trunkline.graph import Dim, Node, Type, facts
from trunkline.ops.limits import check_tensor
from trunkline.ops.registry import AxisMap, op
from trunkline.ops.rules import common_dtype, widened
from trunkline.ops.windows import Window, split_padding, window, window_attributes, window_of


def conv_dims(node: Node) -> tuple[Dim, ...]:
    x, w, group = node.input(0), node.input(1), node.attrs["group"]
    if x.rank != w.rank or x.rank < 3:
        raise ValueError(f"the input and the weights need one rank of at least 3, not {x.rank} and {w.rank}")
    if group < 1:
        raise ValueError("group must be positive")
    facts.require_equal(x.shape[1], w.shape[1] * group, "the input's channels and the weights' differ")
    facts.require_equal(w.shape[0] % group, 0, "the filters do not divide into the groups")
    return (x.shape[0], w.shape[0], *window_of(node).checked_output())


def _conv_type(node: Node) -> Type:
    dims = conv_dims(node)
    if bias := node.optional(2):
        if bias.rank != 1:
            raise ValueError("the bias must have rank 1")
        facts.require_equal(bias.shape[0], dims[1], "the bias needs one value for each filter")
    return Type(common_dtype(node.operands), dims)


def batch_axis_only(node: Node) -> list[AxisMap | None]:
    """The first input's first axis passes through; all else mixes."""
    others = [value and (None,) * value.rank for value in node.inputs[1:]]
    return [(0, *(None,) * (node.input(0).rank - 1)), *others]


def convolve(x: np.ndarray, w: np.ndarray, geometry: Window, group: int) -> np.ndarray:
    if group < 1 or x.shape[1] != w.shape[1] * group or w.shape[0] % group:
        raise ValueError(f"weights of shape {list(w.shape)} do not fit {x.shape[1]} channels in {group} groups")
    rank, output = x.ndim - 2, tuple(map(int, geometry.output))
    depth, filters = math.prod(w.shape[1:]), w.shape[0] // group
    patches = geometry.patches(x).transpose(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    y = np.empty((len(x), group, filters, math.prod(output)), x.dtype, like=x)
    for image, result in zip(patches, y):  # one image's columns at a time: they are many times its size
        np.matmul(w.reshape(group, filters, depth), image.reshape(group, depth, y.shape[3]), out=result)
    return y.reshape(len(x), w.shape[0], *output)


def add_bias(y: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise ValueError("the bias needs one value for each filter")
    return y if bias is None else y + widened(bias).reshape(y.shape[1], *(1,) * (y.ndim - 2))


@op("Conv", shape=_conv_type, axes=batch_axis_only)
def conv(
    x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None, *, group: int = 1, **attrs: object
) -> np.ndarray:
    y = convolve(widened(x), widened(w), window(x.shape[2:], w.shape[2:], attrs), group)
    return add_bias(y, bias).astype(x.dtype, copy=False)


def _transposed_window(sizes: Sequence[Dim], kernel: Sequence[Dim], attrs: dict) -> Window:
    """Input `i` adds to outputs `i * stride - pad_before + tap * dilation`. Pads may come out negative."""
    rank = len(sizes)
    taps, strides, dilations, pads = window_attributes(rank, kernel, attrs)
    auto_pad, wanted = attrs.get("auto_pad") or "NOTSET", tuple(attrs.get("output_shape") or ())[-rank:]
    extras, axes = attrs.get("output_padding") or (0,) * rank, []
    for axis, size in enumerate(sizes):
        full = (size - 1) * strides[axis] + (taps[axis] - 1) * dilations[axis] + 1 + extras[axis]
        if wanted:
            axes.append((*split_padding(max(full - wanted[axis], 0), auto_pad), wanted[axis]))
        elif auto_pad.startswith("SAME"):
            total = max(full - size * strides[axis], 0)
            axes.append((*split_padding(total, auto_pad), full - total))
        else:
            axes.append((pads[axis], pads[rank + axis], full - pads[axis] - pads[rank + axis]))
    befores, afters, output = zip(*axes)
    return Window(taps, strides, dilations, befores, afters, output)


def transposed_window_of(node: Node) -> Window:
    return _transposed_window(node.input(0).shape[2:], node.input(1).shape[2:], dict(node.attrs))


def _conv_transpose_type(node: Node) -> Type:
    x, w = node.input(0), node.input(1)
    facts.require_equal(x.shape[1], w.shape[0], "the input's channels and the weights' differ")
    output = transposed_window_of(node).output
    return Type(common_dtype(node.operands), (x.shape[0], w.shape[1] * node.attrs["group"], *output))


def overlap_add(columns: np.ndarray, geometry: Window) -> np.ndarray:
    """The reverse of `Window.patches`: sums [batch, channels, *kernel, *positions] into the window's output."""
    positions = columns.shape[2 + len(geometry.kernel) :]
    kept = [slice(int(before), int(before + size)) for before, size in zip(geometry.pads_before, geometry.output)]
    reach = [
        (count - 1) * stride + extent for count, stride, extent in zip(positions, geometry.strides, geometry.extents)
    ]
    sizes = [max(size, part.stop) for size, part in zip(reach, kept)]
    y = np.zeros(check_tensor((*columns.shape[:2], *sizes), columns.dtype), columns.dtype, like=columns)
    for tap in np.ndindex(geometry.kernel):
        targets = (
            slice(index * dilation, index * dilation + count * stride, stride)
            for index, dilation, count, stride in zip(tap, geometry.dilations, positions, geometry.strides)
        )
        y[:, :, *targets] += columns[:, :, *tap]
    return y[:, :, *kept]


@op("ConvTranspose", shape=_conv_transpose_type, axes=batch_axis_only)
def conv_transpose(
    x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None, *, group: int = 1, **attrs: object
) -> np.ndarray:
    geometry = _transposed_window(x.shape[2:], w.shape[2:], attrs)
    depth = w.shape[0] // group
    filters = widened(w).reshape(group, depth, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = filters @ widened(x).reshape(len(x), group, depth, math.prod(x.shape[2:]))
    y = overlap_add(columns.reshape(len(x), w.shape[1] * group, *w.shape[2:], *x.shape[2:]), geometry)
    return add_bias(y, bias).astype(x.dtype, copy=False)


@op("Col2Im", since=18)
def col2im(x: np.ndarray, image_shape: np.ndarray, block_shape: np.ndarray, **attrs: object) -> np.ndarray:
    sizes, kernel = tuple(image_shape.tolist()), block_shape.tolist()
    forward = window(sizes, kernel, attrs)
    columns = x.reshape(len(x), x.shape[1] // math.prod(kernel), *kernel, *map(int, forward.output))
    return overlap_add(widened(columns), replace(forward, output=sizes)).astype(x.dtype, copy=False)
