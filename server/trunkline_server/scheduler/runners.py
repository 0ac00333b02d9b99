"""Threads that call the engine. A paused run keeps its thread, so there are as many as there are open batches."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Runners:
    """Unlike a `ThreadPoolExecutor`'s, these threads are daemons: a run that hangs must not keep the process alive."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._count = 0

    def submit(self, task: Callable[[], None], open_tasks: int) -> None:
        """Run a task at once. `open_tasks` counts it and all others that have not reported back."""
        while self._count < open_tasks:
            threading.Thread(target=self._serve, name=f"trunkline-runner-{self._count}", daemon=True).start()
            self._count += 1
        self._tasks.put(task)

    def close(self) -> None:
        for _ in range(self._count):
            self._tasks.put(None)
        self._count = 0

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # or an idle thread would keep an unloaded model in memory
