"""Products whose weights stay in 4 or 8 bits."""

from functools import partial

import ml_dtypes
import numpy as np

from trunkline.graph import Value
from trunkline.ops.compact import COMPACT_MATMUL
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.jit import F32, I32, U8
from trunkline.providers.cpu.kernels.compact_tile import compact_product
from trunkline.providers.cpu.kernels.register_tile import panel_width
from trunkline.providers.cpu.lowering.packing import panels_of
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.strided import View
from trunkline.providers.terms import expression
from trunkline.weights import derive


@native(COMPACT_MATMUL, epilogue=True)
def lower_compact_matmul(low: CpuLowering, group: Group) -> None:
    node = group.anchor
    assert node
    x, levels, scales, zero_points = node.operands
    a, width = low.view(x), panel_width(low.target, F32, int(levels.shape[1]))
    a = a if a.strides[-1] == 1 else low.dense(a)
    packed = _packed(levels, width, True), _packed(scales, width, False), _packed(zero_points, width, False)
    epilogue = expression(group, lambda value: low.view(value).broadcast(group.domain))
    a = a.restrided((*a.shape[:-1], levels.shape[0]), a.strides)  # a named size is known to be this constant
    low.launch(compact_product, a, *packed, node.attrs["block_size"], epilogue, low.new(group.output))


def _packed(value: Value, width: int, in_words: bool) -> View:
    source = value.weight
    assert source
    panels = derive(f"compact {width} {in_words}", [source], lambda: _panels(source.array, width, in_words))
    source.give_way_to(panels, partial(_unpacked, source.dtype, source.shape))
    return View.of(panels)


def _panels(matrix: np.ndarray, width: int, in_words: bool) -> np.ndarray:
    """Integers are stored less the least of their type."""
    if matrix.dtype != F32:
        matrix = matrix.astype(np.int8).view(U8) + U8.type(-ml_dtypes.iinfo(matrix.dtype).min)
    if in_words:
        by_column = matrix.T if matrix.max() > 15 else matrix.T[:, 0::2] | matrix.T[:, 1::2] << 4
        matrix = np.ascontiguousarray(by_column).view(I32).T
    return panels_of(matrix, 0, width)


def _unpacked(dtype: np.dtype, shape: tuple[int, ...], panels: np.ndarray) -> np.ndarray:
    by_column = np.ascontiguousarray(panels.swapaxes(1, 2).reshape(-1, panels.shape[1])[: shape[1]])
    if dtype == F32:
        return by_column.T
    fields = by_column.view(U8)
    if fields.shape[1] < shape[0]:
        fields = np.stack([fields & 15, fields >> 4], -1).reshape(shape[::-1])
    return (fields.T.astype(np.int16) + ml_dtypes.iinfo(dtype).min).astype(dtype)
