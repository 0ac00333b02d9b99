"""A GPU on the CPU: runs the generated kernels' own source over NumPy, and checks every access against its buffer.

It shows that indexing, masks, buckets and copies are right. It says nothing of Triton, the driver or the libraries.
"""

import contextlib
import functools
import itertools
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import scipy.special

from trunkline.providers.cuda.compiler import Binary
from trunkline.providers.cuda.kernel import COUNTERS, Target

HOPPER, AMPERE = Target(90, 132, 232_448), Target(80, 108, 166_912)
POISON = 0xFF
_allocations = {}
_addresses = itertools.count(1 << 40, 1 << 40)


class Pointers:
    __array_ufunc__ = None

    def __init__(self, memory, offsets=0):
        self.memory, self.offsets = memory, offsets

    def __add__(self, offsets):
        return Pointers(self.memory, self.offsets + np.asarray(offsets, np.int64))

    def reached(self, mask):
        offsets, mask = np.broadcast_arrays(self.offsets, True if mask is None else mask)
        assert offsets.shape == np.shape(self.offsets), "Triton does not broadcast pointers to their mask"
        assert ((offsets >= 0) & (offsets < len(self.memory)))[mask].all(), "access outside the buffer"
        return offsets, mask


def load(pointers, mask=None, other=0, cache_modifier=None):
    offsets, mask = pointers.reached(mask)
    return np.where(mask, pointers.memory[np.where(mask, offsets, 0)], pointers.memory.dtype.type(other))[()]


def store(pointers, values, mask=None):
    offsets, mask = pointers.reached(mask)
    pointers.memory[offsets[mask]] = np.broadcast_to(values, offsets.shape)[mask]


def atomic_add(pointer, value, sem):
    store(pointer, (before := load(pointer)) + value)
    return before


def dot(a, b, total, input_precision=None):
    assert a.dtype == b.dtype
    if input_precision == "tf32":
        a, b = ((x.view(np.uint32) >> 13 << 13).view(np.float32) for x in (a, b))
    return a.astype(np.float32) @ b.astype(np.float32) + (0 if total is None else total)


def to_tf32(instruction, constraints, operands, *details):
    assert instruction.startswith("cvt.rna.tf32.f32")
    return (operands[0].view(np.uint32) + 0x1000 >> 13 << 13).view(np.float32)


def fold(values, axis, combine):
    while values.shape[axis] > 1:
        values = combine(*np.split(values, 2, axis))
    return values.squeeze(axis)


def _ordering(keeps_nan, skips_nan):
    return lambda a, b, propagate_nan=None: (keeps_nan if propagate_nan else skips_nan)(a, b)


_TYPES = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_LANGUAGE = {
    **{name: getattr(np, name) for name in f"{_TYPES} abs broadcast_to ceil exp exp2 floor full sum where".split()},
    "load": load,
    "store": store,
    "atomic_add": atomic_add,
    "dot": dot,
    "reduce": fold,
    "static_range": range,
    "inline_asm_elementwise": to_tf32,
    "int1": np.bool_,
    "bfloat16": ml_dtypes.bfloat16,
    "PropagateNan": SimpleNamespace(ALL=True),
    "arange": functools.partial(np.arange, dtype=np.int32),
    "cast": lambda x, dtype: np.asarray(x).astype(dtype)[()],
    "debug_barrier": lambda: None,
    "div_rn": np.divide,
    "max": lambda x, axis=None: np.fmax.reduce(x, axis),
    "maximum": _ordering(np.maximum, np.fmax),
    "minimum": _ordering(np.minimum, np.fmin),
}
_NAMED_AS_IN_NUMPY = "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p rint sin sinh tan tanh"
_LIBDEVICE = SimpleNamespace(
    erf=scipy.special.erf, sqrt_rn=np.sqrt, **{name: getattr(np, name) for name in _NAMED_AS_IN_NUMPY.split()}
)
_HANDOVER = SimpleNamespace(gdc_wait=lambda: None, gdc_launch_dependents=lambda: None)


