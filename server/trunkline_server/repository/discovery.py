"""Which models a path holds. Names come only from here, so a name in a request never reaches the file system."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from trunkline_server.repository.errors import LoadError, RepositoryError
from trunkline_server.repository.files import Stamps, read_json, stamps

MODEL_TOML, TRITON_CONFIG, MLSERVER_CONFIG = "model.toml", "config.pbtxt", "model-settings.json"
TOKENIZER = "tokenizer.json"
FOREIGN_MODEL_FILES = ("model.py", "model.pt", "model.plan", "model.savedmodel", "model.graphdef", "model.xml")

_CONFIGS = (MODEL_TOML, TRITON_CONFIG, MLSERVER_CONFIG)


@dataclass(frozen=True)
class Root:
    """A local file or folder of models."""

    path: Path
    name: str = ""
    """For a single model: its name, if not that of the file or folder."""
    home: Path | None = None
    """For a file: the folder with its tokenizer, if not its own."""


@dataclass(frozen=True)
class ModelSource:
    name: str
    root: Path
    folder: Path
    versions: dict[int, Path]
    """Each version's folder. A model without numbered folders has version 1, in its own."""
    file: Path | None = None
    """Set for a lone NAME.onnx, whose folder is not its own."""
    graphs: Stamps = field(default_factory=dict)
    """The .onnx files in sight, so that a source differs from its last scan while one is being copied."""
    problem: str = ""


def discover(roots: Iterable[Root]) -> dict[str, ModelSource]:
    found: dict[str, ModelSource] = {}
    for root in roots:
        try:
            sources = list(_sources(root))
        except OSError as error:
            raise RepositoryError(f"cannot read the model repository {root.path}: {error.strerror}") from None
        for source in sources:
            clash = "two files or folders have this name; rename one" if source.name in found else source.problem
            found[source.name] = replace(source, problem=clash)
    return dict(sorted(found.items()))


def _sources(root: Root) -> Iterator[ModelSource]:
    path = Path(os.path.abspath(root.path))
    if path.is_file():
        # Hugging Face exports keep the graph in onnx/ and the tokenizer above it.
        home = path.parent.parent if path.parent.name == "onnx" else path.parent
        yield _lone_file(path, root.name or path.stem, root.home or home)
    elif _is_one_model(path) or (root.name and _holds_one_graph(path)):
        yield _model_folder(path, root.name or path.name, path)
    else:
        for child in _children(path):
            if _is_onnx(child) and child.is_file():
                yield _lone_file(child, child.stem, path)
            elif child.is_dir() and (source := _folder_if_model(child, path)):
                yield source


def _is_one_model(folder: Path) -> bool:
    names = {child.name for child in _children(folder)}
    subfolders = [child.name for child in _subfolders(folder)]
    return (
        any(config in names for config in _CONFIGS)
        or (TOKENIZER in names and ("model.onnx" in names or "onnx" in names))
        or (bool(subfolders) and all(map(_is_version, subfolders)) and not onnx_files(folder))
    )


def _holds_one_graph(folder: Path) -> bool:
    return len(onnx_files(folder)) == 1 and not any(_folder_if_model(each, folder) for each in _subfolders(folder))


def _subfolders(folder: Path) -> list[Path]:
    return [child for child in _children(folder) if child.is_dir()]


def _lone_file(file: Path, name: str, root: Path) -> ModelSource:
    return ModelSource(name, root, file.parent, {1: file.parent}, file, stamps([file]))


def _folder_if_model(folder: Path, root: Path) -> ModelSource | None:
    try:
        source = _model_folder(folder, folder.name, root)
        marks = (
            place / name
            for place in {folder, *source.versions.values()}
            for name in (*_CONFIGS, TOKENIZER, *FOREIGN_MODEL_FILES)
        )
        return source if source.graphs or any(mark.exists() for mark in marks) else None
    except OSError as error:
        if folder.name == "lost+found":
            return None
        return ModelSource(folder.name, root, folder, {}, problem=f"cannot read its folder: {error.strerror}")


def _model_folder(folder: Path, name: str, root: Path) -> ModelSource:
    numbered = {int(child.name): child for child in _children(folder) if _is_version(child.name) and child.is_dir()}
    versions = numbered or {1: folder}
    graphs = [file for place in versions.values() for file in onnx_files(place) or onnx_files(place / "onnx")]
    return ModelSource(_mlserver_name(folder) or name, root, folder, versions, graphs=stamps(graphs))


def _mlserver_name(folder: Path) -> str:
    try:
        return str(read_json(folder / MLSERVER_CONFIG)["name"])
    except (OSError, LoadError, KeyError, TypeError):
        return ""  # Loading the model reports a broken file.


def onnx_files(folder: Path) -> list[Path]:
    return [child for child in _children(folder) if _is_onnx(child)] if folder.is_dir() else []


def _children(folder: Path) -> list[Path]:
    # Hidden entries are editors' and rsync's temporary files, and Kubernetes' ..data links.
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _is_version(name: str) -> bool:
    return name.isascii() and name.isdigit() and str(int(name)) == name
