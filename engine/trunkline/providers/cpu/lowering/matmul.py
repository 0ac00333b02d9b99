"""MatMul."""

from trunkline.graph import Node
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.jit import F32, F64
from trunkline.providers.cpu.kernels.product import product
from trunkline.providers.cpu.lowering.packing import packed
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.strided import View
from trunkline.providers.terms import expression


def is_floating(node: Node) -> bool:
    return {value.dtype for value in node.operands} in ({F32}, {F64})


@native("MatMul", when=is_floating, epilogue=True)
def lower_matmul(low: CpuLowering, group: Group) -> None:
    assert group.anchor
    a, b = (low.view(value) for value in group.anchor.operands)
    no_rows, no_columns = a.rank == 1, b.rank == 1
    a, b = a.with_axes(0, [1] * no_rows), b.with_axes(1, [1] * no_columns)

    def as_matrices(view: View) -> View:
        view = view.broadcast(group.domain)
        view = view.with_axes(view.rank, [1] * no_columns)
        return view.with_axes(view.rank - 1, [1] * no_rows)

    out = as_matrices(low.new(group.output))
    # Batch axes after the last one that B varies along are just more rows.
    b = b.broadcast((*out.shape[:-2], *b.shape[-2:]))
    batch_rank = max((axis + 1 for axis in range(b.rank - 2) if b.strides[axis] != 0), default=0)
    distinct = [size if stride != 0 else 1 for size, stride in zip(b.shape, b.strides[:batch_rank])]
    panels = packed(
        low, b.restrided((*distinct, *b.shape[-2:]), (*b.strides[:batch_rank], *b.strides[-2:])), batch_rank
    )
    panels = panels.broadcast((*out.shape[:batch_rank], *panels.shape[-3:]))
    epilogue = expression(group, lambda value: as_matrices(low.view(value)))
    low.launch(product, a.broadcast((*out.shape[:-1], a.shape[-1])), panels, epilogue, out)
