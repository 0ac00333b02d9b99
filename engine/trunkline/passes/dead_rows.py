"""Computes only the row that is read: a classifier on token 0 needs little more of its last layer than that row."""

from collections import defaultdict
from typing import NamedTuple

from trunkline.graph import Dim, Graph, Node, Unknown, Value
from trunkline.ops.builder import Builder
from trunkline.ops.slicing import slice_ranges
from trunkline.passes.narrowing import narrowed, source_axes
from trunkline.passes.rewrite import substitute


class Row(NamedTuple):
    axis: int
    position: Dim


def row_taken(node: Node) -> Row | None:
    """What a Slice takes, if it is one position of one axis."""
    try:
        ranges = slice_ranges(node) if node.kind == "Slice" else {}
    except Unknown:
        return None
    if len(ranges) != 1:
        return None
    ((axis, (start, length, _)),) = ranges.items()
    return Row(axis, start) if length == 1 else None


def remove_dead_rows(graph: Graph, g: Builder) -> Graph:
    wanted: dict[Value, set[Row | None]] = defaultdict(set, {value: {None} for value in graph.outputs})
    plan: dict[Node, tuple[Row, list[Row | None]]] = {}
    for node in reversed(graph.nodes):
        row = next(iter(wanted[node.output])) if len(wanted[node.output]) == 1 else None
        reads = [row_taken(node), *[None] * len(node.inputs)]
        if row and (axes := source_axes(node, row.axis)):
            reads = [None if axis is None else Row(axis, row.position) for axis in axes]
            plan[node] = row, reads
        for value, read in zip(node.inputs, reads):
            if value:
                wanted[value].add(read)

    rows: dict[Value, Value] = {}

    def take(value: Value | None, row: Row | None) -> Value | None:
        if value is None or row is None:
            return value
        return rows.get(value) or g.op("Slice", value, [row.position], [row.position + 1], [row.axis])

    for node, (row, reads) in reversed(plan.items()):
        with g.standing_for(node):
            rows[node.output] = narrowed(g, node, list(map(take, node.inputs, reads)), {row.axis: 1})
    ends = (node for node in graph.nodes if node not in plan and node.inputs and node.inputs[0] in rows)
    return substitute(graph, {node.output: rows[node.input(0)] for node in ends})
