"""A model file being edited.

Edits are made to the file's own nodes, so whatever they do not touch stays as its exporter wrote it, for any runtime.
The engine reads the draft to say what each tensor is; its graph refers to the file by the tensors' names.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto, helper, numpy_helper, version_converter

from trunkline.errors import Fail, InvalidProtobuf
from trunkline.graph.convert import names_read, opsets_of, sorted_nodes
from trunkline.graph.tensors import TensorReader, element_type_of
from trunkline.passes.pipeline import Specialised, signature_of, specialise
from trunkline.session.loading import canonical_model
from trunkline.session.options import SessionOptions

CONTRIB = "com.microsoft"
AXES_ARE_INPUTS = 18
"""From this opset on, for reductions."""
LARGEST_SINGLE_FILE = 2**31 - 2**24
_LARGEST_INLINE_BYTES = 1024
_DATA_ALIGNMENT = 4096
_FIRST_IR_WITH_FREE_INITIALIZERS = 4


class Draft:
    def __init__(self, path: Path) -> None:
        try:
            self.proto = onnx.load_model_from_string(path.read_bytes())
        except DecodeError:
            raise InvalidProtobuf(f"{path} is not an ONNX model") from None
        graph, reader = self.proto.graph, TensorReader(path.absolute())
        self.files = list(dict.fromkeys([path, *external_files(self.proto, path)]))
        self.arrays = {tensor.name: reader.dense(tensor).array for tensor in graph.initializer}
        self.arrays |= {sparse.values.name: reader.sparse(sparse).array for sparse in graph.sparse_initializer}
        del graph.initializer[:], graph.sparse_initializer[:], graph.value_info[:]
        for tensor in _external_tensors(self.proto):
            tensor.CopyFrom(numpy_helper.from_array(reader.dense(tensor).array, tensor.name))
        self.notes: list[str] = []
        self._freeze_defaults()
        self.nodes = list(sorted_nodes(graph.node))
        self.outputs = [info.name for info in graph.output]
        self._serials = itertools.count()
        self._taken = {*self.arrays, *(info.name for info in graph.input), *_defined_names(graph)}

    def _freeze_defaults(self) -> None:
        graph = self.proto.graph
        required = [info for info in graph.input if info.name not in self.arrays]
        if (count := len(graph.input) - len(required)) and self.proto.ir_version >= _FIRST_IR_WITH_FREE_INITIALIZERS:
            self.notes.append(f"{count} initializers that a request could override are now constants")
        _assign(graph.input, required)
        self.proto.ir_version = max(self.proto.ir_version, _FIRST_IR_WITH_FREE_INITIALIZERS)

    @property
    def opset(self) -> int:
        return opsets_of(self.proto).get("", 0)

    def require_opset(self, least: int) -> None:
        if self.opset >= least:
            return
        try:
            converted = version_converter.convert_version(self._outline(), least)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise Fail(f"this needs opset {least}, and opset {self.opset} did not convert: {error}") from None
        self.notes.append(f"converted from opset {self.opset} to {least}")
        added = (tensor for tensor in converted.graph.initializer if tensor.name not in self.arrays)
        self.arrays |= {tensor.name: numpy_helper.to_array(tensor) for tensor in added}
        self.nodes = list(converted.graph.node)
        self._taken |= {*self.arrays, *_defined_names(converted.graph)}
        _assign(self.proto.opset_import, converted.opset_import)

    def name(self, hint: str) -> str:
        numbered = (f"{hint}_{next(self._serials)}" for _ in itertools.count())
        self._taken.add(name := next(name for name in itertools.chain([hint], numbered) if name not in self._taken))
        return name

    def constant(self, values: Any, hint: str = "constant") -> str:
        self.arrays[name := self.name(hint)] = np.asarray(values)
        return name

    def node(self, op: str, *inputs: Any, outputs: int | Sequence[str] = 1, **attrs: Any) -> NodeProto:
        """Inputs that are not names become constants. The caller puts the node in its place in `nodes`."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        made = [self.name(f"{op}_output") for _ in range(outputs)] if isinstance(outputs, int) else outputs
        node = helper.make_node(op, names, made, self.name(op), **attrs)
        if node.domain == CONTRIB and CONTRIB not in opsets_of(self.proto):
            self.proto.opset_import.add(domain=CONTRIB, version=1)
        return node

    def readers(self) -> dict[str, list[NodeProto | None]]:
        """The nodes that read each tensor. None stands for being an output."""
        found: dict[str, list[NodeProto | None]] = defaultdict(list, {name: [None] for name in self.outputs})
        for node in self.nodes:
            for name in names_read(node):
                found[name].append(node)
        return found

    def prune(self) -> None:
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(filter(None, node.output)):
                needed |= names_read(node)
                kept.append(node)
        self.nodes = kept[::-1]
        self.arrays = {name: array for name, array in self.arrays.items() if name in needed}

    def as_source(self) -> tuple[bytes, SessionOptions]:
        """What a session is made from. The weights do not pass through protobuf."""
        return self._outline().SerializeToString(), SessionOptions(initializers=dict(self.arrays))

    def specialised(self) -> Specialised:
        model = canonical_model(*self.as_source(), optimise=True)
        return specialise(model.graph, signature_of(model.inputs))

    def _outline(self) -> onnx.ModelProto:
        """The model, with its large tensors marked as external but given no place yet."""
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        _assign(model.graph.node, self.nodes)
        for name, array in self.arrays.items():
            # Types narrower than a byte, and strings, are not stored as NumPy holds them.
            if array.nbytes <= _LARGEST_INLINE_BYTES or array.dtype.kind not in "fiu":
                model.graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                declared = {"dims": array.shape, "data_type": element_type_of(array.dtype)}
                model.graph.initializer.add(name=name, data_location=TensorProto.EXTERNAL, **declared)
        return model

    def save(self, path: Path) -> None:
        """Weights that protobuf cannot hold go to a second file, `NAME.onnx.data`."""
        model = self._outline()
        large = [tensor for tensor in model.graph.initializer if tensor.data_location == TensorProto.EXTERNAL]
        if model.ByteSize() + sum(self.arrays[tensor.name].nbytes for tensor in large) > LARGEST_SINGLE_FILE:
            self._write_beside(large, path.with_name(f"{path.name}.data"))
        else:
            for tensor in large:
                tensor.ClearField("data_location")
                tensor.raw_data = self.arrays[tensor.name].tobytes()
        path.write_bytes(model.SerializeToString())

    def _write_beside(self, tensors: Sequence[TensorProto], path: Path) -> None:
        with path.open("wb") as file:
            for tensor in tensors:
                array, offset = self.arrays[tensor.name], file.seek(-file.tell() % _DATA_ALIGNMENT, 1)
                file.write(array.tobytes())
                for key, value in {"location": path.name, "offset": offset, "length": array.nbytes}.items():
                    tensor.external_data.add(key=key, value=str(value))


