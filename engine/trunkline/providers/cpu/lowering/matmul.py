"""MatMul."""

from trunkline.graph import Node
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.jit import F32, F64
from trunkline.providers.cpu.kernels.product import product
from trunkline.providers.cpu.lowering.packing import packed
from trunkline.providers.cpu.lowering.registry import CpuLowering, native


def is_floating(node: Node) -> bool:
    return {value.dtype for value in node.operands} in ({F32}, {F64})


@native("MatMul", when=is_floating, epilogue=True)
def lower_matmul(low: CpuLowering, group: Group) -> None:
    a, b, out, epilogue = low.matrices(group)
    panels = packed(low, b, b.rank - 2)
    low.launch(product, a, panels.broadcast((*out.shape[: b.rank - 2], *panels.shape[-3:])), epilogue, out)
