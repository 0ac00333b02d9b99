"""The generated code that runs a table of kernels on several threads.

The thread that calls in leads the job: it opens one step at a time, and works on it too. A worker joins an open step,
takes tiles until there are none, and leaves; the step ends when all who joined have left. Jobs are never freed and a
worker reads nothing else until it has joined, so nobody waits for a worker that is asleep or late.

Each thread takes the tiles of its own range first, and then those of others. So from step to step it mostly keeps the
same rows, which are still in its cache, and claiming a tile touches no line that another core holds.
"""

import time
from enum import IntEnum

from trunkline.providers.cpu.float_mode import read_mode, write_mode
from trunkline.providers.cpu.jit import BOOL, I64, Function, Pointer, Target, Val

MOST_WORKERS, MOST_JOBS = 255, 64
WORKER_WORDS, JOB_WORDS = 16, 48
_SPINS_BEFORE_YIELDING = 4096
_OPEN = 1 << 32


class Board(IntEnum):
    """Words of the pool's one board, which its workers and then its jobs follow."""

    WORKERS, JOBS, ACQUIRE, RELEASE, YIELD, CLOCK = range(6)
    FIRST_WORKER = 16
    FIRST_JOB = 16 + MOST_WORKERS * WORKER_WORDS


class Worker(IntEnum):
    ASLEEP, LOCK, SPINS = range(3)


class Job(IntEnum):
    """What changes with each step, with each run, and seldom, lies on different pairs of cache lines."""

    MEMBERS = 0
    """The workers in the step, plus `_OPEN` while others may join."""
    RANGES, FUNCTION, ARGUMENTS = range(1, 4)
    HELPERS, WINDOW, WORKERS, SCRATCH, SCRATCH_BYTES, ARENA, FLOAT_MODE, SPINS, FLAG = range(16, 25)
    ERROR, STEP, TILE, BOARD, INDEX = range(32, 37)


class Table(IntEnum):
    """A table's header. The offsets of the arena's slots follow it, then the steps, then their arguments."""

    STEPS, ARRAYS, CONSTANTS, CONSTANT_COUNT, SLOTS, SPINS, SPINS_AFTER = range(7)
    MARKS = 7
    """Zero, or the address of a `timespec` for the start of each step and one for the end of the last."""
    HELPERS, SCRATCH, SCRATCH_BYTES, HEADER_WORDS = range(8, 12)


class Entry(IntEnum):
    FUNCTION, TILES, ARGUMENTS, IN_ORDER, WORDS = range(5)


class Range(IntEnum):
    """The last words of each thread's scratch memory: the tiles of the open step that are its to take first."""

    NEXT, END = -2, -1


class Outcome(IntEnum):
    DONE, INTERRUPTED, FAILED = range(3)


def leader(target: Target) -> Function:
    """(job, table, tuple of arrays, flag) -> Outcome. It starts from the job's STEP and TILE."""
    f = Function(target, 4)
    job, table, arrays, flag = (f.at(parameter, I64) for parameter in f.parameters)
    board = f.at(job[Job.BOARD], I64)
    _set_up(f, job, board, table, arrays)
    job[Job.FLAG], tile = flag.address(), f.variable(job[Job.TILE])
    with f.loop(job[Job.STEP], table[Table.STEPS]) as step:
        entry = table + Table.HEADER_WORDS + table[Table.SLOTS] + step * Entry.WORDS
        function, tiles, arguments = entry[Entry.FUNCTION], entry[Entry.TILES], table + entry[Entry.ARGUMENTS]
        _mark(f, board, table, step, tile.value)
        shared = (job[Job.HELPERS] > 0) & (tiles > 1)
        with f.while_(lambda: (tile.value < tiles) & flag.atomic_load().equals(0) & job[Job.ERROR].equals(0)):
            with f.when(shared):
                job[Job.FUNCTION], job[Job.ARGUMENTS] = function, arguments.address()
                with f.when(tile.value.equals(0)):
                    _divide(f, job, tiles, entry[Entry.IN_ORDER].differs(0))
                tile.value = _share(f, job, board, tiles)
            with f.when(~shared):
                job[Job.ERROR] = f.call(function, arguments, job[Job.ARENA], tile.value, job[Job.SCRATCH])
                tile.value += 1
        failed = job[Job.ERROR].differs(0)
        with f.when(failed | (tile.value < tiles)):
            job[Job.STEP], job[Job.TILE] = step, tile.value
            f.leave(failed.select(Outcome.FAILED, Outcome.INTERRUPTED))
        tile.value = 0
    job[Job.STEP] = job[Job.TILE] = 0
    _mark(f, board, table, table[Table.STEPS], f.const(0))
    with f.when(table[Table.SPINS_AFTER].differs(table[Table.SPINS])), f.loop(0, job[Job.HELPERS]) as helper:
        _helper(job, board, helper)[Worker.SPINS] = table[Table.SPINS_AFTER]
    return f


