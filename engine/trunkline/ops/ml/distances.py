"""Distances between the rows of two matrices, as a matrix product."""

from trunkline.graph import Value
from trunkline.ops.builder import Builder
from trunkline.ops.registry import lowering


def squared_distances(b: Builder, rows: Value, others: Value) -> Value:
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
    squared = squared_distances(b, rows, others)
    return b.op("Sqrt", squared) if metric == "euclidean" else squared
