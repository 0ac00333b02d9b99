"""Turns ONNX's graphs and functions into `Graph`s: sorted, with local functions inlined and captures explicit."""

import heapq
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from trunkline.errors import InvalidGraph
from trunkline.graph.ir import UNKNOWN, Graph, Node, Type, Value, ancestors, constant, placeholder
from trunkline.graph.tensors import TensorReader, dtype_of
from trunkline.graph.wire import text
from trunkline.weights import intern

Scope = MutableMapping[str, Value | None]
PRIORITY_KEY = "trunkline.priority"
_DEEPEST_NESTING = 64
_MOST_NODES = 1_000_000


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


@dataclass(frozen=True)
class Converter:
    reader: TensorReader
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto] = field(default_factory=dict)
    caller_attrs: Mapping[str, Any] = field(default_factory=dict)
    depth: int = 0
    budget: Iterator[int] = field(default_factory=lambda: iter(range(_MOST_NODES)))

    def body(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope) -> list[Value]:
        """Adds every node's outputs to `scope`, and returns the values named by `outputs`."""
        for proto in sorted_nodes(nodes):
            for name, value in zip(proto.output, self._node(proto, scope)):
                if name:
                    scope[name] = value
        return [_look_up(name, scope, "the graph's outputs") for name in outputs]

    def call(
        self, function: onnx.FunctionProto, inputs: Sequence[Value | None], attrs: Mapping[str, Any], outputs: int
    ) -> list[Value]:
        defaults = {attr.name: self._attribute(attr, "") for attr in function.attribute_proto}
        inner = replace(
            self._nested(), opsets={**self.opsets, **opsets_of(function)}, caller_attrs=defaults | {**attrs}
        )
        scope: Scope = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        return inner.body(function.node, function.output[:outputs], scope)

    def _nested(self) -> "Converter":
        if self.depth == _DEEPEST_NESTING:
            raise InvalidGraph(f"functions or subgraphs nest more than {_DEEPEST_NESTING} deep")
        return replace(self, depth=self.depth + 1)

    def _node(self, proto: onnx.NodeProto, scope: Scope) -> list[Value]:
        if next(self.budget, None) is None:
            raise InvalidGraph(f"the model has more than {_MOST_NODES} nodes")
        domain, user = _domain(proto.domain), f"{proto.op_type} node {proto.name!r}"
        # A function's optional input is in scope as None.
        inputs = [
            (scope[name] if name in scope else _look_up(name, scope, user)) if name else None for name in proto.input
        ]
        while inputs and inputs[-1] is None:
            inputs.pop()
        outputs = max((slot + 1 for slot, name in enumerate(proto.output) if name), default=1)
        attrs = self._attributes(proto, domain)
        if function := self.functions.get((domain, proto.op_type, proto.overload)):
            return self.call(function, inputs, attrs, outputs)
        if (domain, proto.op_type) == ("", "Constant"):
            return [_constant_node(attrs, user)]
        if domain not in self.opsets:
            raise InvalidGraph(f"{user} is in domain {domain or 'ai.onnx'!r}, which the model does not import")
        bodies = {
            name: self._subgraph(attr, scope) for name, attr in attrs.items() if isinstance(attr, onnx.GraphProto)
        }
        if (domain, proto.op_type) in (("", "Loop"), ("", "Scan")) and "body" in bodies:
            attrs["declared_outputs"] = tuple(map(_declared_type, attrs["body"].output))
        captured = list(dict.fromkeys(value for _, outer in bodies.values() for value in outer))
        attrs |= {name: Graph([*body.inputs, *captured], body.outputs) for name, (body, _) in bodies.items()}
        node = Node(text(proto.op_type), (*inputs, *captured), attrs, (UNKNOWN,) * outputs, domain, self.opsets[domain])
        node.name, node.captures, node.priority = text(proto.name), len(captured), _priority(proto, user)
        return node.outputs

    def _subgraph(self, proto: onnx.GraphProto, outer: Scope) -> tuple[Graph, list[Value]]:
        """The subgraph, and the outer values that it reads."""
        local = {name: constant(weight) for name, weight in self.reader.initializers(proto, {}).items()}
        inputs = {info.name: placeholder(info.name) for info in proto.input if info.name not in local}
        scope: Scope = ChainMap({**local, **inputs}, outer)
        outputs = self._nested().body(proto.node, [info.name for info in proto.output], scope)
        visible = {value for name in _free_names(proto) if (value := outer.get(name)) and not value.weight}
        read = [*(value for node in ancestors(outputs, visible) for value in node.operands), *outputs]
        return Graph(list(inputs.values()), outputs), [value for value in read if value in visible]

    def _attributes(self, proto: onnx.NodeProto, domain: str) -> dict[str, Any]:
        attrs = {}
        for attr in proto.attribute:
            if not attr.ref_attr_name:
                attrs[text(attr.name)] = self._attribute(attr, domain)
            elif attr.ref_attr_name in self.caller_attrs:
                attrs[text(attr.name)] = self.caller_attrs[attr.ref_attr_name]
        return attrs

    def _attribute(self, attr: AttributeProto, domain: str) -> Any:
        """Lists become tuples, but arrays in `ai.onnx.ml`, where they hold whole models."""
        if attr.type == AttributeProto.TENSOR:
            return self.reader.dense(attr.t).array
        if attr.type == AttributeProto.SPARSE_TENSOR:
            return self.reader.sparse(attr.sparse_tensor).array
        if attr.type == AttributeProto.TYPE_PROTO:
            return attr.tp.SerializeToString()
        if domain == "ai.onnx.ml" and attr.type in (AttributeProto.INTS, AttributeProto.FLOATS):
            # Not by way of a list: protobuf hands NumPy the whole field at once.
            return np.array(attr.ints, "i8") if attr.type == AttributeProto.INTS else np.array(attr.floats, "f4")
        try:
            value = onnx.helper.get_attribute_value(attr)
            if attr.type == AttributeProto.STRINGS:
                value = list(map(bytes.decode, value))
            if not isinstance(value, list):
                return value.decode() if isinstance(value, bytes) else value
        except ValueError as error:
            raise InvalidGraph(f"attribute {attr.name!r} is damaged: {error}") from None
        return np.array(value, object) if domain == "ai.onnx.ml" else tuple(value)


