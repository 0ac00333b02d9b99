"""What one run carries with it: its share of the threads, and the signal that pauses or ends it."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline.errors import Terminated
from trunkline.graph import Node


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


class Spinning(NamedTuple):
    """About how many microseconds a worker looks for more work before it sleeps."""

    within_run: int = 150
    after_run: int = 150


class Timing(NamedTuple):
    """One kernel's turn in a profiled run, on the clock of `time.monotonic_ns`."""

    nodes: Sequence[Node]
    provider: str
    sizes: Mapping[str, int]
    start_ns: int
    end_ns: int


@dataclass(slots=True)
class Run:
    """Steps only read it. It is not frozen because that would triple the cost of making one."""

    threads: int
    signal: Signal = field(default_factory=Signal)
    priority: int = field(default=0, kw_only=True)
    """On a GPU, the kernels of a run with a higher number go first."""
    keeps_on_device: bool = field(default=False, kw_only=True)
    """Whether outputs may be left in the memory of the device that made them."""
    spinning: Spinning = field(default_factory=Spinning)
    timings: list[Timing] | None = None
    """Where a profiled run's steps note their times."""
