"""Operators that fill part of a tensor: its margins, or one of its triangles."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node, Type, Unknown, Value, facts
from trunkline.graph.facts import ShapeError
from trunkline.ops import limits, rules
from trunkline.ops.builder import Builder
from trunkline.ops.registry import AxisMap, lowering, op
from trunkline.ops.rules import integers, normal_axes

Array = np.ndarray
_MODES = ("constant", "reflect", "edge", "wrap")


def _margins(rank: int, pads: Any, axes: Any) -> list[tuple[Any, Any]]:
    padded = range(rank) if axes is None else normal_axes(integers(axes), rank)
    if len(sizes := integers(pads)) != 2 * len(padded):
        raise ShapeError(f"{len(padded)} axes need {2 * len(padded)} pads, not {len(sizes)}")
    stated = dict(zip(padded, zip(sizes, sizes[len(padded) :])))
    return [stated.get(axis, (0, 0)) for axis in range(rank)]


def pad_margins(node: Node) -> list[tuple[Dim, Dim]]:
    """What a Pad adds before and after each axis; a negative margin removes."""
    return _margins(node.input(0).rank, node.input(1), node.optional(3))


def _pad_type(node: Node) -> Type:
    x, value = node.input(0), node.optional(2)
    dtype = rules.common_dtype([x, value] if value else [x])
    if value:
        facts.require_at_least(1, value.size, f"the constant value must be a scalar, not of shape {list(value.shape)}")
    try:
        return Type(dtype, tuple(size + before + after for size, (before, after) in zip(x.shape, pad_margins(node))))
    except Unknown:
        return Type(dtype, rules.fresh_shape(x.rank))


def _pad_axes(node: Node) -> list[AxisMap | None]:
    axes = tuple(axis if margins == (0, 0) else None for axis, margins in enumerate(pad_margins(node)))
    maps = rules.first_input_only(node, axes)
    if value := node.optional(2):
        maps[2] = (None,) * value.rank
    return maps


@op("Pad", since=11, shape=_pad_type, axes=_pad_axes)
def pad(
    x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, *, mode: str = "constant"
) -> Array:
    if mode not in _MODES:
        raise ValueError(f"mode {mode!r} is not one of {list(_MODES)}")
    margins = _margins(x.ndim, pads, axes)
    shape = limits.check_tensor((size + sum(margin) for size, margin in zip(x.shape, margins)), x.dtype)
    if not x.ndim:
        return x
    kept = x[tuple(slice(max(-a, 0), max(size + min(b, 0), 0)) for size, (a, b) in zip(x.shape, margins))]
    added = [(max(before, 0), max(after, 0)) for before, after in margins]
    if mode != "constant" and 0 not in shape:
        if not kept.size:
            raise ValueError(f"mode {mode!r} has no elements to repeat")
        return np.pad(kept, added, mode)  # type: ignore[call-overload]
    padded = np.empty_like(x, shape=shape, order="C")
    padded[...] = value.reshape(()) if value is not None and value.size else "" if x.dtype == object else 0
    if kept.size:
        padded[tuple(slice(before, before + size) for size, (before, _) in zip(kept.shape, added))] = kept
    return padded


@lowering("Pad", until=10)
def pad_by_attributes(b: Builder, x: Value, *, pads: Sequence[int], mode: str = "constant", value: float = 0) -> Value:
    return b.op("Pad", x, pads, float(value), mode=mode)


@lowering("CenterCropPad")
def center_crop_pad(b: Builder, x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    chosen = list(range(x.rank)) if axes is None else normal_axes(axes, x.rank)
    growth = b.op("Sub", shape, b.op("Gather", b.op("Shape", x), chosen))
    before = b.op("Div", growth, 2)
    return b.op("Pad", x, b.op("Concat", before, b.op("Sub", growth, before), axis=0), None, chosen)


def _trilu_type(node: Node) -> Type:
    if node.input(0).rank < 2:
        raise ShapeError("the input needs at least two axes")
    return rules.like_input(node)


def _trilu_axes(node: Node) -> list[AxisMap | None]:
    rank = node.output.rank
    return [rules.all_but(rank, rank - 2, rank - 1), *(k and (None,) * k.rank for k in node.inputs[1:])]


@op("Trilu", shape=_trilu_type, axes=_trilu_axes)
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    rows, columns = x.shape[-2:]
    if not x.size:
        return x
    diagonal = 0 if k is None else min(max(rules.scalar(k), -rows), columns)
    offsets = np.arange(columns, like=x) - diagonal
    row = np.arange(rows, like=x)[:, None]
    blank = np.full_like(x, "" if x.dtype == object else 0, shape=())
    return np.where(offsets >= row if upper else offsets <= row, x, blank)
