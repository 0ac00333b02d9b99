"""The process's one thread pool, and the workspaces that runs borrow."""

import ctypes
import os
import threading
from functools import cache

import numpy as np

from trunkline.providers.cpu import dispatch
from trunkline.providers.cpu.cores import default_thread_count
from trunkline.providers.cpu.dispatch import JOB_WORDS, MOST_JOBS, MOST_WORKERS, WORKER_WORDS, Board, Job, Worker
from trunkline.providers.cpu.jit import current_target, load
from trunkline.weights import allocate

_KEPT_ARENA_BYTES = 64 << 20
_WORD = ctypes.c_int64
_ADDRESS = ctypes.c_void_p


class Workspace:
    """A job, and the arena for its temporary buffers. One run holds it at a time."""

    __slots__ = ("_arena", "address", "capacity", "job", "on_board")

    def __init__(self, job: np.ndarray) -> None:
        self.job, self.address = job, job.ctypes.data
        self.on_board = bool(job[Job.INDEX] < MOST_JOBS)
        self.resize(0)

    def resize(self, nbytes: int) -> None:
        self.capacity, self._arena = 0, None
        self._arena = arena = allocate([nbytes])
        self.capacity, self.job[Job.ARENA] = nbytes, arena.ctypes.data


class Pool:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Threads do not survive a fork, so the child starts its own on first use."""
        self.workers = 0
        self.idle: list[Workspace] = []
        self._emptied: list[Workspace] = []
        self._jobs = 0
        self._lock = threading.Lock()
        self._board = board = allocate([Board.FIRST_JOB + MOST_JOBS * JOB_WORDS], np.int64)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(board))  # workers read it until the process ends
        python, libc = ctypes.pythonapi, ctypes.CDLL(None)
        calls = python.PyThread_acquire_lock, python.PyThread_release_lock, libc.sched_yield, libc.clock_gettime
        board[Board.ACQUIRE : Board.CLOCK + 1] = [ctypes.cast(call, _ADDRESS).value for call in calls]

    def grow(self, workers: int) -> None:
        with self._lock:
            while self.workers < min(workers, MOST_WORKERS):
                lock = ctypes.PYFUNCTYPE(_ADDRESS)(("PyThread_allocate_lock", ctypes.pythonapi))()
                ctypes.CFUNCTYPE(ctypes.c_int, _ADDRESS, ctypes.c_int)(int(self._board[Board.ACQUIRE]))(lock, 1)
                self._board[Board.FIRST_WORKER + self.workers * WORKER_WORDS + Worker.LOCK] = lock
                work = ctypes.CFUNCTYPE(_WORD, _ADDRESS, _WORD)(load(dispatch.worker(current_target())))
                arguments = (self._board.ctypes.data, self.workers)
                threading.Thread(target=work, args=arguments, name=f"trunkline-{self.workers}", daemon=True).start()
                self._board[Board.WORKERS] = self.workers = self.workers + 1

    def borrow(self) -> Workspace:
        try:
            return self.idle.pop()
        except IndexError:
            pass
        with self._lock:
            if self._emptied:
                return self._emptied.pop()
            index, self._jobs = self._jobs, self._jobs + 1
            start = Board.FIRST_JOB + index * JOB_WORDS
            # Runs beyond the board's room work alone.
            job = self._board[start : start + JOB_WORDS] if index < MOST_JOBS else allocate([JOB_WORDS], np.int64)
            job[Job.BOARD], job[Job.INDEX] = self._board.ctypes.data, index
            self._board[Board.JOBS] = min(self._jobs, MOST_JOBS)
        return Workspace(job)

    def give_back(self, workspace: Workspace) -> None:
        """The memory that a huge request or a burst took returns to the system."""
        if not workspace.on_board:
            return  # kept, it would make a later run work alone
        if workspace.capacity > _KEPT_ARENA_BYTES or len(self.idle) > default_thread_count():
            workspace.resize(0)
            self._emptied.append(workspace)
        else:
            self.idle.append(workspace)

    def release_idle_memory(self) -> None:
        borrowed = [self.borrow() for _ in range(len(self.idle))]
        for workspace in borrowed:
            workspace.resize(0)
            self.give_back(workspace)


POOL = Pool()


@cache
def leader(*, release_gil: bool) -> "ctypes._CFunctionType":
    prototype = ctypes.CFUNCTYPE if release_gil else ctypes.PYFUNCTYPE
    return prototype(_WORD, _ADDRESS, _ADDRESS, ctypes.py_object, _ADDRESS)(load(dispatch.leader(current_target())))
