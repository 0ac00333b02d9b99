"""Operators over boxes."""

import math

from trunkline.graph import Node
from trunkline.ops.detection import SURVIVORS
from trunkline.providers.cpu.jit import F32, I64
from trunkline.providers.cpu.kernels.boxes import Regions, roi_align, survivors
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.lowering import channels_last


@native(
    SURVIVORS, when=lambda node: all(value.dtype == (I64 if at == 2 else F32) for at, value in enumerate(node.operands))
)
def lower_survivors(low: CpuLowering, node: Node) -> None:
    boxes, scores = (low.dense(low.view(value)) for value in node.operands[:2])
    parameters = [value and low.view(value) for value in map(node.optional, (2, 3, 4))]
    low.launch(survivors, boxes, scores, parameters, bool(node.attrs["centred"]), low.new(node.output))


def _averages_float32(node: Node) -> bool:
    x, regions, images = node.operands
    fits = x.rank == 4 and regions.shape[1:] == (4,) and images.rank == 1 and images.dtype.kind == "i"
    return fits and x.dtype == regions.dtype == F32 and node.attrs["mode"].lower() == "avg"


@native("RoiAlign", when=_averages_float32)
def lower_roi_align(low: CpuLowering, node: Node) -> None:
    x, regions, images = map(low.view, node.operands)
    x, attrs = low.with_contiguous_channels(x), node.attrs
    shift, least = (0.5, -math.inf) if attrs["coordinate_transformation_mode"] == "half_pixel" else (0.0, 1.0)
    how = Regions(attrs["spatial_scale"], shift, least, attrs["sampling_ratio"])
    low.launch(roi_align, x, low.dense(regions), low.dense(images), how, low.new(node.output, channels_last(4)))
