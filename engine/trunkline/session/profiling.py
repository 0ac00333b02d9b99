"""Where a run's time goes: one record for each kernel or NumPy call, and ONNX Runtime's trace file made of them."""

import json
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from trunkline.errors import Fail
from trunkline.graph import Value
from trunkline.graph.dims import evaluator, symbols_in
from trunkline.graph.model import element_name
from trunkline.graph.tensors import element_type_of
from trunkline.providers.run import Timing

_MOST_RECORDS = 1_000_000


class TensorInfo(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    constant: bool

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize


@dataclass(frozen=True)
class KernelTime:
    """One launch of a generated kernel, or one operator that NumPy ran. A subgraph's follow the node that ran it."""

    provider: str
    operators: tuple[str, ...]
    """What was fused into it, after lowering: `("MatMul", "Add", "Erf", ...)`."""
    node_names: tuple[str, ...]
    """The names that the file gives the nodes which those came from."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    start_ns: int
    """On the clock of `time.monotonic_ns`."""
    duration_ns: int


def kernel_times(timings: Sequence[Timing]) -> list[KernelTime]:
    return [_kernel_time(timing) for timing in sorted(timings, key=lambda timing: timing.start_ns)]


def _kernel_time(timing: Timing) -> KernelTime:
    nodes = timing.nodes
    read = dict.fromkeys(value for node in nodes for value in node.operands)
    inputs = [value for value in read if value.node not in nodes]
    outputs = [value for node in nodes for value in node.outputs if value not in read]
    return KernelTime(
        timing.provider,
        tuple(node.kind for node in nodes),
        tuple(dict.fromkeys(node.name for node in nodes if node.name)),
        tuple(_tensors(inputs, timing)),
        tuple(_tensors(outputs, timing)),
        timing.start_ns,
        timing.end_ns - timing.start_ns,
    )


def _tensors(values: Sequence[Value], timing: Timing) -> Iterator[TensorInfo]:
    for value in values:
        if value.type.is_tensor and symbols_in(value.shape) <= timing.sizes.keys():
            yield TensorInfo(value.dtype, evaluator(value.shape)(timing.sizes), value.weight is not None)


class _Span(NamedTuple):
    name: str
    start_ns: int
    end_ns: int
    thread: int
    timings: Sequence[Timing]


class Trace:
    """Collects a session's runs from any thread. Making the events waits until the end, so that it is not timed."""

    def __init__(self, prefix: str) -> None:
        self.started_at_ns, self._origin_ns = time.time_ns(), time.monotonic_ns()
        now = datetime.now()
        self.path = f"{prefix}_{now:%Y-%m-%d_%H-%M-%S}_{now.microsecond // 1000:03}.json"
        self._spans: list[_Span] = []
        self._records = 0

    @classmethod
    def of_runs(cls, runs: Mapping[str, Sequence[Timing]]) -> list[dict[str, Any]]:
        """The events of runs that were timed earlier, laid side by side from one moment."""
        events: list[dict[str, Any]] = []
        for row, (name, timings) in enumerate(item for item in runs.items() if item[1]):
            trace = cls("")
            trace._origin_ns = min(timing.start_ns for timing in timings)
            trace._spans = [_Span(name, trace._origin_ns, max(timing.end_ns for timing in timings), row, timings)]
            events += trace._events()
        return events

    def add(self, name: str, start_ns: int, timings: Sequence[Timing] = ()) -> None:
        """Something that began at `start_ns` and ends now."""
        if self._records < _MOST_RECORDS:
            self._records += 1 + len(timings)
            self._spans.append(_Span(name, start_ns, time.monotonic_ns(), threading.get_native_id(), timings))

    def write(self) -> str:
        try:
            with open(self.path, "w") as file:
                json.dump(list(self._events()), file)
        except OSError as error:
            raise Fail(f"cannot write the profile {self.path!r}: {error.strerror}") from None
        return self.path

    def _events(self) -> Iterator[dict[str, Any]]:
        for span in list(self._spans):
            yield self._event("Session", span.name, span.thread, span.start_ns, span.end_ns - span.start_ns, {})
            for index, kernel in enumerate(kernel_times(span.timings)):
                name = next(iter(kernel.node_names), f"{kernel.operators[0]}_{index}")
                arguments = _arguments(kernel, index)
                yield self._event(
                    "Node", f"{name}_kernel_time", span.thread, kernel.start_ns, kernel.duration_ns, arguments
                )

    def _event(self, category: str, name: str, thread: int, start: int, duration: int, args: Any) -> dict[str, Any]:
        times = {"ts": (start - self._origin_ns) / 1000, "dur": duration / 1000}
        return {"cat": category, "pid": os.getpid(), "tid": thread, **times, "ph": "X", "name": name, "args": args}


def _arguments(kernel: KernelTime, index: int) -> dict[str, Any]:
    return {
        "op_name": kernel.operators[0],
        "provider": kernel.provider,
        "node_index": str(index),
        "fused_operators": kernel.operators,
        "fused_nodes": kernel.node_names,
        "activation_size": str(sum(tensor.nbytes for tensor in kernel.inputs if not tensor.constant)),
        "parameter_size": str(sum(tensor.nbytes for tensor in kernel.inputs if tensor.constant)),
        "output_size": str(sum(tensor.nbytes for tensor in kernel.outputs)),
        "input_type_shape": list(map(_type_and_shape, kernel.inputs)),
        "output_type_shape": list(map(_type_and_shape, kernel.outputs)),
    }


def _type_and_shape(tensor: TensorInfo) -> dict[str, tuple[int, ...]]:
    return {element_name(element_type_of(tensor.dtype)): tensor.shape}
