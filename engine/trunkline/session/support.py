"""Refuses, with one message, a model that uses operators which the engine lacks."""

from collections.abc import Iterator

from trunkline import errors
from trunkline.graph import Graph, Node
from trunkline.graph.ir import subgraphs
from trunkline.ops import standard
from trunkline.ops.registry import INTERNAL, find


def require_operators(graph: Graph) -> None:
    missing = {f"{node.kind} (opset {node.version})" for node in _all_nodes(graph) if not _supported(node)}
    if missing:
        raise errors.NotImplemented(f"the model uses operators that are not supported: {', '.join(sorted(missing))}")


def _supported(node: Node) -> bool:
    return node.domain != INTERNAL and (find(node) is not None or standard.has_function(node))


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in subgraphs(node).values():
            yield from _all_nodes(body)
