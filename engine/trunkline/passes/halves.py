"""Computes a float16 graph in float32, rounding only at its outputs and where it casts, as ONNX Runtime's CPU does."""

from dataclasses import replace

import numpy as np

from trunkline.graph import Graph, Node, Type, Value
from trunkline.graph.ir import constant, placeholder
from trunkline.ops.builder import Builder
from trunkline.weights import intern

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)
_LARGEST_PARAMETER = 16


def has_halves(node: Node) -> bool:
    return any(value.dtype == F16 for value in (*node.operands, *node.outputs))


def _wide_type(type: Type) -> Type:
    return Type(F32, type.dims) if type.dtype == F16 else type


def _on(node: Node, inputs: tuple[Value | None, ...]) -> Node:
    return replace(node, inputs=inputs, types=tuple(map(_wide_type, node.types)))


def wide_twin(node: Node) -> Node:
    """The node as `widened` would have it, to ask a provider about. Large constants are not converted for that."""

    def wide(value: Value) -> Value:
        if value.dtype != F16:
            return value
        is_parameter = value.weight and value.size <= _LARGEST_PARAMETER
        return constant(intern(value.array.astype(F32))) if is_parameter else placeholder("", _wide_type(value.type))

    return _on(node, tuple(value and wide(value) for value in node.inputs))


def widened(graph: Graph, g: Builder) -> Graph:
    became: dict[Value, Value] = {}
    cast = {node.input(0) for node in graph.nodes if node.kind == "Cast" and node.version}

    def wide(value: Value) -> Value:
        return became.get(value) or (g.cast(value, F32) if value.dtype == F16 else value)

    for node in graph.nodes:
        with g.standing_for(node):
            inputs = tuple(value and wide(value) for value in node.inputs)
            if node.kind == "Cast" and node.output.dtype == F16:
                exact = g.cast(wide(node.input(0)), F32)
                # A cast without a version only ends a lowering, such as a norm's: the model did not ask for it.
                became[node.output] = g.cast(g.cast(exact, F16), F32) if node.version or node.output in cast else exact
            else:
                became.update(zip(node.outputs, _on(node, inputs).outputs))
    return Graph(graph.inputs, [g.cast(wide(value), value.dtype) for value in graph.outputs])
