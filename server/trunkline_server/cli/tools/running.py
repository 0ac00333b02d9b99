"""`trunkline run`."""

import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import trunkline as rt
from trunkline.tools.describe import model_files
from trunkline.tools.files import staged
from trunkline_server.cli.tools.inputs import SUFFIXES, InputSource
from trunkline_server.cli.tools.terminal import ToolError, duration, say, shape, table, to_json

_VALUES_SHOWN = 6
_CHARACTERS_SHOWN = 100


def run_once(
    path: Path,
    session: rt.InferenceSession,
    source: InputSource,
    names: Sequence[str] | None,
    save: Path | None,
    as_json: bool,
) -> None:
    names = names or [arg.name for arg in session.get_outputs()]
    if save and save.suffix.lower() not in SUFFIXES:
        raise ToolError(f"--save writes {', '.join(SUFFIXES)} files, not {save.name!r}")
    feed, began = source.feed_for(session), time.perf_counter()
    with source.blamed():
        outputs = dict(zip(names, session.run(names, feed)))
    seconds = time.perf_counter() - began
    if save:
        with staged(save, [*model_files(path), *source.paths]) as file:
            _write(file, outputs)
    if as_json:
        print(to_json(outputs))
        return
    say(f"Ran on {'the given' if source.files else 'generated'} inputs in {duration(seconds)}, as a first run.")
    rows = [("input", *item) for item in feed.items()] + [("output", *item) for item in outputs.items()]
    table(["", "name", "type", "shape", "values"], ((role, name, *_summary(value)) for role, name, value in rows))


def _summary(value: Any) -> tuple[str, str, str]:
    if not isinstance(value, np.ndarray):
        return type(value).__name__, "", _shortened(str(value[:_VALUES_SHOWN] if isinstance(value, list) else value))
    first = value.ravel()[:_VALUES_SHOWN].tolist()
    text = ", ".join(f"{item:.6g}" if isinstance(item, float) else repr(item) for item in first)
    more = ", ..." if value.size > _VALUES_SHOWN else ""
    return "string" if value.dtype.hasobject else value.dtype.name, shape(value.shape), _shortened(text + more)


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."


def _write(path: Path, outputs: Mapping[str, Any]) -> None:
    if path.suffix.lower() == ".json":
        path.write_text(to_json(outputs))
        return
    if others := [name for name, value in outputs.items() if not isinstance(value, np.ndarray)]:
        raise ToolError(f"output {others[0]!r} is not a tensor; save to a .json file")
    arrays = {name: _without_pickling(array) for name, array in outputs.items()}
    if path.suffix.lower() == ".npy":
        if len(arrays) > 1:
            raise ToolError(f"an .npy file holds one tensor; choose one of {list(arrays)} with --output, or use .npz")
        with path.open("wb") as file:
            np.save(file, next(iter(arrays.values())))
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez cannot take an array named "file"
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _without_pickling(array: np.ndarray) -> np.ndarray:
    """NumPy's files have no bfloat16 and no 8-bit floats either."""
    return array.astype(str) if array.dtype.hasobject else array if array.dtype.isbuiltin == 1 else array.astype("f4")
