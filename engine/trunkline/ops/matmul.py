"""Matrix products."""

import numpy as np

from trunkline.graph import Dim, Node, Type, Value, facts
from trunkline.ops.builder import Builder
from trunkline.ops.limits import check_tensor
from trunkline.ops.registry import AxisMap, lowering, op
from trunkline.ops.rules import common_dtype, widened


def matmul_dims(node: Node) -> tuple[Dim, ...]:
    a, b = node.input(0).shape, node.input(1).shape
    if not (a and b):
        raise ValueError("a scalar cannot be a matrix operand")
    facts.require_equal(a[-1], b[-2] if len(b) > 1 else b[0], "the inner sizes differ")
    return (*facts.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def matmul_axes(node: Node) -> list[AxisMap]:
    a, b = node.input(0).rank, node.input(1).rank
    batch = max(a, b, 2) - 2
    left = (*range(batch - (a - 2), batch), batch, None) if a > 1 else (None,)
    right = (*range(batch - (b - 2), batch), None, batch + (a > 1)) if b > 1 else (None,)
    return [left, right]


def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    check_tensor((*batch, *a.shape[-2:-1], *b.shape[-1:][: b.ndim - 1]), a.dtype)
    if a.ndim > 2 and b.ndim == 2 and a.size:  # one large product instead of many small ones
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


@op("MatMul", shape=lambda node: Type(common_dtype(node.operands), matmul_dims(node)), axes=matmul_axes)
def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return multiply(widened(a), widened(b)).astype(a.dtype, copy=False)


def scaled(b: Builder, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if x.dtype.kind in "iu" and factor != int(factor):
        return b.cast(b.op("Mul", b.cast(x, np.float64), float(factor)), x.dtype)
    return b.op("Mul", x, float(factor))


def transposed_matrix(b: Builder, x: Value, transpose: int) -> Value:
    return b.op("Transpose", x, perm=(*range(x.rank - 2), x.rank - 1, x.rank - 2)) if transpose and x.rank > 1 else x


@lowering("Gemm", since=7)
def gemm(
    b: Builder,
    left: Value,
    right: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if right.rank != 2:
        raise ValueError(f"B must have rank 2, not {right.rank}")
    y = scaled(b, b.op("MatMul", transposed_matrix(b, left, transA), transposed_matrix(b, right, transB)), alpha)
    return b.op("Add", y, scaled(b, bias, beta)) if bias and beta else y


@op(
    "Det",
    since=11,
    shape=lambda node: Type(node.input(0).dtype, node.input(0).shape[:-2]),
    axes=lambda node: [(*range(node.input(0).rank - 2), None, None)],
)
def det(x: np.ndarray) -> np.ndarray:
    return np.linalg.det(widened(x)).astype(x.dtype)
