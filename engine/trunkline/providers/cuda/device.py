"""One GPU: its memory, streams and graphs, through CuPy. Nothing else in the provider touches the hardware."""

import ctypes
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from cupy.cuda import runtime

from trunkline.errors import Fail, ResourceExhausted
from trunkline.providers.cuda import compiler
from trunkline.providers.cuda.compiler import Binary
from trunkline.providers.cuda.kernel import COUNTERS, Kernel, Source, Target
from trunkline.providers.cuda.launch import Call
from trunkline.providers.cuda.libraries import Blas, Dnn

_LEAST_CAPABILITY = 80
_HIGHEST_PRIORITY = 5
_OUT_OF_MEMORY = 2
_TIMED_REPEATS = 5
_TIMED_ROUNDS = 3
_serials = itertools.count()
_open: "weakref.WeakValueDictionary[int, Device]" = weakref.WeakValueDictionary()


class Device:
    """Shared by all sessions on the GPU, and so are its workspaces."""

    def __init__(self, number: int) -> None:
        self.number, self.name = number, f"cuda:{number}"
        self._context = cupy.cuda.Device(number)
        found = runtime.getDeviceProperties(number)
        capability = 10 * found["major"] + found["minor"]
        if capability < _LEAST_CAPABILITY:
            raise Fail(f"{found['name'].decode()} has compute capability {capability / 10}; 8.0 is the least supported")
        self.target = Target(capability, found["multiProcessorCount"], found["sharedMemPerBlockOptin"])
        self.recording = threading.RLock()
        """Held while work is recorded or timed: library handles serve one stream at a time."""
        self._idle: dict[int, list[Workspace]] = defaultdict(list)
        self._pool = cupy.cuda.MemoryPool()

    @staticmethod
    def open(number: int) -> "Device":
        try:
            if number >= (count := runtime.getDeviceCount()):
                raise Fail(f"device_id is {number}, but this process sees {count} CUDA device(s)")
            return _open.get(number) or _open.setdefault(number, Device(number))
        except runtime.CUDARuntimeError as error:
            raise Fail(str(error)) from None

    @cached_property
    def blas(self) -> Blas:
        return Blas()

    @cached_property
    def dnn(self) -> Dnn:
        return Dnn()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's device, and gives CUDA's errors the engine's types."""
        try:
            with self._context:
                yield
        except (MemoryError, runtime.CUDARuntimeError) as error:
            if getattr(error, "status", _OUT_OF_MEMORY) != _OUT_OF_MEMORY:
                raise Fail(f"{self.name}: {error}") from None
            self._idle.clear()
            self._pool.free_all_blocks()
            raise ResourceExhausted(f"{self.name} is out of memory: {error}") from None

    def build(self, sources: Iterable[Source]) -> dict[Source, Binary]:
        return compiler.build(sources, self.target.capability)

    def borrow(self, priority: int) -> "Workspace":
        """For the length of one run of one segment."""
        priority = min(max(priority, 0), _HIGHEST_PRIORITY)
        try:
            return self._idle[priority].pop()
        except IndexError:
            return Workspace(priority)

    def give_back(self, workspace: "Workspace") -> None:
        self._idle[workspace.priority].append(workspace)

    def upload(self, array: np.ndarray) -> Any:
        """The bytes of a weight, outside any pool so that unloading it frees them."""
        with self.current():
            memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(array.nbytes), 0)
            array = np.ascontiguousarray(array)
            memory.copy_from_host(array.ctypes.data, array.nbytes)
            cupy.cuda.Stream.null.synchronize()
            return cupy.ndarray(array.nbytes, np.uint8, memory)

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Any:
        with self.current(), cupy.cuda.using_allocator(self._pool.malloc):
            return cupy.ndarray(tuple(shape), dtype)


