"""A float product whose weights stay quantised. Only passes make it."""

import numpy as np

from trunkline.graph import Node, Type
from trunkline.ops.matmul import matmul_axes, matmul_dims, multiply
from trunkline.ops.quantize import dequantize_linear
from trunkline.ops.registry import INTERNAL, AxisMap, op

COMPACT_MATMUL = f"{INTERNAL}.CompactMatMul"


def _axes(node: Node) -> list[AxisMap | None]:
    return [*matmul_axes(node), (None, None), (None, None)]


@op("CompactMatMul", domain=INTERNAL, shape=lambda node: Type(node.input(0).dtype, matmul_dims(node)), axes=_axes)
def compact_matmul(
    x: np.ndarray, levels: np.ndarray, scales: np.ndarray, zero_points: np.ndarray, *, block_size: int
) -> np.ndarray:
    """`levels` is [depth, column]. The scales and zero points are [block of depth, column]."""
    return multiply(x, dequantize_linear(levels, scales, zero_points, axis=0, block_size=block_size))
