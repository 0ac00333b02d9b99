"""Orders a graph's nodes, and cuts them into as few parts as the providers allow."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trunkline.graph import Graph, Node
from trunkline.graph.dims import symbols_in
from trunkline.graph.ir import subgraphs
from trunkline.ops.sizes import SIZES
from trunkline.passes.fusion import ELEMENTWISE, REDUCTIONS
from trunkline.providers import Provider

_LIGHT = ELEMENTWISE | REDUCTIONS | {"Concat", "Expand", "Gather", "Reshape", "Slice", "Transpose"}
"""These cost about as much as copying their operands to a device would."""
_LONGEST_SHAPE = 16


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
    on_host = [provider for provider in providers if not provider.has_own_memory]
    if len(on_host) < len(providers):
        owners |= {node: _owner(node, on_host, given) for node in _not_worth_a_copy(owners, users)}
    ready: dict[Provider | None, list[tuple[int, int, Node]]] = {owner: [] for owner in (None, *on_host, *providers)}

    def release(node: Node) -> None:
        heapq.heappush(ready[owners[node]], (node.priority if by_priority else 0, node.serial, node))

    for node in graph.nodes:
        if not waiting[node]:
            release(node)
    while queued := [owner for owner, queue in ready.items() if queue]:
        # NumPy goes first and devices last, so that the next part finds as much as possible ready.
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


def split(graph: Graph, later: Sequence[Node]) -> tuple[Graph, Graph]:
    """Two graphs to run in turn. `later` must hold every node that reads one of its own."""
    inside = set(later)
    passed_on = (value for value in graph.outputs if value.node not in inside and not value.weight)
    between = list(dict.fromkeys([*cut(graph, later).inputs, *passed_on]))
    return Graph(graph.inputs, between, witnesses=graph.witnesses), Graph(between, graph.outputs)


def _not_worth_a_copy(owners: dict[Node, Provider | None], users: dict[Node, list[Node]]) -> set[Node]:
    """Light work that a device claims but the host should keep: on shapes, or beside work that only the host can do."""
    on_device = {node for node, owner in owners.items() if owner and owner.has_own_memory}
    heavy: set[Node] = set()
    shapes: set[Node] = set()
    after_host: set[Node] = set()
    for node in owners:
        producers = {value.node for value in node.operands if not value.weight}
        small = node in on_device and isinstance(node.output.size, int) and node.output.size <= _LONGEST_SHAPE
        if node.kind == SIZES or (small and producers <= shapes):
            shapes.add(node)
        elif node in on_device and (node.kind not in _LIGHT or producers & heavy):
            heavy.add(node)
        elif node not in on_device or producers & after_host:
            after_host.add(node)
    kept = on_device - shapes
    for node in reversed(owners):
        if node in kept and node not in heavy:
            readers = [user in kept for user in users[node]]
            if not all(readers) or (node in after_host and not readers):
                kept.remove(node)
    return on_device - kept


def _ends_part(owner: Provider | None, priority: int, next_priority: int, by_priority: bool) -> bool:
    return owner is None or (by_priority and next_priority != priority)


def _owner(node: Node, providers: Sequence[Provider], given: set[str]) -> Provider | None:
    if subgraphs(node) or not all(value.type.is_tensor for value in (*node.operands, *node.outputs)):
        return None
    if not node.found_symbols <= given:
        return None  # its output's size is only known once it has run
    return next((provider for provider in providers if provider.claims(node)), None)
