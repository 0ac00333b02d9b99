"""The one driver for all rewrites: rebuild the graph through a `Builder` that holds the rules."""

from collections.abc import Callable, Mapping, Sequence

from trunkline.graph import Graph, Node, Type, Value
from trunkline.graph.ir import ancestors, placeholder, subgraphs
from trunkline.ops.builder import Builder, Rule

_LARGEST_SPARE_BYTES = 1024


class Rules(dict[str, list[Rule]]):
    """Rules by the kind of node that they start from."""

    def on(self, *kinds: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for kind in kinds:
                self.setdefault(kind, []).append(rule)
            return rule

        return register

    def __add__(self, other: "Rules") -> "Rules":
        return Rules({kind: self.get(kind, []) + other.get(kind, []) for kind in self.keys() | other.keys()})


def rewrite(graph: Graph, builder: Builder, input_types: Sequence[Type] | None = None) -> Graph:
    """With `input_types`, every type is inferred afresh; without, the nodes keep theirs."""
    types = input_types or [value.type for value in graph.inputs]
    inputs = [placeholder(value.node.name, type) for value, type in zip(graph.inputs, types, strict=True)]
    became = builder.inline(graph, inputs, keep_types=input_types is None)
    witnesses = list(dict.fromkeys([*(became[value] for value in graph.witnesses), *builder.witnesses()]))
    rebuilt = Graph(inputs, [became[value] for value in graph.outputs], witnesses=witnesses)
    names = {name: became[value] for name, value in graph.names.items() if value in became}
    return Graph(inputs, rebuilt.outputs, names and _cheap_to_keep(names, rebuilt), witnesses)


def _cheap_to_keep(names: Mapping[str, Value], graph: Graph) -> dict[str, Value]:
    """A value that the graph no longer needs can still be fetched, unless it would keep a large tensor in memory."""
    needed = graph.weights()

    def is_burden(value: Value) -> bool:
        return bool(value.weight and value.weight.nbytes > _LARGEST_SPARE_BYTES and value.weight not in needed)

    burdened: set[Node] = set()
    for node in ancestors(names.values(), graph.uses):
        if subgraphs(node) or any(is_burden(value) or value.node in burdened for value in node.operands):
            burdened.add(node)
    return {
        name: value
        for name, value in names.items()
        if value in graph.uses or not (is_burden(value) or value.node in burdened)
    }


def substitute(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """Each replacement has its value's type, and may be built on earlier values, even ones replaced too."""
    became = {value: value for value in graph.inputs}

    def copy(node: Node) -> None:
        inputs = tuple(value and became.get(value, value) for value in node.inputs)
        became.update(zip(node.outputs, (node if inputs == node.inputs else node.reading(inputs)).outputs))

    for node in graph.nodes:
        copy(node)
        for value in node.outputs:
            if new := replacements.get(value):
                for added in ancestors([new], became):
                    copy(added)
                became[value] = became.get(new, new)
    outputs, witnesses = ([became.get(value, value) for value in kept] for kept in (graph.outputs, graph.witnesses))
    return Graph(graph.inputs, outputs, witnesses=witnesses)
