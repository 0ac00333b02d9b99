"""From a model's folder to an engine session."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

import trunkline as rt
from trunkline.graph import wire
from trunkline_server.repository.config import ModelConfig
from trunkline_server.repository.discovery import FOREIGN_MODEL_FILES, TOKENIZER, ModelSource, onnx_files
from trunkline_server.repository.errors import LoadError
from trunkline_server.repository.files import Files, real, stays_below
from trunkline_server.repository.shared_tensors import supply_shared_tensors
from trunkline_server.repository.triton_config import EXPORT_HINT


@dataclass
class OpenedGraph:
    session: Any
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Class names of the outputs that were ZipMaps."""


def find_graph(source: ModelSource, version: int, config: ModelConfig, files: Files) -> Path:
    """A graph may be a link to anywhere: it is only ever parsed as ONNX, never shown to a client."""
    if source.file:
        files.exists(source.file)
        return source.file
    folder = source.versions[version]
    if not stays_below(config.file):
        raise LoadError(f"{config.file!r} leads outside the model's folder")
    names = [config.file] if config.file else ["model.onnx", "onnx/model.onnx"]
    # Triton takes a folder in the file's place, for a model with external data.
    for path in (place for name in names for place in (folder / name / "model.onnx", folder / name)):
        if files.exists(path):
            return path
    if config.file:
        raise LoadError(f"{config.file!r} is missing")
    others = onnx_files(folder) or onnx_files(folder / "onnx")
    if len(others) > 1:
        raise LoadError(f"choose one of {', '.join(path.name for path in others)} with `file` in model.toml")
    if others and files.exists(others[0]):
        return others[0]
    for name in FOREIGN_MODEL_FILES:
        if files.exists(folder / name):
            raise LoadError(f"{name} is not an ONNX model; {EXPORT_HINT}")
    hint = f'; to serve the tokenizer alone, put file = "{TOKENIZER}" in model.toml'
    raise LoadError("its folder has no model.onnx" + (hint if files.exists(folder / TOKENIZER) else ""))


def open_graph(
    path: Path, folder: Path, config: ModelConfig, files: Files, options: Any, providers: list
) -> OpenedGraph:
    with path.open("rb") as file:
        outline, _ = wire.parse(file)  # without the large weights
    external = [files.require(path.parent, location) for location in sorted(set(_external_locations(outline.graph)))]
    data_root = files.boundary_of(external[0]) if external else real(path.parent)
    options.add_session_config_entry("trunkline.external_data_root", str(data_root))
    supply_shared_tensors(outline.graph, config.shared_tensors, folder, files, options)

    source: Path | bytes = path
    labels = {}
    if any(node.op_type == "ZipMap" for node in outline.graph.node):
        model = onnx.load_model_from_string(path.read_bytes())
        labels = _drop_zipmaps(model.graph)
        if all(opset.domain not in ("", "ai.onnx") for opset in model.opset_import):
            model.opset_import.add(domain="", version=13)  # for the Identity that stands in
        source = model.SerializeToString()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    session = rt.InferenceSession(source, options, providers=providers)
    options.initializers.clear()  # the session has the shared copies; these would be a private one for each model
    return OpenedGraph(session, labels)


def _external_locations(graph: onnx.GraphProto) -> Iterator[str]:
    """The files to check and to watch. The engine itself holds every tensor to the folder that it is given."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry.value for entry in tensor.external_data if entry.key == "location")
    for attribute in attributes:
        if attribute.HasField("g"):
            yield from _external_locations(attribute.g)


def _drop_zipmaps(graph: onnx.GraphProto) -> dict[str, tuple[str, ...]]:
    """The protocol has no maps, so each list of {class: score} is served as the score matrix with labels."""
    labels = {}
    outputs = {output.name: output for output in graph.output}
    for node in graph.node:
        if node.op_type != "ZipMap" or not node.output:
            continue
        name = node.output[0]
        readers = [other for other in graph.node if name in other.input]
        if len(readers) == 1 and readers[0].op_type == "Identity":  # as onnxmltools writes it
            name = readers[0].output[0]
        elif readers:
            continue
        if name not in outputs:
            continue
        names = [text.decode(errors="replace") for attribute in node.attribute for text in attribute.strings]
        labels[name] = tuple(names or (str(number) for attribute in node.attribute for number in attribute.ints))
        node.op_type, node.domain = "Identity", ""
        del node.attribute[:]
        del graph.value_info[:]
        outputs[name].type.CopyFrom(
            onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, len(labels[name])])
        )
    return labels
