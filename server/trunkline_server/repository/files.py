"""The one way to a model's files: it keeps them inside the repository, and remembers them for hot reload."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from trunkline_server.repository.errors import LoadError

Stamp: TypeAlias = tuple[int, int, int] | None
Stamps: TypeAlias = dict[Path, Stamp]


def stamp(path: Path) -> Stamp:
    """Changes whenever the file does, even under `cp -p` or a swapped link. None if it is absent."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def stamps(paths: Iterable[Path]) -> Stamps:
    return {path: stamp(path) for path in paths}


def unchanged(seen: Stamps) -> bool:
    return stamps(seen) == seen


def stays_below(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


class Files:
    def __init__(self, *boundaries: Path) -> None:
        self._boundaries = [real(boundary) for boundary in boundaries]
        self.seen: Stamps = {}
        """Every path asked about, as it was then: a file that appears later is a change too."""

    def exists(self, path: Path) -> bool:
        return self.seen.setdefault(path, stamp(path)) is not None

    def find(self, name: str, folders: Iterable[Path]) -> Path | None:
        """The first of `folders` to have a file of a well-known name."""
        return next((self.require(folder, name) for folder in folders if self.exists(folder / name)), None)

    def require(self, folder: Path, name: str) -> Path:
        """A file that a model or its configuration names."""
        path = folder / name
        self.exists(path)
        if "\0" in name or self.boundary_of(path) is None:
            raise LoadError(f"{name!r} leads outside the repository")
        if not path.is_file():
            raise LoadError(f"{name!r} is missing")
        return path

    def boundary_of(self, path: Path) -> Path | None:
        """The permitted folder in which `path` ends up once its links are followed."""
        target = real(path)
        inside = (boundary for boundary in self._boundaries if target.is_relative_to(boundary))
        return next(inside, None) or (_hugging_face_blobs(target) if path.is_symlink() else None)


def _hugging_face_blobs(target: Path) -> Path | None:
    """A cache's snapshots are links into a `blobs` folder of the model's own, or of the whole cache."""
    for folder in target.parents[:2]:
        if folder.name == "blobs" and (
            folder.parent.name.startswith("models--") or any(folder.parent.glob("models--*"))
        ):
            return folder
    return None


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise LoadError(f"{path.name} is not UTF-8 text") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise LoadError(f"{path.name} is not valid JSON: {error}") from None
