"""Pools."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trunkline.graph import Node, Type, Value
from trunkline.ops.builder import Builder
from trunkline.ops.limits import check_tensor
from trunkline.ops.reductions import lowest
from trunkline.ops.registry import AxisMap, lowering, op
from trunkline.ops.rules import widened
from trunkline.ops.widening import widen
from trunkline.ops.windows import Window, window, window_attributes, window_of


def _pool_types(node: Node) -> list[Type]:
    x = node.input(0)
    dims = (*x.shape[:2], *window_of(node).checked_output())
    return [Type(x.dtype, dims), Type(np.dtype(np.int64), dims)]


def _pool_axes(node: Node) -> list[AxisMap]:
    kept = (0, 1) if len(node.types) == 1 else (None, None)  # indices count through the whole batch
    return [(*kept, *(None,) * (node.input(0).rank - 2))]


def _pooled(combine: np.ufunc, x: np.ndarray, geometry: Window, fill: Any) -> np.ndarray:
    """One axis at a time, which takes the sum of the kernel's sides instead of their product."""
    y = geometry.pad(x, fill)
    for axis in range(x.ndim - 2):
        y = combine.reduce(geometry.slide(y, axis), axis=-1)
    return y


@op("MaxPool", shape=_pool_types, axes=_pool_axes)
def max_pool(
    x: np.ndarray,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    outputs: int,
    **attrs: object,
) -> tuple[np.ndarray, ...]:
    geometry, wide = window(x.shape[2:], kernel_shape, {"ceil_mode": ceil_mode, **attrs}), widened(x)
    y = _pooled(np.maximum, wide, geometry, lowest(wide.dtype))
    if outputs == 1:
        return (y.astype(x.dtype, copy=False),)
    area, flat = math.prod(x.shape[2:]), (*y.shape[2:], math.prod(kernel_shape))
    offsets = np.arange(area, like=x).reshape(x.shape[2:], order="F" if storage_order else "C")
    sources = geometry.patches(offsets, -1).reshape(flat)
    values = geometry.patches(wide).reshape(*x.shape[:2], *flat)
    first = (((values == y[..., None]) | (values != values)) & (sources >= 0)).argmax(-1)
    planes = np.arange(math.prod(x.shape[:2]), like=x).reshape(*x.shape[:2], *(1,) * (x.ndim - 2))
    indices = np.take_along_axis(sources[None, None], first[..., None], -1)[..., 0] + planes * area
    return y.astype(x.dtype, copy=False), indices


@op("AveragePool", shape=_pool_types, axes=_pool_axes)
def average_pool(
    x: np.ndarray, *, kernel_shape: Sequence[int], ceil_mode: int = 0, count_include_pad: int = 0, **attrs: object
) -> np.ndarray:
    geometry = window(x.shape[2:], kernel_shape, {"ceil_mode": ceil_mode, **attrs})
    total = _pooled(np.add, widened(x), geometry, 0)
    counts = np.ones((), total.dtype, like=x)
    for axis, size in enumerate(x.shape[2:]):
        before, after = int(geometry.pads_before[axis]), int(geometry.pads_after[axis])
        starts = np.arange(total.shape[2 + axis], like=x) * geometry.strides[axis] - before
        taps = starts[:, None] + np.arange(kernel_shape[axis], like=x) * geometry.dilations[axis]
        counted = taps < size + after if count_include_pad else (taps >= 0) & (taps < size)
        counts = counts[..., None] * np.maximum(counted.sum(1), 1).astype(total.dtype)
    return (total / counts).astype(x.dtype, copy=False)


@op("LpPool", shape=_pool_types, axes=_pool_axes)
def lp_pool(x: np.ndarray, *, kernel_shape: Sequence[int], p: int = 2, **attrs: object) -> np.ndarray:
    total = _pooled(np.add, np.abs(widened(x)) ** p, window(x.shape[2:], kernel_shape, attrs), 0)
    return (total ** (1 / p)).astype(x.dtype, copy=False)


def spatial_axes(x: Value) -> list[int]:
    if x.rank < 3:
        raise ValueError(f"the input needs batch, channel and spatial axes, but has rank {x.rank}")
    return list(range(2, x.rank))


@lowering("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    return b.op("ReduceMean", x, spatial_axes(x))


@lowering("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    return b.op("ReduceMax", x, spatial_axes(x))


@lowering("GlobalLpPool")
def global_lp_pool(b: Builder, x: Value, *, p: int = 2) -> Value:
    total = b.op("ReduceSum", b.op("Pow", b.op("Abs", widen(b, x)), float(p)), spatial_axes(x))
    return b.cast(b.op("Pow", total, 1 / p), x.dtype)


@op("MaxUnpool", since=9)
def max_unpool(
    x: np.ndarray,
    indices: np.ndarray,
    output_shape: np.ndarray | None = None,
    *,
    kernel_shape: Sequence[int],
    **attrs: object,
) -> np.ndarray:
    rank = x.ndim - 2
    kernel, strides, _, pads = window_attributes(rank, kernel_shape, attrs)
    sizes = [(x.shape[2 + i] - 1) * strides[i] + kernel[i] - pads[i] - pads[rank + i] for i in range(rank)]
    shape = (*x.shape[:2], *sizes) if output_shape is None else output_shape.tolist()
    y = np.zeros(check_tensor(shape, x.dtype), x.dtype, like=x)
    if indices.shape != x.shape or (indices < 0).any():
        raise ValueError("the indices must have the input's shape, and none may be negative")
    y.reshape(-1)[indices.reshape(-1)] = x.reshape(-1)
    return y
