"""What one run carries with it: its share of the threads, and the signal that pauses or ends it."""

import ctypes
import threading
from dataclasses import dataclass, field

from trunkline.errors import Terminated


class Signal:
    """Set from any thread. Generated code reads `flag` before every tile, and returns to `obey` when it is up."""

    __slots__ = ("_changed", "_paused", "_terminated", "address", "flag")

    def __init__(self) -> None:
        self.flag = ctypes.c_int64()
        self.address = ctypes.addressof(self.flag)
        self._changed = threading.Condition()
        self._paused = self._terminated = False

    @property
    def terminated(self) -> bool:
        return self._terminated

    def set(self, *, paused: bool | None = None, terminated: bool | None = None) -> None:
        with self._changed:
            self._paused = self._paused if paused is None else paused
            self._terminated = self._terminated if terminated is None else terminated
            self.flag.value = self._paused or self._terminated
            self._changed.notify_all()

    def obey(self) -> None:
        """Blocks while the run is paused."""
        with self._changed:
            self._changed.wait_for(lambda: self._terminated or not self._paused)
            if self._terminated:
                raise Terminated("the run was terminated")


@dataclass(frozen=True, slots=True)
class Run:
    threads: int
    signal: Signal = field(default_factory=Signal)