_CONSTANT_DTYPES = {"value_int": np.int64, "value_float": np.float32, "value_string": object}


def _constant_node(attrs: Mapping[str, Any], user: str) -> Value:
    if len(attrs) != 1:
        raise InvalidGraph(f"{user} needs exactly one value")
    ((name, value),) = attrs.items()
    try:
        if name in ("value", "sparse_value"):
            if not isinstance(value, np.ndarray):
                raise TypeError("it is not a tensor")
            return constant(intern(value, adopt=True))
        return constant(intern(np.asarray(value, _CONSTANT_DTYPES[name.removesuffix("s")])))
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise InvalidGraph(f"{user} has no valid value in attribute {name!r}: {error}") from None


def _declared_type(info: onnx.ValueInfoProto) -> Type:
    """All that a loop without iterations knows of its scan outputs. Sizes that are not stated are 0."""
    tensor = info.type.tensor_type
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type in onnx.helper.get_all_tensor_dtypes() else None
    return Type(dtype, tuple(max(dim.dim_value, 0) for dim in tensor.shape.dim) if tensor.HasField("shape") else None)


def _priority(proto: onnx.NodeProto, user: str) -> int:
    try:
        return next((int(entry.value) for entry in proto.metadata_props if entry.key == PRIORITY_KEY), 0)
    except ValueError:
        raise InvalidGraph(f"{user}: {PRIORITY_KEY} is not an integer") from None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def _look_up(name: str, scope: Scope, user: str) -> Value:
    if (value := scope.get(name)) is None:
        raise InvalidGraph(f"{name!r}, needed by {user}, is not an input, an initializer or any node's output")
    return value


def names_read(node: onnx.NodeProto) -> set[str]:
    graphs = (attr.g for attr in node.attribute if attr.type == AttributeProto.GRAPH)
    return set(node.input).union(*map(_free_names, graphs))


def _free_names(graph: onnx.GraphProto) -> set[str]:
    defined = {*(info.name for info in graph.input), *(name for node in graph.node for name in node.output)}
    return {info.name for info in graph.output}.union(*map(names_read, graph.node)) - defined


def sorted_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The file's order wherever it is valid. The standard asks for sorted nodes, but ONNX Runtime does not."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise InvalidGraph(f"{name!r} is the output of two nodes")
    needs = [{producers[name] for name in names_read(node) if name in producers} for node in nodes]
    users = defaultdict(list)
    for position, needed in enumerate(needs):
        for producer in needed:
            users[producer].append(position)
    ready = [position for position, needed in enumerate(needs) if not needed]
    while ready:
        position = heapq.heappop(ready)
        yield nodes[position]
        for user in users[position]:
            needs[user].remove(position)
            if not needs[user]:
                heapq.heappush(ready, user)
    if stuck := next((node for node, needed in zip(nodes, needs) if needed), None):
        raise InvalidGraph(f"the graph has a cycle that reaches {stuck.op_type} node {stuck.name!r}")
