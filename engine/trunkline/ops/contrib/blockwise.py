"""Weights of a few bits each, with a scale for every block of them."""

import numpy as np

from trunkline.graph import Node, Type, Value
from trunkline.graph.dims import ceil_div
from trunkline.ops.builder import Builder
from trunkline.ops.contrib import contrib
from trunkline.ops.contrib.fused import plus
from trunkline.ops.registry import INTERNAL, op
from trunkline.ops.rules import all_but, normal_axis


def _unpacked_type(node: Node) -> Type:
    x = node.input(0)
    return Type(x.dtype, (*x.shape[:-1], x.shape[-1] * (8 // node.attrs["bits"])))


@op(
    "UnpackBits",
    domain=INTERNAL,
    shape=_unpacked_type,
    axes=lambda node: [all_but(node.input(0).rank, node.input(0).rank - 1)],
)
def unpack_bits(x: np.ndarray, *, bits: int) -> np.ndarray:
    """Each byte becomes its fields, lowest first."""
    fields = (x[..., None] >> np.arange(0, 8, bits, dtype=np.uint8, like=x)) & (2**bits - 1)
    return fields.reshape(*x.shape[:-1], x.shape[-1] * (8 // bits))


def _unpacked(b: Builder, x: Value, bits: int, count: int | None = None) -> Value:
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, not {bits}")
    y = x if bits == 8 else b.op("UnpackBits", x, domain=INTERNAL, bits=bits)
    return y if count in (None, y.shape[-1]) else b.op("Slice", y, [0], np.array([count]), [-1])


def _midpoints(b: Builder, scales: Value, bits: int) -> Value:
    middle = np.uint8(2 ** (bits - 1))
    if scales.weight:  # folding would refuse to make so much from one number
        return b.constant(np.full(scales.weight.shape, middle))
    return b.op("Expand", middle, b.op("Shape", scales))


@contrib("MatMulNBits")
def matmul_n_bits(
    b: Builder,
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    blocks_of_rows: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` permits less precision; full precision satisfies every level."""
    if weight_prepacked:
        raise ValueError("the weights are in a layout private to ONNX Runtime's CUDA kernels")
    levels, scales = _unpacked(b, b.op("Reshape", packed, [N, -1]), bits, K), b.op("Reshape", scales, [N, -1])
    zero_points = b.op("Reshape", zero_points, [N, -1]) if zero_points else None
    if zero_points and zero_points.dtype == np.uint8:
        zero_points = _unpacked(b, zero_points, bits, int(ceil_div(K, block_size)))
    zero_points = zero_points or _midpoints(b, scales, bits)
    if zero_points.dtype == np.uint8 and not blocks_of_rows:
        w = b.op("DequantizeLinear", levels, scales, zero_points, axis=1, block_size=block_size)
    else:
        blocks = blocks_of_rows or b.constant(np.arange(K) // block_size)
        zero, scale = (b.op("Gather", b.cast(part, x.dtype), blocks, axis=1) for part in (zero_points, scales))
        w = b.op("Mul", b.op("Sub", b.cast(levels, x.dtype), zero), scale)
    return plus(b, b.op("MatMul", x, b.op("Transpose", w, perm=(1, 0))), bias)


@contrib("GatherBlockQuantized")
def gather_block_quantized(
    b: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    gather_axis, axis = normal_axis(gather_axis, data.rank), normal_axis(quantize_axis, data.rank)

    def rows(table: Value) -> Value:
        return b.op("Gather", table, indices, axis=gather_axis)

    def dequantized(data: Value, scales: Value, zero_points: Value | None, axis: int) -> Value:
        if data.dtype == np.uint8:
            data, blocks = _unpacked(b, data, bits), int(scales.shape[-1])
            zero_points = _unpacked(b, zero_points, bits, blocks) if zero_points else _midpoints(b, scales, bits)
        return b.op("DequantizeLinear", data, scales, zero_points, axis=axis, block_size=block_size)

    if axis == gather_axis:
        return rows(dequantized(data, scales, zero_points, axis))
    moved = axis + (indices.rank - 1) * (axis > gather_axis)
    return dequantized(rows(data), rows(scales), zero_points and rows(zero_points), moved)
