"""Branches and loops. Their outputs are untyped: the planner goes on from the values that they give."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from trunkline.errors import InvalidArgument
from trunkline.graph import Type
from trunkline.ops import limits, rules
from trunkline.ops.registry import Body, op

Array = np.ndarray


def _holds(condition: Array) -> bool:
    if condition.dtype != bool:
        raise ValueError(f"the condition must be bool, not {condition.dtype}")
    return rules.scalar(condition)


@op("If")
def if_(condition: Array, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple((then_branch if _holds(condition) else else_branch)())


class _Stacks:
    """A loop's scan outputs: one array from each iteration, for each of them."""

    def __init__(self, declared: Sequence[Type]) -> None:
        self._declared = declared
        self._rows: list[Sequence[Array]] = []
        self._bytes = 0

    def append(self, row: Sequence[Array]) -> None:
        if not row:
            return
        if not all(hasattr(value, "dtype") for value in row):
            raise ValueError("a scan output is not a tensor")
        for first, value in zip(self._rows[0] if self._rows else (), row):
            if value.shape != first.shape or value.dtype != first.dtype:
                raise ValueError(f"a scan output of shape {list(first.shape)} changes shape or type between iterations")
        self._bytes += sum(value.nbytes for value in row)
        limits.check_bytes(self._bytes, "the scan outputs")
        self._rows.append(row)

    def stacked(self, sample_row: Callable[[], Sequence[Array]]) -> list[Array]:
        """Without iterations, the file's word gives the types; where it has none, one trial iteration does."""
        if self._rows:
            return [np.stack(column) for column in zip(*self._rows)]
        types = self._declared
        if not all(type.is_tensor for type in types):
            try:
                types = [Type(value.dtype, value.shape) for value in sample_row()]
            except InvalidArgument:
                if any(type.dtype is None for type in types):
                    raise
        return [np.empty((0, *map(int, type.dims or ())), type.dtype) for type in types]


@op("Loop")
def loop(
    trip_count: Array | None = None,
    condition: Array | None = None,
    *initial: Any,
    body: Body,
    declared_outputs: Sequence[Type],
) -> tuple[Any, ...]:
    trips = None if trip_count is None else rules.scalar(trip_count)
    if trips is not None and condition is None:
        limits.check_iterations(trips, f"a trip count of {trips}")
    going_on = np.array(True) if condition is None else condition
    counter_shape = () if trip_count is None else trip_count.shape
    states, stacks = list(initial), _Stacks(declared_outputs[1 + len(initial) :])

    def iterate(iteration: int) -> list[Any]:
        return body(np.full(counter_shape, iteration, np.int64), going_on, *states)

    for iteration in count() if trips is None else range(trips):
        if not _holds(going_on):  # also when there is no initial condition, as in ONNX Runtime
            break
        limits.check_iterations(iteration + 1, "the number of iterations")
        going_on, *results = iterate(iteration)
        states = results[: len(initial)]
        stacks.append(results[len(initial) :])
    return *states, *stacks.stacked(lambda: iterate(0)[1 + len(initial) :])


def _each(values: Sequence[int], expected: int) -> Sequence[int]:
    if values and len(values) != expected:
        raise ValueError(f"{list(values)} should have one entry for each of {expected} scanned values")
    return values or [0] * expected


@op("Scan", since=9)
def scan(
    *inputs: Array,
    body: Body,
    declared_outputs: Sequence[Type],
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"num_scan_inputs is {num_scan_inputs}, but there are {len(inputs)} inputs")
    carried = len(inputs) - num_scan_inputs
    layouts = zip(_each(scan_input_axes, num_scan_inputs), _each(scan_input_directions, num_scan_inputs))
    scanned = [np.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, (axis, back) in zip(inputs[carried:], layouts)]
    if len({len(x) for x in scanned}) > 1:
        raise ValueError(f"the scanned inputs differ in length: {[len(x) for x in scanned]}")
    limits.check_iterations(len(scanned[0]), "the number of iterations")
    states, stacks = list(inputs[:carried]), _Stacks(declared_outputs[carried:])
    for step in range(len(scanned[0])):
        results = body(*states, *(x[step, ...] for x in scanned))
        states = results[:carried]
        stacks.append(results[carried:])
    stacked = stacks.stacked(lambda: body(*states, *(np.zeros_like(x, shape=x.shape[1:]) for x in scanned))[carried:])
    layouts = zip(_each(scan_output_axes, len(stacked)), _each(scan_output_directions, len(stacked)))
    return *states, *(np.moveaxis(y[:: -1 if back else 1], 0, axis) for y, (axis, back) in zip(stacked, layouts))


@op("Scan", until=8)
def scan_batches(
    lengths: Array | None, *inputs: Array, num_scan_inputs: int, directions: Sequence[int] = (), **attrs: Any
) -> tuple[Array, ...]:
    """Every input has a batch axis, and each row its own length. Scan outputs are padded with zeros."""
    carried, (batch, longest) = len(inputs) - num_scan_inputs, inputs[-1].shape[:2]
    lengths = np.full(batch, longest) if lengths is None else lengths
    if not batch or any(len(x) != batch for x in (lengths, *inputs)) or ((lengths < 0) | (lengths > longest)).any():
        raise ValueError(f"the inputs must share a batch size above 0, and their lengths must lie in [0, {longest}]")
    limits.check_iterations(batch * max(longest, 1), "the number of iterations")
    rows = []
    for row, length in enumerate(lengths):
        own = [*(x[row, ...] for x in inputs[:carried]), *(x[row, :length] for x in inputs[carried:])]
        results = scan(*own, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, **attrs)
        padded = (np.pad(y, [(0, longest - length), *[(0, 0)] * (y.ndim - 1)]) for y in results[carried:])
        rows.append([*results[:carried], *padded])
    return tuple(np.stack(column) for column in zip(*rows))


@op("SequenceMap")
def sequence_map(sequence: list[Array], *others: Any, body: Body, outputs: int) -> tuple[list[Array], ...]:
    if not isinstance(sequence, list) or any(isinstance(x, list) and len(x) != len(sequence) for x in others):
        raise ValueError("the first input must be a sequence, and all other sequences as long as it")
    rows = [body(item, *(x[i] if isinstance(x, list) else x for x in others)) for i, item in enumerate(sequence)]
    return tuple([row[slot] for row in rows] for slot in range(outputs))
