"""Orders a graph's nodes, and cuts them into as few parts as the providers allow."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trunkline.graph import Graph, Node
from trunkline.graph.dims import symbols_in
from trunkline.graph.ir import subgraphs
from trunkline.providers import Provider


class Part(NamedTuple):
    provider: Provider | None
    graph: Graph


def partition(graph: Graph, providers: Sequence[Provider], by_priority: bool) -> Iterator[Part]:
    """Each part reads only graph inputs, constants and earlier parts. A part without a provider is a single node."""
    given = symbols_in(dim for value in graph.inputs for dim in value.type.dims or ())
    owners = {node: _owner(node, providers, given) for node in graph.nodes}
    waiting = {node: {value.node for value in node.operands} & owners.keys() for node in graph.nodes}
    users = defaultdict(list)
    for node, producers in waiting.items():
        for producer in producers:
            users[producer].append(node)
    ready: dict[Provider | None, list[tuple[int, int, Node]]] = {owner: [] for owner in (None, *providers)}

    def release(node: Node) -> None:
        heapq.heappush(ready[owners[node]], (node.priority if by_priority else 0, node.serial, node))

    for node in graph.nodes:
        if not waiting[node]:
            release(node)
    while queued := [owner for owner, queue in ready.items() if queue]:
        # NumPy goes first, so that the next native part finds as much as possible ready.
        owner = min(queued, key=lambda owner: ready[owner][0][0])
        nodes: list[Node] = []
        while ready[owner] and not (nodes and _ends_part(owner, nodes[0].priority, ready[owner][0][0], by_priority)):
            nodes.append(node := heapq.heappop(ready[owner])[2])
            for user in users[node]:
                waiting[user].remove(node)
                if not waiting[user]:
                    release(user)
        yield Part(owner, cut(graph, nodes))


def cut(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """The part of `graph` that `nodes` make up."""
    inside = set(nodes)
    reads = [value for node in nodes for value in node.operands]
    inner_uses: dict[object, int] = defaultdict(int)
    for value in reads:
        inner_uses[value] += 1
    inputs = dict.fromkeys(value for value in reads if value.node not in inside and not value.weight)
    outputs = [value for node in nodes for value in node.outputs if graph.uses[value] > inner_uses[value]]
    return Graph(list(inputs), outputs)


def _ends_part(owner: Provider | None, priority: int, next_priority: int, by_priority: bool) -> bool:
    return owner is None or (by_priority and next_priority != priority)


def _owner(node: Node, providers: Sequence[Provider], given: set[str]) -> Provider | None:
    if subgraphs(node) or not all(value.type.is_tensor for value in (*node.operands, *node.outputs)):
        return None
    contents = (value.type.content for value in node.operands)
    known = symbols_in(dim for value in node.operands for dim in value.shape)
    known |= symbols_in(dim for content in contents if content is not None for dim in content.flat)
    if not symbols_in(dim for value in node.outputs for dim in value.shape) <= known | given:
        return None  # its output's size is only known once it has run
    return next((provider for provider in providers if provider.claims(node)), None)
