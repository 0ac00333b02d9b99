"""The GPU's step: copies in, one graph of kernels, copies out."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trunkline.bounded import Bounded
from trunkline.errors import InvalidArgument, ResourceExhausted
from trunkline.graph import Graph
from trunkline.graph.dims import evaluator, symbols_in
from trunkline.providers import Run, Sizes, Step
from trunkline.providers.cuda.kernel import ALIGNMENT, COUNTERS, SCRATCH
from trunkline.providers.cuda.lowering import CudaLowering
from trunkline.providers.cuda.schedule import TABLE_START, Buffers, Schedule, bucket
from trunkline.providers.memory_plan import assign_slots

if TYPE_CHECKING:
    from trunkline.providers.cuda.device import Workspace

_MOST_BUCKETS = 128
_MOST_SHAPES = 1024
_CHUNK_BYTES = 2 << 20
_copiers = ThreadPoolExecutor(4, "trunkline-staging")


class _Place(NamedTuple):
    start: int
    end: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def within(self, staging: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, staging, self.start)


class _Binding(NamedTuple):
    """Everything about one set of sizes."""

    schedule: Schedule
    table: np.ndarray
    inputs: list[_Place]
    outputs: list[_Place]


class Segment(Step):
    provider = "CUDAExecutionProvider"
    makes_new_arrays = True

    def __init__(self, part: Graph, low: CudaLowering, check_memory: Callable[[int], None]) -> None:
        """`check_memory` is told the size of the workspace that a run would need."""
        outputs = low.output_buffers()
        used = [[buffer for buffer in launch.buffers if buffer not in (COUNTERS, SCRATCH)] for launch in low.launches]
        read = {buffer for buffers in used for buffer in buffers}
        inputs = {value: buffer for value, buffer in zip(part.inputs, low.input_buffers) if buffer in read}
        self.nodes, self.inputs, self.outputs, self.device = part.nodes, list(inputs), part.outputs, low.device.name
        weights = {buffer.weight: low.resident(buffer.weight) for buffer in read if buffer.weight}
        self.weights = list(set(weights.values()))
        faults = [fault.word for fault in low.faults]
        own = {*inputs.values(), *faults, *outputs, *(buffer for buffer in read if buffer.weight)}
        slots = assign_slots([[buffer for buffer in buffers if buffer not in own] for buffers in used])
        constants = {source: copy.array.data.ptr for source, copy in weights.items()}  # type: ignore[attr-defined]
        self._buffers = Buffers(list(inputs.values()), faults, outputs, slots, constants)
        self._gpu, self.launches, self._faults, self._check_memory = low.device, low.launches, low.faults, check_memory
        self._shapes = [evaluator(value.shape) for value in (*self.inputs, *self.outputs)]
        values = (value for node in low.graph.nodes for value in (*node.operands, *node.outputs))
        views = (dim for view in low.views.values() for dim in (view.offset, *view.strides))
        self._symbols = sorted(symbols_in([*(dim for value in values for dim in value.shape), *views]))
        self.schedules: Bounded[tuple[int, ...], Schedule] = Bounded(_MOST_BUCKETS)
        self._bindings: Bounded[tuple[int, ...], _Binding] = Bounded(_MOST_SHAPES)

    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        if run.signal.flag:
            run.signal.obey()
        key = tuple([sizes[name] for name in self._symbols])
        with self._gpu.current():
            binding = self._bindings.get(key) or self._bindings.put(key, self._bind(key))
            workspace = self._gpu.borrow(run.priority)
            workspace.reserve(binding.schedule.device_bytes, binding.schedule.staging_bytes)
            _send(workspace, binding, inputs)
            workspace.replay(binding.schedule.graph(workspace))
            try:
                return self._receive(workspace, binding, run)
            finally:
                self._gpu.give_back(workspace)

    def _bind(self, key: tuple[int, ...]) -> _Binding:
        sizes = dict(zip(self._symbols, key))
        try:
            schedule = self._schedule(tuple(map(bucket, key)))
            schedule = schedule if schedule.holds(sizes) else self._schedule(key)
        except ResourceExhausted:  # rounding up must not be what passes a limit
            schedule = self._schedule(key)
        places = []
        buffers = (*self._buffers.inputs, *self._buffers.outputs)
        for value, buffer, shape_for in zip((*self.inputs, *self.outputs), buffers, self._shapes):
            start, shape = schedule.offsets[buffer], shape_for(sizes)
            places.append(_Place(start, start + math.prod(shape) * value.dtype.itemsize, shape, value.dtype))
        return _Binding(schedule, schedule.table(sizes), places[: len(self.inputs)], places[len(self.inputs) :])

    def _schedule(self, top: tuple[int, ...]) -> Schedule:
        if (schedule := self.schedules.get(top)) is None:
            schedule = Schedule(self._gpu, self.launches, self._buffers, dict(zip(self._symbols, top)))
            self._check_memory(schedule.device_bytes)
            if self.schedules.full:
                self._bindings.clear()  # or they would keep the evicted schedules
            self.schedules.put(top, schedule)
        return schedule

    def _receive(self, workspace: "Workspace", binding: _Binding, run: Run) -> list[Any]:
        schedule, results = binding.schedule, dict[int, Any]()
        start, end = schedule.faults_start, schedule.outputs_start
        for position, (value, place) in enumerate(zip(self.outputs, binding.outputs)):
            if run.keeps_on_device or value in self.stays_on_device:
                results[position] = self._gpu.empty(place.shape, place.dtype)
                workspace.put(place.start, results[position])
                continue
            if place.start - end > _CHUNK_BYTES // 16:  # a small gap costs less than a second copy
                workspace.download(start, end)
                start = place.start
            end = place.end
        workspace.download(start, end)
        workspace.wait()
        staging = workspace.staging
        indices = staging[schedule.faults_start : schedule.outputs_start].view(np.int64)[:: ALIGNMENT // 8].tolist()
        for fault, index in zip(self._faults, indices):
            if index:
                raise InvalidArgument(fault.explain(index))
        return [
            results[position] if position in results else place.within(staging).copy()
            for position, place in enumerate(binding.outputs)
        ]


def _send(workspace: "Workspace", binding: _Binding, inputs: Sequence[Any]) -> None:
    """Small inputs travel together with the table, in one copy."""
    schedule, staging, sent = binding.schedule, workspace.staging, TABLE_START
    staging[TABLE_START : TABLE_START + len(binding.table)] = binding.table
    staging[schedule.faults_start : schedule.outputs_start] = 0
    following = [*(place.start for place in binding.inputs[1:]), schedule.faults_start]
    for array, place, next_start in zip(inputs, binding.inputs, following):
        on_host = isinstance(array, np.ndarray | np.generic)
        if on_host and array.nbytes <= _CHUNK_BYTES:
            place.within(staging)[...] = array
            continue
        workspace.upload(sent, place.start)
        _send_in_chunks(workspace, array, place) if on_host else workspace.take(array, place.start)
        sent = next_start
    workspace.upload(sent, schedule.outputs_start)


def _send_in_chunks(workspace: "Workspace", array: np.ndarray, place: _Place) -> None:
    """One core cannot fill pinned memory as fast as the bus empties it."""
    source, target = np.ravel(array).view(np.uint8), workspace.staging[place.start : place.end]
    chunks = [slice(start, min(start + _CHUNK_BYTES, len(source))) for start in range(0, len(source), _CHUNK_BYTES)]
    for chunk, _ in zip(chunks, _copiers.map(lambda chunk: np.copyto(target[chunk], source[chunk]), chunks)):
        workspace.upload(place.start + chunk.start, place.start + chunk.stop)
