"""The geometry of sliding windows, for every convolution and pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node, facts
from trunkline.graph.dims import ceil_div
from trunkline.ops.limits import check_tensor

_TOO_SMALL = "the padded input is smaller than the window"


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis.

    Output `o` reads inputs `o * stride - pad_before + tap * dilation`. With `ceil_mode`, the last window may reach
    past `pads_after`; those taps count for nothing, even in an average that counts padding.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: tuple[Dim, ...]
    pads_after: tuple[Dim, ...]
    output: tuple[Dim, ...]

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple((taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilations))

    def checked_output(self) -> tuple[Dim, ...]:
        """For shape rules."""
        for size in self.output:
            facts.require_at_least(size, 1, _TOO_SMALL)
        return self.output

    def pad(self, x: np.ndarray, fill: Any) -> np.ndarray:
        """`x` with all that the windows reach around its last axes."""
        if min(self.output) < 1:
            raise ValueError(_TOO_SMALL)
        leading = x.ndim - len(self.kernel)
        widths = [
            (int(before), max(0, int((count - 1) * stride + extent - before - size)))
            for before, count, stride, extent, size in zip(
                self.pads_before, self.output, self.strides, self.extents, x.shape[leading:]
            )
        ]
        check_tensor((*x.shape[:leading], *map(sum, zip(x.shape[leading:], *zip(*widths)))), x.dtype)
        return np.pad(x, [(0, 0)] * leading + widths, constant_values=fill) if any(map(any, widths)) else x

    def slide(self, padded: np.ndarray, spatial_axis: int, leading: int = 2) -> np.ndarray:
        """A view with one spatial axis turned into output positions, and their taps as a new last axis."""
        axis, stride = leading + spatial_axis, self.strides[spatial_axis]
        windows = np.lib.stride_tricks.sliding_window_view(padded, self.extents[spatial_axis], axis)
        starts = slice(0, int(self.output[spatial_axis]) * stride, stride)
        return windows[(slice(None),) * axis + (starts, ..., slice(None, None, self.dilations[spatial_axis]))]

    def patches(self, x: np.ndarray, fill: Any = 0) -> np.ndarray:
        """[..., *spatial] as a view of shape [..., *output, *kernel]."""
        view = self.pad(x, fill)
        for axis in range(len(self.kernel)):
            view = self.slide(view, axis, x.ndim - len(self.kernel))
        return view


def window_of(node: Node) -> Window:
    """The window of a Conv, ConvInteger, MaxPool or AveragePool node. Raises `Unknown` if shapes do not tell."""
    kernel = node.input(1).shape[2:] if node.op.startswith("Conv") else node.attrs.get("kernel_shape", ())
    return window(node.input(0).shape[2:], kernel, node.attrs)


def window(sizes: Sequence[Dim], kernel: Sequence[Dim], attrs: Mapping[str, Any]) -> Window:
    taps, strides, dilations, pads = window_attributes(len(sizes), kernel, attrs)
    auto_pad, axes = attrs.get("auto_pad") or "NOTSET", []
    for axis, (size, stride) in enumerate(zip(sizes, strides)):
        extent = (taps[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            count = ceil_div(size, stride)
            total = (count - 1) * stride + extent - size
            if extent < stride:
                total = 0 if extent == 1 else max(total, 0)
            axes.append((*split_padding(total, auto_pad), count))
        else:
            before, after = pads[axis], pads[len(sizes) + axis]
            # Rounding up never adds a window that would start beyond the input.
            slack = min(after - extent + stride - 1, -1) if attrs.get("ceil_mode") else after - extent
            axes.append((before, after, (size + before + slack) // stride + 1))
    befores, afters, output = zip(*axes)
    return Window(taps, strides, dilations, befores, afters, output)


def split_padding(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    less = total // 2
    return (less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less)


def window_attributes(
    rank: int, kernel: Sequence[Dim], attrs: Mapping[str, Any]
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """Kernel, strides, dilations and pads, checked and with their defaults."""
    taps, auto_pad = tuple(map(int, kernel)), attrs.get("auto_pad") or "NOTSET"
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad cannot be {auto_pad!r}")
    if tuple(attrs.get("kernel_shape") or taps) != taps:
        raise ValueError(f"kernel_shape is {list(attrs['kernel_shape'])}, but the weights have {list(taps)}")
    strides, dilations = (tuple(attrs.get(name) or (1,) * rank) for name in ("strides", "dilations"))
    pads = tuple((auto_pad == "NOTSET" and attrs.get("pads")) or (0,) * 2 * rank)
    for name, values in (("the kernel", taps), ("strides", strides), ("dilations", dilations)):
        if len(values) != rank or min(values, default=0) < 1:
            raise ValueError(f"{name} must be positive for each of the input's {rank} spatial axes: {list(values)}")
    if len(pads) != 2 * rank or min(pads) < 0:
        raise ValueError(f"pads must be {2 * rank} numbers, none negative: {list(pads)}")
    return taps, strides, dilations, pads
