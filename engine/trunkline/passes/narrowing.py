"""What dead-row removal and token packing share: running nodes on fewer positions of an axis that they do not mix."""

from collections.abc import Sequence

from trunkline.graph import Dim, Node, Unknown, Value
from trunkline.ops.builder import Builder
from trunkline.ops.compact import COMPACT_MATMUL
from trunkline.ops.fused import ATTENTION
from trunkline.ops.registry import find
from trunkline.passes.fusion import ELEMENTWISE, REDUCTIONS
from trunkline.passes.views import reshape, same_op

# None of these can fail on its data, so leaving positions out hides no error.
_NARROWABLE = ELEMENTWISE | REDUCTIONS | {"MatMul", "Reshape", "Softmax", "Transpose", ATTENTION}
_NARROWABLE |= {"DequantizeLinear", "MatMulInteger", "QuantizeLinear", COMPACT_MATMUL}  # never DynamicQuantizeLinear


def source_axes(node: Node, axis: int) -> list[int | None] | None:
    """For each input, its axis that runs along `axis` of the output, if any. None if the node cannot be narrowed."""
    definition = find(node)
    if node.kind not in _NARROWABLE or definition is None or definition.axes is None:
        return None
    try:
        maps = [*definition.axes(node), *[None] * len(node.inputs)]
        sources = [axes.index(axis) if axes and axis in axes else None for axes, _ in zip(maps, node.inputs)]
        sources = [None if at is None or node.input(i).shape[at] == 1 else at for i, at in enumerate(sources)]
    except Unknown:
        return None
    return sources if any(source is not None for source in sources) else None


def narrowed(g: Builder, node: Node, inputs: Sequence[Value | None], sizes: dict[int, Dim]) -> Value:
    """`node` on narrower inputs. `sizes` gives the output's axes that change."""
    if node.kind == "Reshape" and inputs[0]:
        return reshape(g, inputs[0], [sizes.get(axis, size) for axis, size in enumerate(node.output.shape)])
    return same_op(g, node, inputs)
