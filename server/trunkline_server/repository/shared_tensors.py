"""Initializers that a model takes from a safetensors file, in place of those in its own file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx

import trunkline as rt
from trunkline_server.repository.config import SharedTensors
from trunkline_server.repository.errors import LoadError
from trunkline_server.repository.files import Files


def supply_shared_tensors(
    graph: onnx.GraphProto, entries: Iterable[SharedTensors], folder: Path, files: Files, options: Any
) -> None:
    """The engine checks each shape and datatype, and keeps equal tensors once however many models supply them."""
    initializers = {tensor.name for tensor in graph.initializer}
    supplied: set[str] = set()
    for entry in entries:
        for name, array in _read(entry, files.require(folder, entry.file), initializers).items():
            if name in supplied:
                raise LoadError(f"shared_tensors supplies '{name}' twice")
            supplied.add(name)
            options.add_initializer(name, rt.OrtValue.ortvalue_from_numpy(array))


def _read(entry: SharedTensors, path: Path, initializers: set[str]) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    try:
        # Not mapped: overwriting a mapped file would kill the process.
        with safe_open(path, framework="numpy", backend="pread") as file:
            stored = set(file.keys())
            names = entry.names or {name: name for name in stored & initializers}
            # The engine ignores a name that it does not know, which would leave the file's own weights in use.
            if not names:
                raise LoadError(f"no tensor in {entry.file!r} has the name of one of the model's initializers")
            for name in names.keys() - initializers:
                raise LoadError(f"shared_tensors: the model has no initializer '{name}'")
            for name in set(names.values()) - stored:
                raise LoadError(f"shared_tensors: {entry.file!r} has no tensor '{name}'")
            return {name: file.get_tensor(stored_name) for name, stored_name in names.items()}
    except SafetensorError as error:
        raise LoadError(f"{entry.file!r} is not a safetensors file: {error}") from None
