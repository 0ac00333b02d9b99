"""MatMul."""

from collections.abc import Sequence

from trunkline.graph import Node, Value
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.jit import F32, F64
from trunkline.providers.cpu.kernels.product import product
from trunkline.providers.cpu.lowering.bfloat16 import operands
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.lowering import Frame

_CLASHING, _SPARE = 128, 16


def is_floating(node: Node) -> bool:
    return {value.dtype for value in node.operands} in ({F32}, {F64})


def stagger(low: CpuLowering, value: Value, order: Sequence[int]) -> None:
    """Asks for a spare line after each row, where neighbouring rows would compete for the same sets of the cache."""
    length = value.shape[order[-1]] if order else 0
    if isinstance(length, int) and length > _CLASHING and length % _CLASHING == 0 and value not in low.returned:
        after = tuple(_SPARE * (axis == order[-1]) for axis in range(value.rank))
        low.wanted_frames.setdefault(value, Frame((0,) * value.rank, after, tuple(order)))


@native("MatMul", when=is_floating, epilogue=True)
def lower_matmul(low: CpuLowering, group: Group) -> None:
    stagger(low, group.output, range(group.output.rank))
    a, b, out, epilogue = low.matrices(group)
    a, panels = operands(low, a, a.rank - 1, b, b.rank - 2)
    low.launch(product, a, panels.broadcast((*out.shape[: b.rank - 2], *panels.shape[-3:])), epilogue, out)
