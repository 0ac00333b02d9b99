"""MatMul."""

from trunkline.graph import Node
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.jit import F32, F64
from trunkline.providers.cpu.kernels.product import product
from trunkline.providers.cpu.lowering.bfloat16 import operands
from trunkline.providers.cpu.lowering.registry import CpuLowering, native


def is_floating(node: Node) -> bool:
    return {value.dtype for value in node.operands} in ({F32}, {F64})


@native("MatMul", when=is_floating, epilogue=True)
def lower_matmul(low: CpuLowering, group: Group) -> None:
    a, b, out, epilogue = low.matrices(group)
    a, panels = operands(low, a, a.rank - 1, b, b.rank - 2)
    low.launch(product, a, panels.broadcast((*out.shape[: b.rank - 2], *panels.shape[-3:])), epilogue, out)