class Workspace:
    """A stream, the device memory that its graphs point into, and pinned memory that mirrors the start of that."""

    def __init__(self, priority: int) -> None:
        self.priority = priority
        self.serial = next(_serials)
        """Changes when the memory moves, which makes every graph recorded here useless."""
        self.address = self.capacity = 0
        self.staging = np.empty(0, np.uint8)
        self._stream = cupy.cuda.Stream(non_blocking=True, priority=-priority)
        self._memory: Any = None
        self._staging_address = 0
        self._in_use: list[Any] = []

    def reserve(self, device_bytes: int, staging_bytes: int) -> None:
        if device_bytes > self.capacity:
            self._memory, self.capacity, self.serial = None, 0, next(_serials)
            self._memory = memory = cupy.cuda.Memory(device_bytes)
            self.address, self.capacity = memory.ptr, device_bytes
            runtime.memsetAsync(self.address, 0, COUNTERS.nbytes, self._stream.ptr)
        if staging_bytes > len(self.staging):
            pinned = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(staging_bytes), 0)
            self.staging, self._staging_address = np.frombuffer(pinned, np.uint8, staging_bytes), pinned.ptr

    def upload(self, start: int, end: int) -> None:
        self._copy(self.address + start, self._staging_address + start, end - start)

    def download(self, start: int, end: int) -> None:
        self._copy(self._staging_address + start, self.address + start, end - start)

    def take(self, array: Any, offset: int) -> None:
        """From a device array, after what the default streams of CuPy and PyTorch are doing to it."""
        array = array if array.flags.c_contiguous else array.copy()
        self._follow_default_stream()
        self._copy(self.address + offset, array.data.ptr, array.nbytes)
        self._in_use.append(array)

    def put(self, offset: int, array: Any) -> None:
        self._follow_default_stream()
        self._copy(array.data.ptr, self.address + offset, array.nbytes)

    def record(self, calls: Sequence[Call]) -> Any:
        """A graph of the calls."""
        runtime.setDevice(runtime.getDevice())  # the driver's own calls need the context bound to this thread
        functions = [call.binary and _function(call.binary) for call in calls]
        self._stream.begin_capture(runtime.streamCaptureModeRelaxed)
        try:
            for call, function, previous in zip(calls, functions, [None, *functions]):
                if isinstance(call.what, Kernel):
                    self._launch(call, function, early=previous is not None and call.what.target.overlaps_launches)
                else:
                    call.what.enqueue(self._stream.ptr, *call.addresses)
        finally:
            graph = self._stream.end_capture()
        return graph

    def replay(self, graph: Any) -> None:
        graph.launch(self._stream)

    def wait(self) -> None:
        self._stream.synchronize()
        self._in_use.clear()

    def seconds(self, calls: Sequence[Call]) -> float:
        graph = self.record([*calls] * _TIMED_REPEATS)
        marks = [cupy.cuda.Event() for _ in range(_TIMED_ROUNDS + 1)]
        for mark in marks:  # the first replay only warms up
            self.replay(graph)
            mark.record(self._stream)
        self._stream.synchronize()
        return min(itertools.starmap(cupy.cuda.get_elapsed_time, itertools.pairwise(marks))) / 1000 / _TIMED_REPEATS

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes > 0:
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self._stream.ptr)

    def _follow_default_stream(self) -> None:
        if not cupy.cuda.Stream.null.done:
            self._stream.wait_event(cupy.cuda.Stream.null.record())

    def _launch(self, call: Call, function: Any, early: bool) -> None:
        """Through the driver's own bindings, since CuPy cannot let a kernel start before the previous one ends."""
        assert call.binary and isinstance(call.what, Kernel)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = call.programs, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * call.what.warps, 1, 1
        config.sharedMemBytes, config.hStream = call.binary.shared_bytes, driver.CUstream(self._stream.ptr)
        if early:
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        addresses = (*call.addresses, 0, 0)  # Triton appends two scratch pointers, which these kernels do not use
        _checked(driver.cuLaunchKernelEx(config, function, (addresses, (ctypes.c_void_p,) * len(addresses)), 0))


_functions: dict[tuple[int, Binary], Any] = {}


def _function(binary: Binary) -> Any:
    key = (runtime.getDevice(), binary)
    if key not in _functions:
        module = _checked(driver.cuModuleLoadData(binary.cubin))
        function = _checked(driver.cuModuleGetFunction(module, binary.name.encode()))
        most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, most_shared, binary.shared_bytes))
        _functions[key] = function
    return _functions[key]


def _checked(answer: tuple[Any, ...]) -> Any:
    status = answer[0]
    if status == _OUT_OF_MEMORY:
        raise MemoryError(status.name)
    if status:
        raise Fail(f"the CUDA driver answered {status.name}")
    return answer[-1]
