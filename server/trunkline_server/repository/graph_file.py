"""From a model's folder to an engine session."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

import trunkline as rt
from trunkline_server.repository.config import ModelConfig
from trunkline_server.repository.discovery import FOREIGN_MODEL_FILES, TOKENIZER, ModelSource, onnx_files
from trunkline_server.repository.errors import LoadError
from trunkline_server.repository.files import Files, real
from trunkline_server.repository.shared_tensors import supply_shared_tensors
from trunkline_server.repository.triton_config import EXPORT_HINT

# Protobuf's bytes for `op_type: "ZipMap"` and for `key: "location" value:`. Searching for them spares a second parse
# of every file. They only say where to look: the engine itself holds external data to the folder that it is given.
_ZIPMAP = b"\x22\x06ZipMap"
_LOCATION = b"\x0a\x08location\x12"
_CHUNK_BYTES = 1 << 18
_OVERLAP_BYTES = 1 << 12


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
    if config.file and (Path(config.file).is_absolute() or ".." in Path(config.file).parts):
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
    has_zipmap, locations = _survey(path)
    external = [files.require(path.parent, location) for location in sorted(locations)]
    data_root = files.boundary_of(external[0]) if external else real(path.parent)
    options.add_session_config_entry("trunkline.external_data_root", str(data_root))
    if not has_zipmap and not config.shared_tensors:
        return OpenedGraph(rt.InferenceSession(path, options, providers=providers))

    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise LoadError(f"{path.name} is not an ONNX model, or is cut short") from None
    labels = _drop_zipmaps(model.graph)
    if labels and all(opset.domain not in ("", "ai.onnx") for opset in model.opset_import):
        model.opset_import.add(domain="", version=13)  # for the Identity that stands in
    supply_shared_tensors(model.graph, config.shared_tensors, folder, files, options)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    return OpenedGraph(rt.InferenceSession(model.SerializeToString(), options, providers=providers), labels)


def _survey(path: Path) -> tuple[bool, set[str]]:
    """Whether the file has a ZipMap, and the names of its external data files."""
    has_zipmap, locations = False, set()
    with path.open("rb") as file:
        window = b""
        while chunk := file.read(_CHUNK_BYTES):
            window = window[-_OVERLAP_BYTES:] + chunk
            has_zipmap = has_zipmap or _ZIPMAP in window
            locations.update(_locations(window))
    return has_zipmap, locations


def _locations(window: bytes) -> Iterator[str]:
    for piece in window.split(_LOCATION)[1:]:
        if len(piece) < 2:
            continue
        start, length = (1, piece[0]) if piece[0] < 0x80 else (2, piece[0] & 0x7F | piece[1] << 7)
        if len(piece) >= start + length:  # otherwise the next window has all of it
            yield piece[start : start + length].decode(errors="replace")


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
