"""Makes a fork wait for loading and compiling, which hold locks (LLVM's among them) that a child could never take."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class _Gate:
    def __init__(self) -> None:
        self.inside: Counter[int] = Counter()
        self.reset()

    def reset(self) -> None:
        self.changed, self.forks_waiting = threading.Condition(), 0

    def close(self) -> None:
        self.changed.acquire()
        self.forks_waiting += 1
        self.changed.wait_for(lambda: self.inside.keys() <= {threading.get_ident()})

    def reopen(self) -> None:
        self.forks_waiting -= 1
        self.changed.notify_all()
        self.changed.release()


_gate = _Gate()
os.register_at_fork(before=_gate.close, after_in_parent=_gate.reopen, after_in_child=_gate.reset)


@contextmanager
def no_fork() -> Iterator[None]:
    """Any number of threads may be inside at once, and each may enter again."""
    thread = threading.get_ident()
    with _gate.changed:
        _gate.changed.wait_for(lambda: thread in _gate.inside or not _gate.forks_waiting)
        _gate.inside[thread] += 1
    try:
        yield
    finally:
        with _gate.changed:
            _gate.inside -= Counter([thread])
            _gate.changed.notify_all()
