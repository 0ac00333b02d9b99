"""Distances between the rows of two matrices."""

import numpy as np

from trunkline.graph import Node, Type, Value, facts
from trunkline.ops.builder import Builder
from trunkline.ops.limits import check_tensor
from trunkline.ops.registry import INTERNAL, lowering, op

SQUARED_DISTANCES = f"{INTERNAL}.SquaredDistances"


def _distances_type(node: Node) -> Type:
    rows, columns = node.operands
    facts.require_equal(rows.shape[1], columns.shape[0], "the points differ in their number of features")
    return Type(rows.dtype, (rows.shape[0], columns.shape[1]))


@op("SquaredDistances", domain=INTERNAL, shape=_distances_type, axes=lambda node: [(0, None), (None, 1)])
def from_differences(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """From each of `rows` to each of `columns`. Slower than `by_product`, but nothing cancels."""
    total = np.zeros(check_tensor((len(rows), columns.shape[1]), rows.dtype), rows.dtype)
    for ours, theirs in zip(rows.T, columns, strict=True):
        total += np.square(ours[:, None] - theirs)
    return total


def by_product(b: Builder, rows: Value, others: Value) -> Value:
    """Squared distances between two sets of rows, as |a|^2 - 2ab + |b|^2."""
    columns = b.op("Transpose", others, perm=(1, 0))
    cross = b.op("MatMul", rows, b.op("Mul", columns, -2.0))
    total = b.op("Add", cross, b.op("ReduceSum", b.op("Mul", rows, rows), [1]))
    return b.op("Max", b.op("Add", total, b.op("ReduceSum", b.op("Mul", columns, columns), [0])), 0.0)


@lowering("CDist", domain="com.microsoft")
def cdist(b: Builder, rows: Value, others: Value, *, metric: str = "sqeuclidean") -> Value:
    if metric not in ("sqeuclidean", "euclidean"):
        raise ValueError(f"metric {metric!r} is not supported")
    if (rows.rank, others.rank) != (2, 2):
        raise ValueError("both inputs must be matrices")
    squared = by_product(b, rows, others)
    return b.op("Sqrt", squared) if metric == "euclidean" else squared