def _mark(f: Function, board: Pointer, table: Pointer, step: Val, tile: Val) -> None:
    with f.when(table[Table.MARKS].differs(0) & tile.equals(0)):
        f.call(board[Board.CLOCK], time.CLOCK_MONOTONIC, table[Table.MARKS] + step * 16)


def _helper(job: Pointer, board: Pointer, rank: Val) -> Pointer:
    return board + Board.FIRST_WORKER + (job[Job.WINDOW] + rank) % job[Job.WORKERS] * WORKER_WORDS


def _set_up(f: Function, job: Pointer, board: Pointer, table: Pointer, arrays: Pointer) -> None:
    """Writes each buffer's address at the start of the arena, and picks the workers that may help."""
    arena, items = job[Job.ARENA], arrays + tuple.__basicsize__ // 8
    bases = f.at(arena, I64)
    with f.loop(0, table[Table.ARRAYS]) as index:
        bases[index] = f.at(items[index], I64)[object.__basicsize__ // 8]  # PyArray_DATA, fixed by NumPy's ABI
    bases += table[Table.ARRAYS]
    with f.loop(0, table[Table.SLOTS]) as index:
        bases[index] = arena + table[index + Table.HEADER_WORDS]
    bases += table[Table.SLOTS]
    with f.loop(0, table[Table.CONSTANT_COUNT]) as index:
        bases[index] = f.at(table[Table.CONSTANTS], I64)[index]
    workers = board[Board.WORKERS]
    helpers = (job[Job.INDEX] < MOST_JOBS).select(table[Table.HELPERS].at_most(workers), 0)
    job[Job.SCRATCH], job[Job.SCRATCH_BYTES] = arena + table[Table.SCRATCH], table[Table.SCRATCH_BYTES]
    job[Job.FLOAT_MODE], job[Job.SPINS] = read_mode(f), table[Table.SPINS]
    # Jobs that run side by side look to different workers.
    job[Job.HELPERS], job[Job.WORKERS], job[Job.WINDOW] = (
        helpers,
        workers,
        job[Job.INDEX] * helpers % workers.at_least(1),
    )


def _range(f: Function, job: Pointer, participant: Val) -> Pointer:
    return f.at(job[Job.SCRATCH] + (participant + 1) * job[Job.SCRATCH_BYTES], I64)


def _divide(f: Function, job: Pointer, tiles: Val, in_order: Val) -> None:
    job[Job.RANGES] = ranges = in_order.select(1, (job[Job.HELPERS] + 1).at_most(tiles))
    with f.loop(0, ranges) as index:
        own = _range(f, job, index)
        own[Range.NEXT], own[Range.END] = index * tiles // ranges, (index + 1) * tiles // ranges


def _share(f: Function, job: Pointer, board: Pointer, tiles: Val) -> Val:
    """Runs a step with the workers. Returns how many of its tiles are then done: all, unless interrupted."""
    (job + Job.MEMBERS).atomic("or", _OPEN)
    with f.loop(0, job[Job.HELPERS].at_most(tiles - 1)) as helper:
        worker = _helper(job, board, helper)
        with f.when(worker[Worker.SPINS].differs(job[Job.SPINS])):
            worker[Worker.SPINS] = job[Job.SPINS]
        asleep = worker + Worker.ASLEEP
        with f.when(asleep.atomic_load().differs(0)), f.when(asleep.atomic("xchg", 0).differs(0)):
            f.call(board[Board.RELEASE], worker[Worker.LOCK])
    finished = _take_tiles(f, job, f.const(0))
    spins = f.variable(0)
    with f.while_(lambda: (job + Job.MEMBERS).atomic_load().differs(0)):
        f.relax()
        spins.value += 1
        with f.when(spins.value > _SPINS_BEFORE_YIELDING):
            f.call(board[Board.YIELD])  # the last tile's thread may be waiting for this core
    done = f.variable(tiles)
    with f.loop(0, finished.select(0, job[Job.RANGES])) as index:
        left = _range(f, job, index)
        done.value -= (left[Range.END] - left[Range.NEXT]).at_least(0)
    return done.value


def _take_tiles(f: Function, job: Pointer, participant: Val) -> Val:
    """Works until no tile is left, which it returns, or until the run must stop. Then nobody else need join."""
    function, arguments, arena, ranges = (job[word] for word in (Job.FUNCTION, Job.ARGUMENTS, Job.ARENA, Job.RANGES))
    scratch, flag = job[Job.SCRATCH] + participant * job[Job.SCRATCH_BYTES], f.at(job[Job.FLAG], I64)
    emptied, stopped = f.variable(0), f.variable(0)
    with f.while_(lambda: (emptied.value < ranges) & stopped.value.equals(0)):
        own, has_more = _range(f, job, (participant + emptied.value) % ranges), f.variable(False, BOOL)
        with f.when((own + Range.NEXT).atomic_load() < own[Range.END]):  # reading leaves the line with its owner
            tile = (own + Range.NEXT).atomic("add", 1)
            has_more.value = tile + 1 < own[Range.END]
            with f.when(tile < own[Range.END]):
                error = f.call(function, arguments, arena, tile, scratch)
                with f.when(error.differs(0)):
                    job[Job.ERROR] = error
        emptied.value += (~has_more.value).to(I64)
        stopped.value = flag.atomic_load() | (job + Job.ERROR).atomic_load()
    (job + Job.MEMBERS).atomic("and", ~_OPEN)
    return emptied.value.equals(ranges)


def _rank(job: Pointer, index: Val) -> Val:
    """A worker's place among the job's helpers, or -1."""
    workers, behind = job[Job.WORKERS], index - job[Job.WINDOW]
    rank = (behind < 0).select(behind + workers, behind)
    return ((index < workers) & (rank < job[Job.HELPERS])).select(rank, -1)


def worker(target: Target) -> Function:
    """(board, index). Never returns: it spins briefly when there is no work, then sleeps on its lock."""
    f = Function(target, 2)
    board, index = f.at(f.parameters[0], I64), f.parameters[1]
    own = board + Board.FIRST_WORKER + index * WORKER_WORDS
    idle, announced = f.variable(0), f.variable(0)
    with f.while_(lambda: index >= 0):
        idle.value += 1
        with f.loop(0, (board + Board.JOBS).atomic_load()) as position:
            job = board + Board.FIRST_JOB + position * JOB_WORDS
            members = job + Job.MEMBERS
            with f.when(members.atomic_load() >= _OPEN), f.when(_rank(job, index) >= 0):
                # Only a member can trust the job's fields, so it asks again: another run may have begun since.
                with f.when(members.atomic("add", 1) >= _OPEN), f.when((rank := _rank(job, index)) >= 0):
                    write_mode(f, job[Job.FLOAT_MODE])
                    _take_tiles(f, job, rank + 1)
                members.atomic("add", -1)
                idle.value = 0
        with f.when(idle.value > 0):
            f.relax()
        with f.when(idle.value > (own + Worker.SPINS).atomic_load()):
            # It says that it sleeps, looks for work once more, and only then sleeps: no wake-up is lost.
            with f.when(announced.value.differs(0)):
                f.call(board[Board.ACQUIRE], own[Worker.LOCK], 1)
                idle.value = 0
            with f.when(announced.value.equals(0)):
                (own + Worker.ASLEEP).atomic("xchg", 1)
            announced.value ^= 1
    return f