class DeviceArray:
    __cuda_array_interface__ = None

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype
        self.nbytes, self.ndim, self.data = values.nbytes, values.ndim, SimpleNamespace(ptr=next(_addresses))
        _allocations[self.data.ptr] = self.bytes = values.reshape(-1).view(np.uint8)

    def get(self):
        return self.values.copy()

    def __del__(self):
        del _allocations[self.data.ptr]


class Workspace:
    def __init__(self, device, priority):
        self.device, self.priority, self.memory, self.staging = device, priority, np.empty(0), np.empty(0)

    def reserve(self, device_bytes, staging_bytes):
        if device_bytes > len(self.memory):
            self.array = DeviceArray(np.full(device_bytes, POISON, np.uint8))
            self.memory, self.address, self.serial = self.array.bytes, self.array.data.ptr, self.array.data.ptr
            self.memory[: COUNTERS.nbytes] = 0
        self.memory[COUNTERS.nbytes :] = POISON
        self.staging = np.full(staging_bytes, POISON, np.uint8)

    def upload(self, start, end):
        self.memory[start:end] = self.staging[start:end]

    def download(self, start, end):
        self.device.downloaded_bytes += end - start
        self.staging[start:end] = self.memory[start:end]

    def take(self, array, offset):
        self.memory[offset : offset + array.nbytes] = array.bytes

    def put(self, offset, array):
        array.bytes[:] = self.memory[offset : offset + array.nbytes]

    def record(self, calls):
        self.device.graphs_recorded += 1
        return calls

    def replay(self, calls):
        self.device.replays += 1
        for call in calls:
            _launch(call)

    def wait(self):
        assert not self.memory[: COUNTERS.nbytes].any()

    def seconds(self, calls):
        """Luck decides, so that every variant gets run sooner or later. The libraries never win."""
        return self.device.luck.random() if all(call.binary for call in calls) else np.inf


def _launch(call):
    kernel, language = call.what, SimpleNamespace(**_LANGUAGE)
    scope = {"jit": lambda function: function, "tl": language, "libdevice": _LIBDEVICE, "cuda": _HANDOVER}
    exec(kernel.source.text, scope)
    limits = [None, *(buffer.nbytes if buffer.nbytes != 0 else None for buffer in kernel.buffers)]
    arguments = []
    for (_, dtype), address, limit in zip(kernel.source.parameters, call.addresses, limits, strict=True):
        assert address % 16 == 0
        memory, dtype = _allocations[address >> 40 << 40][address % (1 << 40) :], np.dtype(_LANGUAGE[dtype])
        memory = memory[:limit] if isinstance(limit, int) else memory
        arguments.append(Pointers(memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)))
    with np.errstate(all="ignore"):
        for program in range(call.programs):
            language.program_id = lambda axis, program=program: np.int32(program)
            scope[kernel.name](*arguments)


class Device:
    def __init__(self, target=HOPPER):
        self.name, self.target, self.recording = f"emulated:{next(_addresses)}", target, threading.RLock()
        self.luck = np.random.default_rng(0)
        self.sources = set()
        self.graphs_recorded = self.replays = self.downloaded_bytes = 0
        self.priorities = []
        self._idle = []
        self.dnn = SimpleNamespace(convolutions=lambda *arguments: [])

    def current(self):
        return contextlib.nullcontext()

    def build(self, sources):
        self.sources.update(sources := set(sources))
        return dict.fromkeys(sources, Binary("", 0, b""))

    def borrow(self, priority):
        self.priorities.append(priority)
        return self._idle.pop() if self._idle else Workspace(self, priority)

    def give_back(self, workspace):
        self._idle.append(workspace)

    def upload(self, array):
        return DeviceArray(np.array(array, order="C"))

    def empty(self, shape, dtype):
        return DeviceArray(np.empty(shape, dtype))
