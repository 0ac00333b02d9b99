"""What ONNX's schemas know about an operator: its output types, and its definition as a function of others."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trunkline.graph import UNKNOWN, Dim, Graph, Node, Type, Unknown, Value, facts
from trunkline.graph.convert import Converter
from trunkline.graph.ir import placeholder, subgraphs
from trunkline.graph.tensors import TensorReader, dtype_of, element_type_of

_LARGEST_PARAMETER = 64
_LOADED_AS = {"INT": int, "FLOAT": float, "STRING": str, "TENSOR": np.ndarray, "GRAPH": Graph}
_ATTRIBUTE = onnx.defs.OpSchema.AttrType


def schema_of(node: Node) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(node.op, min(node.version or 2**30, 2**30), node.domain)
    except onnx.defs.SchemaError:
        return None


def has_function(node: Node) -> bool:
    schema = schema_of(node)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def flaw_of(node: Node) -> str | None:
    """How the node's inputs or attributes break its schema, if they do."""
    if (schema := schema_of(node)) is None:
        return None
    for position in range(max(schema.min_input, len(node.inputs) - node.captures) if schema.inputs else 0):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if node.optional(position) is None and formal.option != formal.option.Optional:
            return f"input {formal.name} is missing"
    for name, declared in schema.attributes.items():
        kind, value = declared.type.name, node.attrs.get(name)  # type: ignore[attr-defined]
        if declared.required if value is None else not _is_of_kind(value, kind):
            return f"it needs attribute {name!r} as {kind.lower()}"
    return None


def _is_of_kind(value: object, kind: str) -> bool:
    if not kind.endswith("S"):
        return isinstance(value, _LOADED_AS.get(kind, object))
    items = value.tolist() if isinstance(value, np.ndarray) else value
    return isinstance(items, tuple | list) and all(_is_of_kind(item, kind[:-1]) for item in items)


def function_body(node: Node) -> Graph:
    """The standard's definition of `node`, as a graph over the node's operands."""
    schema = schema_of(node)
    assert schema is not None
    attrs = {
        name: helper.get_attribute_value(attr.default_value)
        for name, attr in schema.attributes.items()
        if attr.default_value.type
    }
    attrs = {name: _as_loaded(value) for name, value in attrs.items()} | dict(node.attrs)
    if schema.has_function:  # type: ignore[attr-defined]
        function = schema.function_body
    else:
        types = [_type_proto(value, {}) if value else onnx.TypeProto() for value in node.inputs]
        proto, encoded = to_proto(node, schema).SerializeToString(), [t.SerializeToString() for t in types]
        try:
            function = onnx.FunctionProto.FromString(schema.get_context_dependent_function(proto, encoded))  # type: ignore[attr-defined]
        except onnx.shape_inference.InferenceError as error:
            raise ValueError(error) from None
    if not function.node:
        raise Unknown
    inputs = [placeholder("") if value else None for value in node.inputs]
    converter = Converter(TensorReader(), {"": onnx.defs.onnx_opset_version(), node.domain: schema.since_version})
    return Graph([value for value in inputs if value], converter.call(function, inputs, attrs, len(node.types)))


def infer(node: Node) -> list[Type]:
    """Symbolic sizes pass through by name; every size that ONNX cannot tell gets a new symbol."""
    schema = schema_of(node)
    if schema is None or subgraphs(node):
        raise Unknown
    proto, symbols = to_proto(node, schema), dict[str, Dim]()
    present = {name: value for name, value in zip(proto.input, node.inputs) if value}
    types = {name: _type_proto(value, symbols) for name, value in present.items()}
    data = {
        name: numpy_helper.from_array(value.array)
        for name, value in present.items()
        if value.weight and value.size <= _LARGEST_PARAMETER
    }
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError, IndexError):
        raise Unknown from None
    return [_from_proto(inferred.get(name), symbols) for name in proto.output]


def to_proto(node: Node, schema: onnx.defs.OpSchema) -> onnx.NodeProto:
    inputs = [f"in{position}" if value else "" for position, value in enumerate(node.inputs)]
    proto = helper.make_node(node.op, inputs, [f"out{slot}" for slot in range(len(node.types))], domain=node.domain)
    for name, value in node.attrs.items():
        declared = schema.attributes.get(name)
        if value is None or declared is None or isinstance(value, Graph | bytes):
            continue
        if declared.type == _ATTRIBUTE.TENSOR:
            value = numpy_helper.from_array(value)
        elif isinstance(value, np.ndarray):
            value = value.tolist()
        elif declared.type == _ATTRIBUTE.FLOAT:
            value = float(value)
        if not isinstance(value, Sequence) or len(value):
            proto.attribute.append(helper.make_attribute(name, value))
    return proto


def _as_loaded(value: object) -> object:
    return value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value


def _type_proto(value: Value, symbols: dict[str, Dim]) -> onnx.TypeProto:
    symbols.update((str(dim), dim) for dim in value.shape)
    dims = [dim if isinstance(dim, int) else str(dim) for dim in value.shape]
    return helper.make_tensor_type_proto(element_type_of(value.dtype), dims)


def _from_proto(proto: onnx.TypeProto | None, symbols: dict[str, Dim]) -> Type:
    if proto is None or not proto.tensor_type.elem_type:
        return UNKNOWN
    dtype = dtype_of(proto.tensor_type.elem_type)
    if not proto.tensor_type.HasField("shape"):
        return Type(dtype, None)
    dims = (
        dim.dim_value
        if dim.HasField("dim_value")
        else symbols[dim.dim_param]
        if dim.dim_param in symbols
        else facts.fresh()
        for dim in proto.tensor_type.shape.dim
    )
    return Type(dtype, tuple(dims))
