"""The CPU's step: consecutive kernels that run in one foreign call."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from trunkline.bounded import Bounded
from trunkline.errors import InvalidArgument, ResourceExhausted
from trunkline.graph import Dim, Node, Value
from trunkline.graph.dims import evaluator, symbols_in
from trunkline.ops import limits
from trunkline.providers import Run, Sizes, Step, recycling
from trunkline.providers.cpu.dispatch import MOST_WORKERS, Entry, Job, Outcome, Table
from trunkline.providers.cpu.kernel import Tiling
from trunkline.providers.cpu.pool import POOL, Workspace, leader
from trunkline.providers.memory_plan import assign_slots
from trunkline.providers.run import Timing
from trunkline.providers.strided import Buffer
from trunkline.weights.memory import ALIGNMENT

_MOST_TABLES = 64
_TILES_WORTH_THE_GIL = 8
_PAGE = 4096
_RANGE_BYTES = 2 * ALIGNMENT
"""Keeps a thread's `Range` off the cache lines of its scratch memory."""
_SPINS_A_MICROSECOND = 40


class Launch(NamedTuple):
    nodes: Sequence[Node]
    address: int
    tiles: Dim
    scratch_bytes: Dim
    arguments: list[Dim | Buffer]
    explain: Callable[[int, Sizes], str]
    tilings: dict[Tiling, tuple[Dim, ...]]
    in_order: bool


class _Binding(NamedTuple):
    """The table for one set of sizes. Runs only read it."""

    table: np.ndarray
    address: int
    arena_bytes: int
    helpers: int
    outputs: list[tuple[tuple[int, ...], np.dtype]]
    call: Any
    recycles: bool


