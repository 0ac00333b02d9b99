"""Moves square blocks of pixels between the channel axis and the spatial axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node, Type, facts
from trunkline.graph.facts import ShapeError
from trunkline.ops.registry import AxisMap, op

Array = np.ndarray


def _divided(size: Dim, parts: int) -> Dim:
    facts.require_equal(size // parts * parts, size, f"size {size} is not a multiple of {parts}")
    return size // parts


def _check(shape: Sequence[Dim], blocksize: int, mode: str) -> None:
    if len(shape) != 4 or blocksize < 1 or mode not in ("DCR", "CRD"):
        raise ShapeError("the input must have 4 axes, blocksize must be positive, and mode must be DCR or CRD")


def _spread(shape: Sequence[Dim], blocksize: int, mode: str) -> tuple[Any, ...]:
    _check(shape, blocksize, mode)
    return shape[0], _divided(shape[1], blocksize**2), shape[2] * blocksize, shape[3] * blocksize


def _stacked(shape: Sequence[Dim], blocksize: int, mode: str) -> tuple[Any, ...]:
    _check(shape, blocksize, mode)
    return shape[0], shape[1] * blocksize**2, _divided(shape[2], blocksize), _divided(shape[3], blocksize)


def _batch_only(node: Node) -> list[AxisMap]:
    return [(0, None, None, None)]


@op("DepthToSpace", shape=lambda n: Type(n.input(0).dtype, _spread(n.input(0).shape, **n.attrs)), axes=_batch_only)
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, *_ = shape = _spread(x.shape, blocksize, mode)
    if mode == "DCR":
        return x.reshape(batch, blocksize, blocksize, channels, *x.shape[2:]).transpose(0, 3, 4, 1, 5, 2).reshape(shape)
    return x.reshape(batch, channels, blocksize, blocksize, *x.shape[2:]).transpose(0, 1, 4, 2, 5, 3).reshape(shape)


@op("SpaceToDepth", shape=lambda n: Type(n.input(0).dtype, _stacked(n.input(0).shape, **n.attrs)), axes=_batch_only)
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    *_, height, width = shape = _stacked(x.shape, blocksize, mode)
    blocks = x.reshape(*x.shape[:2], height, blocksize, width, blocksize)
    return blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).reshape(shape)
