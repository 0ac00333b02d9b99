"""Softmax and its relatives."""

import numpy as np

from trunkline.graph import Node, Type, Value
from trunkline.ops.builder import Builder
from trunkline.ops.registry import AxisMap, lowering, op
from trunkline.ops.rules import normal_axis, widened


def _row_type(node: Node) -> Type:
    x = node.input(0)
    normal_axis(node.attrs["axis"], x.rank)
    return Type(x.dtype, x.shape)


def _row_axes(node: Node) -> list[AxisMap]:
    rank = node.input(0).rank
    return [tuple(None if axis == node.attrs["axis"] % rank else axis for axis in range(rank))]


def _below_peak(x: np.ndarray, axis: int) -> np.ndarray:
    wide = widened(x)
    return wide - wide.max(axis, keepdims=True) if x.size else wide.copy()


@op("Softmax", since=13, shape=_row_type, axes=_row_axes)
def softmax(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    y = _below_peak(x, axis)
    np.exp(y, out=y)
    y /= y.sum(axis, keepdims=True)
    return y.astype(x.dtype, copy=False)


@op("LogSoftmax", since=13, shape=_row_type, axes=_row_axes)
def log_softmax(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    y = _below_peak(x, axis)
    peaks = y == 0
    # Summing all but one peak keeps the digits of a log-probability near zero.
    others = np.where(peaks, 0, np.exp(y)).sum(axis, keepdims=True) + (peaks.sum(axis, y.dtype, keepdims=True) - 1)
    y -= np.log1p(others)
    return y.astype(x.dtype, copy=False)


@op("Hardmax", since=13, shape=_row_type, axes=_row_axes)
def hardmax(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, widened(x).argmax(axis, keepdims=True), 1, axis)
    return y


def over_trailing_axes(b: Builder, name: str, x: Value, axis: int) -> Value:
    """Applies `name` to all axes from `axis` on, as if they were one."""
    axis = normal_axis(axis, x.rank)
    if all(dim == 1 for dim in x.shape[axis + 1 :]):
        return b.op(name, x, axis=axis)
    return b.op("Reshape", b.op(name, b.op("Flatten", x, axis=axis), axis=1), b.op("Shape", x), allowzero=1)


def _before_opset_13(name: str) -> None:
    @lowering(name, until=12)
    def old(b: Builder, x: Value, *, axis: int = 1) -> Value:
        return over_trailing_axes(b, name, x, axis)


for _name in ("Softmax", "LogSoftmax", "Hardmax"):
    _before_opset_13(_name)
