"""Nearest and linear Resize, one axis at a time in the layout of the input, and bilinear GridSample."""

from trunkline.graph import Node
from trunkline.ops.resize import resized_axes
from trunkline.providers.cpu.jit import F32, I64
from trunkline.providers.cpu.kernels.resize import ROUNDINGS, TRANSFORMS, Sampling, between, nearest, sample
from trunkline.providers.cpu.kernels.warp import grid_sample
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.lowering import channels_last
from trunkline.providers.strided import View


def _is_plain(node: Node) -> bool:
    attrs = node.attrs
    if attrs["coordinate_transformation_mode"] not in TRANSFORMS or not resized_axes(node):
        return False
    if attrs["mode"] == "nearest":
        return attrs["nearest_mode"] in ROUNDINGS
    return (
        attrs["mode"] == "linear" and node.output.dtype == F32 and not (attrs["antialias"] or attrs["exclude_outside"])
    )


@native("Resize", when=_is_plain)
def lower_resize(low: CpuLowering, node: Node) -> None:
    x, scales = low.view(node.input(0)), resized_axes(node)
    rounding = node.attrs["nearest_mode"] if node.attrs["mode"] == "nearest" else None
    order = low.order_like(node.output, x)
    # The innermost first, while the tensor is small: it is the one axis that takes elements singly.
    for axis in sorted(scales, key=x.order.index, reverse=True):
        how = Sampling(x.shape[axis], scales[axis], node.attrs["coordinate_transformation_mode"], rounding)
        out = View.new(x.dtype, (*x.shape[:axis], node.output.shape[axis], *x.shape[axis + 1 :]), order)
        _along(low, x, axis, how, out)
        x = out
    low.views[node.output] = x


def _along(low: CpuLowering, x: View, axis: int, how: Sampling, out: View) -> None:
    length = out.shape[axis]
    offsets, fractions = View.new(I64, (2, length)), View.new(F32, (length,))
    low.launch(sample, how, x.strides[axis], offsets, fractions)
    data = x.sliced(axis, 0, 1).broadcast(out.shape)
    below, above, shares = (
        table.restrided(out.shape, [int(each == axis) for each in range(out.rank)])
        for table in (offsets, offsets.sliced(0, 1, 1), fractions)
    )
    if how.rounding:
        low.launch(nearest, data, below, out)
    else:
        low.launch(between, data, below, above, shares, out)


def _is_bilinear(node: Node) -> bool:
    plain = node.attrs["mode"] in ("linear", "bilinear") and node.attrs["padding_mode"] in ("zeros", "border")
    return plain and node.output.rank == 4 and all(value.dtype == F32 for value in node.operands)


@native("GridSample", when=_is_bilinear)
def lower_grid_sample(low: CpuLowering, node: Node) -> None:
    x, grid = map(low.view, node.operands)
    x = low.with_contiguous_channels(x)
    out, zeros_outside = low.new(node.output, channels_last(4)), node.attrs["padding_mode"] == "zeros"
    low.launch(grid_sample, x, grid, bool(node.attrs["align_corners"]), zeros_outside, out)
