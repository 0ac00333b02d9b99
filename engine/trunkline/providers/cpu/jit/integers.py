"""The widening multiply-adds of small integers. Each function works on one register."""

import numpy as np

from trunkline.providers.cpu.jit.target import Target
from trunkline.providers.cpu.jit.values import F32, I32, U8, Val, llvm_type

I8, I16 = np.dtype(np.int8), np.dtype(np.int16)


def has_quad_sums(target: Target) -> bool:
    return target.has("dotprod") or target.has("avx512vnni") or (target.has("avxvnni") and target.lanes == 8)


def has_byte_pair_sums(target: Target) -> bool:
    return target.has("avx2")


def quad_sums_shift(target: Target) -> int:
    """What `add_quad_sums` takes off each unsigned byte, since ARM multiplies only bytes of one signedness."""
    return 0 if target.is_x86 else 128


def add_quad_sums(target: Target, total: Val, unsigned: Val, signed: Val) -> Val:
    """Each int32 lane gains the sum of four products of bytes."""
    if target.is_x86:
        return _call(f"x86.avx512.vpdpbusd.{32 * target.lanes}", I32, total, unsigned.bits_as(U8), signed.bits_as(I8))
    return _call("aarch64.neon.sdot.v4i32.v16i8", I32, total, unsigned.bits_as(I8) ^ -128, signed.bits_as(I8))


def byte_pair_sums(target: Target, unsigned: Val, signed: Val) -> Val:
    """Each int16 lane is the sum of two products of bytes, saturated."""
    name = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}[target.lanes]
    return _call(name, I16, unsigned.bits_as(U8), signed.bits_as(I8))


def pair_sums(target: Target, a: Val, b: Val) -> Val:
    """Each int32 lane is the sum of two products of int16."""
    if target.is_x86:
        name = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[target.lanes]
        return _call(name, I32, a, b.splat(a.lanes))
    products = a.to(I32) * b.to(I32)
    return products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))


def has_byte_shuffles(target: Target) -> bool:
    return target.has("avx2")


def shuffled_bytes(row: Val, places: Val) -> Val:
    """For each of 32 signed bytes, what its low four bits pick from the 16 of `row`; or 0, if it is negative."""
    return _call("x86.avx2.pshuf.b", U8, row.shuffle([*range(16)] * 2), places)


def nearest_integer(target: Target, x: Val) -> Val:
    """As int32, with ties to even, for any number of lanes. x86 does it in one instruction, which LLVM overlooks."""
    if not target.is_x86 or x.dtype != F32:
        return x.apply("roundeven").to(I32)
    name = "lrint.i32.f32" if x.lanes == 1 else f"lrint.v{x.lanes}i32.v{x.lanes}f32"
    return _call(name, I32, x)


def opaque(value: Val) -> Val:
    """Costs nothing, and stops LLVM from rearranging: it would turn a chain of additions into a tree, and spill."""
    return value.bits_as(F32).apply("arithmetic.fence").bits_as(value.dtype)


def _call(name: str, dtype: np.dtype, *operands: Val) -> Val:
    first = operands[0]
    lanes = first.lanes * first.dtype.itemsize // dtype.itemsize
    return Val(
        first.out, dtype, lanes, first.out.intrinsic(f"llvm.{name}", llvm_type(dtype, lanes), *map(str, operands))
    )
