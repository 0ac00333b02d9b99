"""MatMul."""

from collections.abc import Sequence

from trunkline.graph import Node, Value
from trunkline.passes.fusion import Group
from trunkline.providers.cpu.jit import F32, F64
from trunkline.providers.cpu.kernels.product import product
from trunkline.providers.cpu.lowering.bfloat16 import operands
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.lowering import Frame
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

_SHORTEST_VECTOR = 32
_CLASHING, _SPARE = 128, 16


def is_floating(node: Node) -> bool:
    return {value.dtype for value in node.operands} in ({F32}, {F64})


def _is_matrix_by_vector(a: View, b: View, out: View) -> bool:
    """Whether a panel would be nearly all padding, or be packed in each run to be read only once."""
    is_long = isinstance(b.shape[-2], int) and b.shape[-2] >= _SHORTEST_VECTOR and a.strides[-1] == 1
    is_one_row = all(size == 1 for size in out.shape[b.rank - 2 : -1])
    return (out.shape[-1] == 1 and is_long) or (is_one_row and not b.buffer.weight)


def _by_reduction(low: CpuLowering, a: View, b: View, out: View, epilogue: Term) -> None:
    depth = [b.shape[-2]]
    b = b.permuted([*range(b.rank - 2), b.rank - 1, b.rank - 2]).with_axes(b.rank - 2, out.shape[b.rank - 2 : -1])
    factors = (Term.load(view.broadcast((*out.shape, *depth))) for view in (a.with_axes(a.rank - 1, [1]), b))
    total = Term.of("ReduceSum", Term.of("Mul", *factors))

    def along_depth(leaf: Term) -> Term:
        return Term.load(leaf.view.with_axes(out.rank, depth)) if leaf.view else total if leaf.op == "Anchor" else leaf

    low.compute(epilogue.with_leaves(along_depth), out.with_axes(out.rank, depth), [out.rank])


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
    if _is_matrix_by_vector(a, b, out):
        _by_reduction(low, a, b, out, epilogue)
        return
    a, panels = operands(low, a, a.rank - 1, b, b.rank - 2)
    low.launch(product, a, panels.broadcast((*out.shape[: b.rank - 2], *panels.shape[-3:])), epilogue, out)
