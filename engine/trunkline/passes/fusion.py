"""Groups nodes into kernels by kind, not by spelling.

A group is elementwise operators and reductions over one set of axes, or one anchor (a product, say) and the elementwise
operators after it. Any exporter's GELU, norm or softmax comes out as one kernel without a pattern of its own.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from trunkline.graph import Dim, Graph, Node, Value
from trunkline.ops.reductions import reduced_axes
from trunkline.ops.tables import LOOKUP

TRANSCENDENTAL = frozenset(
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Pow Sigmoid Sin Sinh Tan Tanh".split()  # noqa: SIM905
)
ELEMENTWISE = (
    TRANSCENDENTAL
    | frozenset(
        "Abs Add And Cast Ceil Div Equal Floor Greater GreaterOrEqual IsNaN Less LessOrEqual Max Min Mul "  # noqa: SIM905
        "Neg Not Or Round Sign Sqrt Sub Where Xor".split()
    )
    | {LOOKUP}
)
REDUCTIONS = frozenset({"ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"})
"""In a group they keep their axes, which `primitives` sees to."""

_LARGEST_GROUP = 64
_Reduction = tuple[tuple[Dim, ...], tuple[int, ...]]


@dataclass(eq=False)
class Group:
    output: Value
    domain: tuple[Dim, ...]
    """The shape that every member broadcasts to."""
    reduced: tuple[int, ...] | None = None
    nodes: list[Node] = field(default_factory=list)
    """Producers first, without the anchor."""
    anchor: Node | None = None


def groups(graph: Graph, anchors: Collection[str]) -> list[Group | Node]:
    """The graph's work in an order that can run. Nodes that are neither fusable nor anchors stand alone."""
    reductions = _row_values(graph)
    users: dict[Value, set[Group | None]] = defaultdict(set, {value: {None} for value in graph.outputs})
    work: list[Group | Node] = []
    for node in reversed(graph.nodes):
        group = None
        if node.kind in ELEMENTWISE or node.kind in REDUCTIONS or node.kind in anchors:
            group = next(iter(users[node.output])) if len(users[node.output]) == 1 else None
            if not (group and _joins(group, node, reductions.get(node), node.kind in anchors)):
                domain, reduced = reductions.get(node) or (node.output.shape, None)
                work.append(group := Group(node.output, domain, reduced))
            if node.kind in anchors:
                group.anchor, group = node, None  # its operands are read whole, so they cannot be members
            else:
                group.nodes.insert(0, node)
                group.reduced = reductions[node][1] if node in reductions else group.reduced
        else:
            work.append(node)
        for value in node.operands:
            users[value].add(group)
    return work[::-1]


def _joins(group: Group, node: Node, reduction: _Reduction | None, is_anchor: bool) -> bool:
    if len(group.nodes) >= _LARGEST_GROUP:
        return False
    if reduction:
        return not group.anchor and reduction[0] == group.domain and group.reduced in (None, reduction[1])
    # A smaller operand is worth computing once, on its own, rather than again for every element it is broadcast to.
    return node.output.shape == group.domain and not (is_anchor and (group.anchor or group.reduced is not None))


def _row_values(graph: Graph) -> dict[Node, _Reduction]:
    """The reductions, and the elementwise nodes that go on from one at its reduced shape."""
    found: dict[Node, _Reduction] = {}
    for node in graph.nodes:
        if node.kind in REDUCTIONS:
            found[node] = (node.input(0).shape, reduced_axes(node))
        elif node.kind in ELEMENTWISE:
            for value in node.operands:
                if value.node in found and value.shape == node.output.shape:
                    found[node] = found[value.node]
    return found
