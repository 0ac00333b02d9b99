"""Makes one product of the projections that share an input, such as attention's queries, keys and values."""

from collections import defaultdict
from itertools import accumulate, pairwise

from trunkline.graph import Graph, Node, Value
from trunkline.ops.builder import Builder
from trunkline.passes.fusion import ELEMENTWISE
from trunkline.passes.rewrite import substitute


def merge_projections(graph: Graph, g: Builder) -> Graph:
    """Those that have more than a bias to fuse are left alone."""
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.operands:
            users[value].append(node)
    families: dict[tuple[Value, bool], list[tuple[Value, Value, Value | None]]] = defaultdict(list)
    for node in graph.nodes:
        if node.kind == "MatMul" and node.input(1).weight and node.input(1).rank == 2:
            bias = _bias(node.output, users[node.output][0]) if users[node.output] else None
            bias = bias if graph.uses[node.output] == 1 else None
            result = users[node.output][0].output if bias else node.output
            if result not in graph.outputs and not any(user.kind in ELEMENTWISE for user in users[result]):
                families[node.input(0), bias is not None].append((result, node.input(1), bias))

    replacements: dict[Value, Value] = {}
    for (x, biased), members in families.items():
        if len(members) > 1:
            results, weights, biases = zip(*members)
            with g.standing_for(results[0].node):
                merged = g.op("MatMul", x, g.op("Concat", *weights, axis=1))
                merged = g.op("Add", merged, g.op("Concat", *biases, axis=0)) if biased else merged
                edges = pairwise(accumulate((weight.shape[1] for weight in weights), initial=0))
                for result, (start, end) in zip(results, edges):
                    replacements[result] = g.op("Slice", merged, [start], [end], [-1])
    return substitute(graph, replacements)


def _bias(product: Value, user: Node) -> Value | None:
    others = (value for value in user.operands if value.weight and value.shape == product.shape[-1:])
    return next(others, None) if user.kind == "Add" else None
