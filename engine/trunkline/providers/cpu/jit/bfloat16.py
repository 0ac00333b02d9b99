"""bfloat16, which is the high half of a float32. It is held as uint16, or two to a uint32."""

import numpy as np

from trunkline.providers.cpu.jit.target import Target
from trunkline.providers.cpu.jit.values import F32, Val, joined, llvm_type

BITS, PAIRS = np.dtype(np.uint16), np.dtype(np.uint32)


def has_pair_sums(target: Target) -> bool:
    return target.has("bf16") or (target.has("avx512bf16") and target.lanes == 16)


def rounded(x: Val) -> Val:
    """To the nearest, with ties to even."""
    word = x.bits_as(PAIRS)
    return (x.differs(x).select(0x7FC00000, word + 0x7FFF + (word >> 16 & 1)) >> 16).to(BITS)


def unpaired(pairs: Val) -> Val:
    """As float32: every low half, then every high half. That takes no shuffle."""
    return joined([pairs << 16, pairs & 0xFFFF0000]).bits_as(F32)


def add_pair_sums(target: Target, total: Val, a: Val, b: Val) -> Val:
    """Each float32 lane gains the sum of two products."""
    f, lanes = total.out, target.lanes
    name = "llvm.x86.avx512bf16.dpbf16ps.512" if target.is_x86 else "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    halves, sums = f"<{2 * lanes} x bfloat>", []
    for part, *factors in zip(total.pieces(lanes), a.splat(total.lanes).pieces(lanes), b.pieces(lanes)):
        operands = (f"{halves} {f.assign(f'bitcast {factor} to {halves}')}" for factor in factors)
        sums.append(Val(f, F32, lanes, f.intrinsic(name, llvm_type(F32, lanes), str(part), *operands)))
    return joined(sums)
