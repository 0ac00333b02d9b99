"""Loads a model file: its graph, its declared interface and its metadata."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from trunkline.errors import InvalidGraph, NoSuchFile, ResourceExhausted
from trunkline.graph import wire
from trunkline.graph.convert import Converter, Scope, opsets_of
from trunkline.graph.ir import Graph, Type, constant, placeholder
from trunkline.graph.tensors import TensorReader, dtype_of, element_type_of
from trunkline.weights import Weight

_FIRST_IR_WITH_OVERRIDES = 4


@dataclass(frozen=True)
class Port:
    """An input or output as the file declares it."""

    name: str
    type: str
    """In ONNX's notation: `tensor(float)`, `seq(map(int64,tensor(float)))`."""
    dtype: np.dtype | None = None
    """None unless this is a tensor."""
    dims: tuple[int | str | None, ...] | None = None
    denotations: tuple[str, ...] = ()
    """What each dimension stands for, such as `DATA_BATCH`."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Model:
    graph: Graph
    inputs: tuple[Port, ...]
    """One for each input of the graph, those with a default included."""
    outputs: tuple[Port, ...]
    defaults: Mapping[str, Weight]
    """Initializers that a feed may override."""
    metadata: ModelMetadata


def load(
    source: str | os.PathLike[str] | bytes,
    supplied: Mapping[str, np.ndarray] | None = None,
    external_data_root: Path | None = None,
    external_data_folder: Path | None = None,
) -> Model:
    """`supplied` tensors replace the file's initializers of the same name, before anything is computed from them."""
    try:
        if isinstance(source, bytes):
            beside = external_data_folder and external_data_folder / "model.onnx"
            return _load(io.BytesIO(source), TensorReader(beside, external_data_root, supplied))
        path = Path(source).absolute()
        with path.open("rb") as file:
            return _load(file, TensorReader(path, external_data_root, supplied))
    except OSError as error:
        raise NoSuchFile(f"cannot read model file {path.name!r}: {error.strerror}") from None
    except MemoryError as error:
        raise ResourceExhausted(f"the model does not fit in memory: {error}") from None


def _load(file: BinaryIO, reader: TensorReader) -> Model:
    proto, spans = wire.parse(file)
    if not proto.graph.output:
        raise InvalidGraph("the model has no outputs")
    functions = {(function.domain, function.name, function.overload): function for function in proto.functions}
    converter = Converter(reader, opsets_of(proto), functions)
    weights = reader.initializers(proto.graph, spans)
    overridable = proto.ir_version >= _FIRST_IR_WITH_OVERRIDES
    inputs = {info.name: _port(info) for info in proto.graph.input if overridable or info.name not in weights}
    placeholders = {name: placeholder(name) for name in inputs}
    scope: Scope = {**{name: constant(weight) for name, weight in weights.items()}, **placeholders}
    outputs = converter.body(proto.graph.node, [info.name for info in proto.graph.output], scope)
    return Model(
        Graph(list(placeholders.values()), outputs, {name: value for name, value in scope.items() if value}),
        tuple(inputs.values()),
        tuple(map(_port, proto.graph.output)),
        {name: weights[name] for name in inputs if name in weights},
        _metadata(proto),
    )


def _metadata(proto: onnx.ModelProto) -> ModelMetadata:
    custom = {wire.text(entry.key): wire.text(entry.value) for entry in proto.metadata_props}
    texts = proto.producer_name, proto.graph.name, proto.graph.doc_string, proto.domain, proto.doc_string
    producer, graph_name, graph_description, domain, description = map(wire.text, texts)
    return ModelMetadata(producer, graph_name, graph_description, domain, description, proto.model_version, custom)


def _port(info: onnx.ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    try:
        if isinstance(info.name, bytes):
            raise ValueError("its name is not UTF-8")
        if not tensor.elem_type:
            return Port(info.name, _notation(info.type))
        dims = tuple(_declared(dim) for dim in tensor.shape.dim) if tensor.HasField("shape") else None
        denotations = tuple(wire.text(dim.denotation) for dim in tensor.shape.dim)
        return Port(info.name, _notation(info.type), dtype_of(tensor.elem_type), dims, denotations)
    except ValueError as error:
        raise InvalidGraph(f"the declaration of {info.name!r} is damaged: {error}") from None


def port_of(name: str, known: Type) -> Port:
    """How a value inside a graph would be declared."""
    if known.dtype is None:
        return Port(name, "undefined")
    dims = None if known.dims is None else tuple(dim if isinstance(dim, int) else None for dim in known.dims)
    return Port(name, f"tensor({element_name(element_type_of(known.dtype))})", known.dtype, dims)


def _declared(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else wire.text(dim.dim_param) or None


def _notation(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element_name(proto.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_notation(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_notation(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({element_name(proto.map_type.key_type)},{_notation(proto.map_type.value_type)})"
    return "undefined"


def element_name(element_type: int) -> str:
    return onnx.TensorProto.DataType.Name(element_type).lower()
