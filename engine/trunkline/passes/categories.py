"""Looks up all of a table's string columns in one step, since for a few rows a step costs more than its work."""

from collections import defaultdict

from trunkline.graph import Dim, Graph, Node, Unknown, Value
from trunkline.ops.builder import Builder
from trunkline.ops.ml.table import FIND, Search
from trunkline.ops.registry import INTERNAL
from trunkline.ops.slicing import slice_ranges
from trunkline.passes.rewrite import substitute

_Column = tuple[Value, int]


def merge_string_searches(graph: Graph, builder: Builder) -> Graph:
    by_rows: dict[Dim, dict[Node, _Column]] = defaultdict(dict)
    for node in graph.nodes:
        try:
            x = node.input(0) if node.kind == FIND else None
            if x and x.dtype == object and x.rank and x.size == x.shape[0] != 0 and (column := _origin(x, 0, graph)):
                by_rows[x.shape[0]][node] = column
        except Unknown:
            continue
    replacements: dict[Value, Value] = {}
    for columns in by_rows.values():
        inputs = list(dict.fromkeys(source for source, _ in columns.values()))
        searches = tuple(Search(inputs.index(x), column, node.attrs["keys"]) for node, (x, column) in columns.items())
        found = builder.op("FindInColumns", *inputs, domain=INTERNAL, searches=searches)
        for row, node in enumerate(columns):
            own = builder.op("Slice", found, [row], [row + 1], [0])
            replacements[node.output] = builder.op("Reshape", own, [-1, *node.output.shape[1:]])
    return substitute(graph, replacements) if replacements else graph


def _origin(value: Value, column: int, graph: Graph) -> _Column | None:
    """The column of a graph input that this column is. Columns count all that follows axis 0, in order."""
    while value not in graph.inputs:
        node = value.node
        if not node.operands or node.input(0).shape[:1] != value.shape[:1]:
            return None
        if node.kind == "Reshape":
            value = node.input(0)
        elif value.rank == 2 and (step := _step_back(node, column)):
            value, column = step
        else:
            return None
    return value, column


def _step_back(node: Node, column: int) -> _Column | None:
    source = node.input(0)
    if node.kind == "Slice" and source.rank == 2 and set(ranges := slice_ranges(node)) == {1}:
        return source, int(ranges[1].start) + column * ranges[1].step
    if node.kind == "Gather" and source.rank == 2 and node.attrs["axis"] in (1, -1):
        index, width = int(node.input(1).array[column]), int(source.shape[1])
        return (source, index % width) if -width <= index < width else None
    if node.kind == "Concat" and node.attrs["axis"] in (1, -1):
        for part in node.operands:
            if column < int(part.shape[1]):
                return part, column
            column -= int(part.shape[1])
    return None
