"""DynamicQuantizeLinear."""

from trunkline.graph import Node
from trunkline.providers.cpu.jit import F32, U8
from trunkline.providers.cpu.kernels.dynamic_range import MOST_PARTS, extremes_of_parts, quantize_parts
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.strided import View


@native("DynamicQuantizeLinear", when=lambda node: node.input(0).dtype == F32)
def lower_dynamic_quantize(low: CpuLowering, node: Node) -> None:
    x, flat = low.view(node.input(0)), ((node.output.size,), (1,))
    y, *given = low.new(node.output, x.order), *map(low.new, node.outputs[1:])
    scale, zero_point = *given, *(View.new(F32, ()), View.new(U8, ()))[len(given) :]
    values, extremes = low.dense(x, x.order).restrided(*flat), View.new(F32, (MOST_PARTS, 2))
    low.launch(extremes_of_parts, values, extremes)
    low.launch(quantize_parts, values, extremes, y.restrided(*flat), scale, zero_point)
