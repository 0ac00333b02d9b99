"""The folder for what is slow to make and safe to lose. An entry is its data followed by a checksum.

Files are never changed in place, so any number of processes may read, map, add and evict them without a lock.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from blake3 import blake3

CHECKSUM_BYTES = 32
_DEFAULT_LIMIT_BYTES = 16 << 30
_CHUNK_BYTES = 256 << 10
_log = logging.getLogger("trunkline")
_allowances: dict[Path, int] = {}
"""How much this process may add to a folder before it measures the folder again."""


def folder(kind: str) -> Path | None:
    """None if there is no folder that only this user can write to, since what it holds gets executed."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return _prepared(os.environ.get("TRUNKLINE_CACHE_DIR") or os.path.join(home, "trunkline"), kind)


def read(kind: str, key: str) -> bytes | None:
    """None if the entry is missing or damaged."""
    if (file := open_entry(kind, key)) is None:
        return None
    with file:
        return file.read()[:-CHECKSUM_BYTES]


def open_entry(kind: str, key: str) -> BinaryIO | None:
    """The entry's file, if its checksum holds. A damaged one is removed."""
    if (path := folder(kind)) is None:
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(open(path / key, "rb"))
        if _is_intact(file, key):
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(file.fileno())
            file.seek(0)
            cleanup.pop_all()
            return file
        os.unlink(path / key)
    return None


def write(kind: str, key: str, *parts: Any) -> None:
    """Adds an entry made of these buffers. An existing one stays, so that processes which race map the same file."""
    if (path := folder(kind)) is None:
        return
    try:
        if not _make_room(path, sum(memoryview(part).nbytes for part in parts) + CHECKSUM_BYTES):
            return
        descriptor, draft = tempfile.mkstemp(dir=path)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([*parts, _checksum(key, parts)])
            if not (path / key).exists():
                os.replace(draft, path / key)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
    except OSError as error:
        _warn(path, error.strerror)


def _is_intact(file: BinaryIO, key: str) -> bool:
    length = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES
    chunks = (file.read(min(_CHUNK_BYTES, length - start)) for start in range(0, length, _CHUNK_BYTES))
    return _checksum(key, chunks) == file.read()


def _checksum(key: str, parts: Iterable[Any]) -> bytes:
    digest = blake3(key.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


def _make_room(path: Path, nbytes: int) -> bool:
    """Evicts what has gone unused for longest. A process that maps an evicted file keeps its pages."""
    setting = os.environ.get("TRUNKLINE_CACHE_BYTES") or str(_DEFAULT_LIMIT_BYTES)
    if not setting.isdecimal():
        _warn(path, f"TRUNKLINE_CACHE_BYTES is {setting!r}, not a number")
        return False
    if nbytes > (limit := int(setting)):
        return False
    if _allowances.get(path, 0) < nbytes:
        entries = sorted(_entries(path))
        used = sum(size for _, size, _ in entries)
        for _, size, name in entries:
            if used + nbytes <= limit:
                break
            Path(name).unlink(missing_ok=True)
            used -= size
        _allowances[path] = min(limit - used, nbytes + limit // 64)
    _allowances[path] -= nbytes
    return True


def _entries(path: Path) -> Iterable[tuple[int, int, str]]:
    for entry in list(os.scandir(path)):
        with contextlib.suppress(FileNotFoundError):  # another process evicted it
            status = entry.stat()
            yield status.st_mtime_ns, status.st_size, entry.path


@cache
def _prepared(root: str, kind: str) -> Path | None:
    path = Path(root, kind).absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError as error:
        _warn(path, error.strerror)
        return None
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        _warn(path, "other users can write to it")
        return None
    return path


@cache
def _warn(path: Path, reason: str) -> None:
    _log.warning("cannot use the cache folder %s (%s); loading will be slower. See TRUNKLINE_CACHE_DIR.", path, reason)
