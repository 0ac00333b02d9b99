"""The folder for what is slow to make and safe to lose."""

import contextlib
import hashlib
import logging
import os
import tempfile
from functools import cache
from pathlib import Path

_log = logging.getLogger("trunkline")
_CHECKSUM_BYTES = 32


def folder(kind: str) -> Path | None:
    """None if there is no folder that only this user can write to, since what it holds gets executed."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return _prepared(Path(os.environ.get("TRUNKLINE_CACHE_DIR") or Path(home, "trunkline"), kind))


def read(kind: str, key: str) -> bytes | None:
    """None if the entry is missing or damaged."""
    try:
        stored = (path / key).read_bytes() if (path := folder(kind)) else b""
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return data if checksum == _checksum(key, data) else None


def write(kind: str, key: str, data: bytes) -> None:
    if (path := folder(kind)) is None:
        return
    try:
        descriptor, partial = tempfile.mkstemp(dir=path)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, data) + data)
            os.replace(partial, path / key)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
    except OSError as error:
        _warn(path, error.strerror)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


@cache
def _prepared(path: Path) -> Path | None:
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
