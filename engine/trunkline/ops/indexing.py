"""Operators that read or write the positions that a tensor of indices names."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node, Type, Value, facts
from trunkline.graph.facts import ShapeError
from trunkline.ops import limits, rules
from trunkline.ops.registry import AxisMap, op
from trunkline.ops.rules import check_indices, normal_axis

Array = np.ndarray
_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _data_and_indices(node: Node) -> tuple[Value, Value]:
    if (dtype := node.input(1).dtype).kind not in "iu":
        raise ShapeError(f"indices must be integers, not {dtype}")
    return node.input(0), node.input(1)


def _gather_type(node: Node) -> Type:
    data, indices = _data_and_indices(node)
    return Type(data.dtype, rules.with_size(data.shape, normal_axis(node.attrs["axis"], data.rank), *indices.shape))


def _gather_axes(node: Node) -> list[AxisMap]:
    data, indices = _data_and_indices(node)
    axis = normal_axis(node.attrs["axis"], data.rank)
    after = axis + indices.rank
    return [(*range(axis), None, *range(after, node.output.rank)), tuple(range(axis, after))]


@op("Gather", shape=_gather_type, content=rules.moved_content, axes=_gather_axes)
def gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normal_axis(axis, data.ndim)
    check_indices(indices, data.shape[axis], axis)
    shape = limits.check_tensor(rules.with_size(data.shape, axis, *indices.shape), data.dtype)
    return np.take(data, indices.reshape(-1), axis).reshape(shape)


def _check_fits(data: Sequence[Dim], indices: Sequence[Dim], axis: int) -> None:
    problem = f"indices of shape {list(indices)} do not fit data of shape {list(data)}"
    if len(data) != len(indices):
        raise ShapeError(problem)
    for position, (size, used) in enumerate(zip(data, indices)):
        if position == axis or rules.at_least(size, used):
            continue
        if isinstance(size - used, int) or facts.proven_at_least(used, size + 1):
            raise ShapeError(problem)


def _along_axis(data: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """The NumPy index that GatherElements reads and ScatterElements writes."""
    axis = normal_axis(axis, data.ndim)
    _check_fits(data.shape, indices.shape, axis)
    check_indices(indices, data.shape[axis], axis)
    grid = np.ix_(*(np.arange(size if indices.size else min(size, 1), like=data) for size in indices.shape))
    return (*grid[:axis], indices, *grid[axis + 1 :])


def _gather_elements_type(node: Node) -> Type:
    data, indices = _data_and_indices(node)
    _check_fits(data.shape, indices.shape, normal_axis(node.attrs["axis"], data.rank))
    return Type(data.dtype, indices.shape)


def _gather_elements_axes(node: Node) -> list[AxisMap]:
    data, indices = _data_and_indices(node)
    along = normal_axis(node.attrs["axis"], data.rank)
    cut = [axis for axis, size in enumerate(data.shape) if axis != along and size != indices.shape[axis]]
    return [rules.all_but(data.rank, along, *cut), rules.all_but(data.rank, *cut)]


@op("GatherElements", shape=_gather_elements_type, content=rules.moved_content, axes=_gather_elements_axes)
def gather_elements(data: Array, indices: Array, *, axis: int = 0) -> Array:
    return data[_along_axis(data, indices, axis)]


def _addressed(data: Sequence[Dim], indices: Sequence[Dim], batch_dims: int) -> tuple[Any, ...]:
    """The shape of what the index tuples, in the last axis of `indices`, pick from `data`."""
    if not 0 <= batch_dims < len(indices) or batch_dims + int(indices[-1]) > len(data):
        raise ShapeError(f"indices of shape {list(indices)} do not address data of shape {list(data)}")
    batch = (facts.require_equal(a, b, "the batch axes differ") for a, b in zip(data[:batch_dims], indices))
    return (*batch, *indices[batch_dims:-1], *data[batch_dims + int(indices[-1]) :])


def _by_tuples(data: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    columns = tuple(np.moveaxis(indices, -1, 0))
    for axis, column in enumerate(columns, batch_dims):
        check_indices(column, data.shape[axis], axis)
    grid = (np.arange(size, like=data) for size in indices.shape[:batch_dims])
    return (*(rows.reshape(-1, *[1] * (indices.ndim - 2 - axis)) for axis, rows in enumerate(grid)), *columns)


def _gather_nd_type(node: Node) -> Type:
    data, indices = _data_and_indices(node)
    return Type(data.dtype, _addressed(data.shape, indices.shape, node.attrs["batch_dims"]))


def _gather_nd_axes(node: Node) -> list[AxisMap]:
    _, indices = _data_and_indices(node)
    outer = indices.rank - 1
    picked = (None,) * int(indices.shape[-1])
    return [(*range(node.attrs["batch_dims"]), *picked, *range(outer, node.output.rank)), (*range(outer), None)]


@op("GatherND", shape=_gather_nd_type, axes=_gather_nd_axes)
def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    shape = limits.check_tensor(_addressed(data.shape, indices.shape, batch_dims), data.dtype)
    if not indices.shape[-1]:
        return np.broadcast_to(np.expand_dims(data, tuple(range(batch_dims, indices.ndim - 1))), shape)
    return data[_by_tuples(data, indices, batch_dims)]


def _scattered_mean(data: Array, index: tuple[Array, ...], updates: Array) -> Array:
    """Integers are summed as Python's, which cannot overflow."""
    whole = data.dtype.kind in "iu"
    totals, counts = data.astype(object if whole else np.float64), np.ones(data.shape, np.int64)
    np.add.at(totals, index, updates.astype(totals.dtype))
    np.add.at(counts, index, 1)
    return (totals // counts if whole else totals / counts).astype(data.dtype)


def _scattered(data: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    rules.common_dtype((data, updates))
    result = data.copy()
    if reduction == "none":
        result[index] = updates[()]
    elif reduction in _REDUCTIONS:
        _REDUCTIONS[reduction].at(result, index, updates)
    elif reduction == "mean":
        return _scattered_mean(data, index, updates)
    else:
        raise ValueError(f"reduction {reduction!r} is not supported")
    return result


def _check_updates(updates: Sequence[Dim], addressed: Sequence[Dim]) -> None:
    problem = f"updates have shape {list(updates)}, but the indices address {list(addressed)}"
    if len(updates) != len(addressed):
        raise ShapeError(problem)
    for given, needed in zip(updates, addressed):
        facts.require_equal(given, needed, problem)


def _scatter_elements_type(node: Node) -> Type:
    _check_updates(node.input(2).shape, _gather_elements_type(node).dims or ())
    return Type(rules.common_dtype([node.input(0), node.input(2)]), node.input(0).shape)


@op("Scatter", shape=_scatter_elements_type)
@op("ScatterElements", shape=_scatter_elements_type)
def scatter_elements(data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    _check_updates(updates.shape, indices.shape)
    return _scattered(data, _along_axis(data, indices, axis), updates, reduction)


def _scatter_nd_type(node: Node) -> Type:
    data, indices = _data_and_indices(node)
    _check_updates(node.input(2).shape, _addressed(data.shape, indices.shape, 0))
    return Type(rules.common_dtype([data, node.input(2)]), data.shape)


@op("ScatterND", shape=_scatter_nd_type)
def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    _check_updates(updates.shape, _addressed(data.shape, indices.shape, 0))
    return _scattered(data, _by_tuples(data, indices), updates, reduction)


@op("TensorScatter", shape=rules.like_input)
def tensor_scatter(
    cache: Array, update: Array, starts: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    axis = normal_axis(axis, cache.ndim)
    if axis == 0 or mode not in ("linear", "circular"):
        raise ValueError("axis must not be the batch axis, and mode must be 'linear' or 'circular'")
    batch, capacity = cache.shape[0], cache.shape[axis]
    if rules.with_size(update.shape, axis, capacity) != cache.shape or update.shape[axis] > capacity:
        raise ValueError(f"an update of shape {list(update.shape)} does not fit a cache of {list(cache.shape)}")
    length = update.shape[axis]
    starts = np.zeros(batch, np.int64, like=cache) if starts is None else starts.reshape(batch)
    if mode == "linear" and ((starts < 0) | (starts > capacity - length)).any():
        raise IndexError(f"write indices must lie in [0, {capacity - length}]")
    positions = (starts[:, None] % capacity + np.arange(length, like=cache)) % capacity
    result = cache.astype(rules.common_dtype((cache, update)))
    np.moveaxis(result, axis, 1)[np.arange(batch, like=cache)[:, None], positions] = np.moveaxis(update, axis, 1)
    return result


def _reverse_sequence_axes(node: Node) -> list[AxisMap]:
    return [rules.all_but(node.output.rank, node.attrs["time_axis"]), (node.attrs["batch_axis"],)]


@op("ReverseSequence", shape=rules.like_input, axes=_reverse_sequence_axes)
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError("batch_axis and time_axis must be 0 and 1, in either order")
    rows = x.swapaxes(0, batch_axis)
    batch, steps = rows.shape[:2]
    if lengths.shape != (batch,) or ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"sequence_lens must hold {batch} lengths, each in [0, {steps}]")
    if not x.size:
        return x
    time, ends = np.arange(steps, like=x), lengths[:, None]
    return rows[np.arange(batch, like=x)[:, None], np.where(time < ends, ends - 1 - time, time)].swapaxes(0, batch_axis)
