"""A command's inputs: read from files as people save them, or generated."""

import json
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import trunkline as rt
from trunkline.errors import InvalidArgument
from trunkline.graph.model import Port
from trunkline.tools.samples import Feed, Sizes, index_limits, sample
from trunkline_server.api.http.json_values import to_array
from trunkline_server.api.tensors import element_count, narrow
from trunkline_server.cli.tools.terminal import ToolError, progress_bar
from trunkline_server.request import DATATYPES

SUFFIXES = (".npz", ".npy", ".json")


def open_session(path: Path, threads: int = 0, providers: Sequence[str] | None = None) -> rt.InferenceSession:
    with progress_bar(f"Loading {path.name}"):
        return rt.InferenceSession(path, rt.SessionOptions(intra_op_num_threads=threads), providers)


@dataclass(frozen=True)
class InputSource:
    files: tuple[str, ...]
    """Each is `FILE` or `NAME=FILE`. With none, inputs are generated."""
    sizes: Sizes

    @classmethod
    def of(cls, files: Sequence[str] | None, batch: int, length: int, shapes: Sequence[str] | None) -> "InputSource":
        if files and shapes:
            raise ToolError("--shape is for generated inputs; with --input, the files decide")
        named = (text.rpartition("=")[::2] for text in shapes or ())
        stated = {name: tuple(whole_numbers(dims, "--shape NAME=")) for name, dims in named}
        if "" in stated:
            raise ToolError("--shape needs the input's name, as in --shape pixel_values=1x3x224x224")
        return cls(tuple(files or ()), Sizes(batch, length, stated))

    @property
    def paths(self) -> list[Path]:
        return [split_name(text)[1] for text in self.files]

    def feed(self, ports: Sequence[Port], seed: int = 0, rows: dict[str, int] | None = None) -> Feed:
        """Ports whose type starts with `optional` may be left out."""
        return read_feed(self.files, ports) if self.files else sample(ports, self.sizes, seed, rows)

    def feed_for(self, session: rt.InferenceSession, seed: int = 0) -> Feed:
        return self.feed(ports_of(session), seed, index_limits(session.model.graph))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """For a run of these inputs."""
        try:
            yield
        except InvalidArgument as error:
            if self.files:
                raise
            advice = "set their size with --batch, --length or --shape, or give real ones with --input"
            raise ToolError(f"the model refused the generated inputs ({error}); {advice}") from None


def ports_of(session: rt.InferenceSession) -> list[Port]:
    model = session.model
    return [replace(p, type=f"optional({p.type})") if p.name in model.defaults else p for p in model.inputs]


def whole_numbers(text: str, flag: str) -> list[int]:
    parts = re.split(r"[,x×\s]+", text.strip("[]() ,"))
    if not all(part.isdecimal() and 0 < len(part.lstrip("0")) < 12 for part in parts):
        raise ToolError(f"{flag} takes positive whole numbers between commas, not {text!r}")
    return [int(part) for part in parts]


def split_name(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    return (name, Path(path).expanduser()) if path and not Path(text).exists() else ("", Path(text))


def read_feed(files: Sequence[str], ports: Sequence[Port]) -> Feed:
    by_name, feed = {port.name: port for port in ports}, {}
    required = [port.name for port in ports if not port.type.startswith("optional")]
    for own_name, path in map(split_name, files):
        for name, value in _read(path, own_name).items():
            if not name and len(required) != 1 and path.stem not in by_name:
                raise ToolError(f"say which of the inputs {required} is in {path}, as NAME={path}")
            name = name or (path.stem if path.stem in by_name else required[0])
            if name not in by_name or name in feed:
                problem = "is given twice" if name in feed else f"is not one of the model's inputs, {list(by_name)}"
                raise ToolError(f"{name!r} in {path} {problem}")
            feed[name] = _typed(value, by_name[name])
    if missing := [name for name in required if name not in feed]:
        raise ToolError(f"the model also needs {missing}, which {', '.join(files)} did not give")
    return feed


def _read(path: Path, name: str) -> dict[str, Any]:
    """The file's tensors. One without a name goes under `name`."""
    try:
        if path.suffix.lower() == ".json":
            content = _from_json(json.loads(path.read_bytes()))
        elif isinstance(content := np.load(path, mmap_mode="r"), np.lib.npyio.NpzFile):
            with content:
                content = content["arr_0"] if content.files == ["arr_0"] else dict(content)
    except OSError as error:
        raise ToolError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        unsafe = "pickle" in str(error) or "Python objects" in str(error)
        reason = "it is not an array of numbers or of texts (save texts with dtype=str)" if unsafe else error
        raise ToolError(f"cannot read {path} as .npy, .npz or .json: {reason}") from None
    if not isinstance(content, dict):
        return {name: content}
    if name and name not in content and len(content) != 1:
        raise ToolError(f"{path} holds {list(content)}, and none is {name!r}")
    return {name: content.get(name, next(iter(content.values())))} if name else content


@dataclass(frozen=True)
class _Listed:
    shape: Any
    data: Any


def _from_json(document: Any) -> Any:
    """The body of an inference request, an object of nested lists, or one nested list."""
    if not isinstance(document, dict):
        return document
    tensors = document.get("inputs")
    if not (isinstance(tensors, list) and tensors and all(isinstance(tensor, dict) for tensor in tensors)):
        return document
    return {str(tensor.get("name")): _Listed(tensor.get("shape"), tensor.get("data")) for tensor in tensors}


def _typed(value: Any, port: Port) -> Any:
    if port.dtype is None or port.dtype not in DATATYPES:
        return value
    if isinstance(value, _Listed):
        return to_array(port.name, port.dtype, value.shape, element_count(port.name, value.shape), value.data)
    if not isinstance(value, np.ndarray):
        nested = np.array(value, object)
        if any(isinstance(item, list) for item in nested.flat):
            raise ToolError(f"the rows of input {port.name!r} have different lengths; pad them to one")
        return to_array(port.name, port.dtype, list(nested.shape), math.prod(nested.shape), nested.ravel().tolist())
    if port.dtype.hasobject and value.dtype.kind in "US":
        texts = np.strings.decode(value, "utf-8", "replace") if value.dtype.kind == "S" else value
        return texts.astype(object)
    if port.dtype.hasobject or value.dtype.kind not in "biuf":
        raise ToolError(f"input {port.name!r} must be {port.type}, but is {value.dtype}")
    return _converted(np.asarray(value), port.name, port.dtype)


def _converted(array: np.ndarray, name: str, dtype: np.dtype) -> np.ndarray:
    """NumPy's default types seldom are the model's. Floats may be rounded; nothing else may change."""
    if array.dtype.kind == "f" and dtype.kind in "biu":
        with np.errstate(invalid="ignore"):
            if not np.array_equal(whole := array.astype(np.int64), array):
                raise ToolError(f"input {name!r} must hold whole numbers")
        array = whole
    elif dtype.kind not in "biu" and array.dtype.kind != "f":
        array = array.astype(np.float64)
    return narrow(name, array.ravel(), dtype).reshape(array.shape)