class Patch:
    """Nodes to put into a draft together, in the order of their making."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.nodes: list[NodeProto] = []

    def op(self, op: str, *inputs: Any, **attrs: Any) -> str:
        return self.multi(op, *inputs, **attrs)[0]

    def multi(self, op: str, *inputs: Any, **attrs: Any) -> Sequence[str]:
        self.nodes.append(self.draft.node(op, *inputs, **attrs))
        return self.nodes[-1].output

    def giving(self, name: str) -> list[NodeProto]:
        """The nodes, with the last one's output under an existing tensor's name."""
        self.nodes[-1].output[0] = name
        return self.nodes


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attr.name: helper.get_attribute_value(attr) for attr in node.attribute}


def kind_of(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def external_files(proto: onnx.ModelProto, path: Path) -> list[Path]:
    entries = (entry for tensor in _external_tensors(proto) for entry in tensor.external_data)
    return list(dict.fromkeys(path.parent / entry.value for entry in entries if entry.key == "location"))


def all_nodes(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attr in node.attribute:
            yield from all_nodes(attr.g.node)


def _external_tensors(proto: onnx.ModelProto) -> list[TensorProto]:
    nodes = all_nodes([*proto.graph.node, *(node for function in proto.functions for node in function.node)])
    inner = (tensor for node in nodes for attr in node.attribute for tensor in (attr.t, *attr.g.initializer))
    return [tensor for tensor in (*proto.graph.initializer, *inner) if tensor.data_location == TensorProto.EXTERNAL]


def _defined_names(graph: onnx.GraphProto) -> Iterator[str]:
    for node in all_nodes(graph.node):
        yield from (node.name, *node.input, *node.output)


def _assign(field: Any, messages: Sequence[Any]) -> None:
    messages = list(messages)
    del field[:]
    field.extend(messages)
