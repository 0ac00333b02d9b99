"""Secrets that are replaced on disk while the server runs."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from trunkline_server.repository.files import stamps

logger = logging.getLogger("trunkline")

T = TypeVar("T")
_LOOK_SECONDS = 1.0


class SecretError(OSError):
    """A key or certificate file cannot be used. The text is for the operator, and quotes nothing of the file."""


class Rereading(Generic[T]):
    """What `read` makes of some files. If they change and can no longer be read, the last good value stays."""

    def __init__(self, paths: Sequence[Path], read: Callable[[], T]) -> None:
        self._paths, self._read = paths, read
        self._seen, self._looked = stamps(paths), time.monotonic()
        self._value = read()

    def current(self) -> T:
        if (now := time.monotonic()) - self._looked >= _LOOK_SECONDS:
            self._looked = now
            self._refresh()
        return self._value

    def _refresh(self) -> None:
        if (seen := stamps(self._paths)) == self._seen:
            return
        self._seen = seen
        try:
            self._value = self._read()
            logger.info("read %s again", self._paths[0])
        except SecretError as error:
            logger.error("%s; what was read before stays in use", error)