class Segment(Step):
    provider = "CPUExecutionProvider"
    makes_new_arrays = True

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: dict[Value, Buffer],
        outputs: dict[Value, Buffer],
        launches: Sequence[Launch],
    ) -> None:
        self.nodes, self.inputs, self.outputs, self.launches = nodes, list(inputs), list(outputs), launches
        arrays = [*inputs.values(), *outputs.values()]
        used = [[each for each in launch.arguments if isinstance(each, Buffer)] for launch in launches]
        slots = assign_slots([[b for b in buffers if not b.weight and b not in arrays] for buffers in used])
        self.weights = list(dict.fromkeys(buffer.weight for buffers in used for buffer in buffers if buffer.weight))
        self._held = [weight.array for weight in self.weights]
        self._constants = np.array([array.ctypes.data for array in self._held], np.int64)
        self._base_count = len(arrays) + len(slots) + len(self.weights)

        bases: dict[Any, int] = {buffer: index for index, buffer in enumerate(arrays)}
        bases |= {buffer: len(arrays) + index for index, slot in enumerate(slots) for buffer in slot}
        bases |= {weight: len(arrays) + len(slots) + index for index, weight in enumerate(self.weights)}
        words: list[Dim] = [0] * (Table.HEADER_WORDS + len(slots) + Entry.WORDS * len(launches))
        words[Table.STEPS], words[Table.ARRAYS], words[Table.SLOTS] = len(launches), len(arrays), len(slots)
        words[Table.CONSTANTS], words[Table.CONSTANT_COUNT] = self._constants.ctypes.data, len(self._constants)
        self._first_entry = Table.HEADER_WORDS + len(slots)
        for position, launch in enumerate(launches):
            entry = self._first_entry + Entry.WORDS * position
            words[entry : entry + Entry.WORDS] = launch.address, launch.tiles, len(words), int(launch.in_order)
            words += (bases[each.weight or each] if isinstance(each, Buffer) else each for each in launch.arguments)
        self._compile_sizes(words, [{buffer.nbytes for buffer in slot} for slot in slots])
        self._bindings: Bounded[Any, _Binding] = Bounded(_MOST_TABLES)
        leader(release_gil=True)

    def _compile_sizes(self, words: list[Dim], slots: list[set[Dim]]) -> None:
        """Each distinct expression is evaluated once for a new shape, then scattered over a copy of the table."""
        distinct = dict.fromkeys(word for word in words if not isinstance(word, int))
        varying: dict[Dim, int] = {dim: index for index, dim in enumerate(distinct)}
        self._template = np.array([0 if word in varying else word for word in words], np.int64)
        self._positions = np.array([position for position, word in enumerate(words) if word in varying], np.intp)
        self._sources = np.array([varying[word] for word in words if word in varying], np.intp)
        self._varying = evaluator(list(varying))
        self._slot_sizes = [evaluator(list(sizes)) for sizes in slots]
        scratch = list({launch.scratch_bytes for launch in self.launches})
        self._scratch_sizes = evaluator(scratch)
        self._shapes = [(evaluator(value.shape), value.dtype) for value in self.outputs]
        tilings = {results: tiling for launch in self.launches for tiling, results in launch.tilings.items()}
        self._tilings = [
            (choose, evaluator(sizes), [str(r) for r in results]) for results, (choose, sizes) in tilings.items()
        ]
        everything = [*varying, *scratch, *(dim for sizes in slots for dim in sizes)]
        everything += [dim for value in self.outputs for dim in value.shape]
        everything += [dim for tiling in tilings.values() for dim in tiling.sizes]
        names = sorted(symbols_in(everything) - {name for _, _, names in self._tilings for name in names})
        self._key = itemgetter(*names) if names else bool

    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run, binding: _Binding | None = None) -> Sequence[Any]:
        key = (self._key(sizes), run.threads)
        binding = binding or self._bindings.get(key) or self._bindings.put(key, self._bind(sizes, run))
        _, table, arena_bytes, helpers, shapes, call, recycles = binding
        if helpers > POOL.workers:
            POOL.grow(helpers)
        workspace = POOL.borrow()
        try:
            empty = recycling.empty if recycles else np.empty
            outputs = [empty(shape, dtype) for shape, dtype in shapes]
            arrays = (*map(np.ascontiguousarray, inputs), *outputs)
            if workspace.capacity < arena_bytes:
                # With room to spare once it grows, or a decoder would fault in a whole new arena for each token.
                workspace.resize(max(arena_bytes, workspace.capacity * 5 // 4))
            while outcome := call(workspace.address, table, arrays, run.signal.address):
                self._stopped(outcome, workspace, sizes, run)
        except BaseException as error:
            workspace.job[[Job.ERROR, Job.STEP, Job.TILE]] = 0
            if isinstance(error, MemoryError):
                raise ResourceExhausted(f"the run needs more memory than there is: {error}") from None
            raise
        finally:
            POOL.give_back(workspace)
        return outputs

    def timed(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        assert run.timings is not None
        binding, marks = self._bind(sizes, run), np.zeros((len(self.launches) + 1, 2), np.int64)
        binding.table[Table.MARKS] = marks.ctypes.data
        outputs = self(inputs, sizes, run, binding)
        spans = pairwise((marks @ (10**9, 1)).tolist())
        run.timings += [Timing(launch.nodes, self.provider, sizes, *span) for launch, span in zip(self.launches, spans)]
        return outputs

    def _stopped(self, outcome: int, workspace: Workspace, sizes: Sizes, run: Run) -> None:
        if outcome == Outcome.FAILED:
            launch = self.launches[workspace.job[Job.STEP]]
            raise InvalidArgument(f"{launch.nodes[0]}: {launch.explain(int(workspace.job[Job.ERROR]), sizes)}")
        run.signal.obey()

    def _bind(self, given: Sizes, run: Run) -> _Binding:
        sizes, threads = dict(given), run.threads
        for choose, arguments, names in self._tilings:
            sizes.update(zip(names, _tiled(choose, threads, arguments(sizes))))
        # Slots start at different offsets within a page, or rows read and written together would alias in the cache.
        needs = [8 * self._base_count, *(max(slot(sizes)) for slot in self._slot_sizes)]
        offsets = list(accumulate(_aligned(need) + 5 * ALIGNMENT * (need >= _PAGE) for need in needs))
        outputs = [(shape(sizes), dtype) for shape, dtype in self._shapes]
        limits.check_bytes(max(needs), "an intermediate tensor")
        output_bytes = sum(math.prod(limits.check_tensor(shape, dtype)) * dtype.itemsize for shape, dtype in outputs)
        table = self._template.copy()
        table[self._positions] = np.array(self._varying(sizes), np.int64)[self._sources]
        tiles = table[self._first_entry + Entry.TILES :: Entry.WORDS][: len(self.launches)].tolist()
        helpers, scratch = (
            min(threads, max(tiles), MOST_WORKERS + 1) - 1,
            _aligned(max(self._scratch_sizes(sizes)) + _RANGE_BYTES),
        )
        table[Table.HELPERS : self._first_entry] = helpers, offsets[-1], scratch, *offsets[:-1]
        table[[Table.SPINS, Table.SPINS_AFTER]] = [duration * _SPINS_A_MICROSECOND for duration in run.spinning]
        # Taking the GIL back can take longer than a few tiles do.
        call = leader(release_gil=sum(tiles) > _TILES_WORTH_THE_GIL or helpers > 0)
        arena_bytes, recycles = offsets[-1] + scratch * (helpers + 1), output_bytes >= recycling.WORTHWHILE_BYTES
        return _Binding(table, table.ctypes.data, arena_bytes, helpers, outputs, call, recycles)


@lru_cache(maxsize=4096)
def _tiled(choose: Callable[..., Sequence[int]], threads: int, sizes: tuple[int, ...]) -> Sequence[int]:
    """A new shape leaves most kernels' sizes as they were."""
    return choose(threads, *sizes)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // (2 * ALIGNMENT)) * 2 * ALIGNMENT
