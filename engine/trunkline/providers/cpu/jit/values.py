"""Scalars, vectors and pointers whose operators emit LLVM instructions."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol, TypeAlias

import numpy as np

BOOL, U8, I32, I64, F32, F64 = map(np.dtype, (bool, np.uint8, np.int32, np.int64, np.float32, np.float64))

_LINE_BYTES = 64
_MOST_PREFETCHES = 64
"""Each is written out, and the processor follows a longer run by itself."""
_FLOATS = {2: "half", 4: "float", 8: "double"}


class Emitter(Protocol):
    def assign(self, instruction: str) -> str: ...
    def emit(self, instruction: str) -> None: ...
    def intrinsic(self, name: str, returns: str, *arguments: str) -> str: ...


@cache
def llvm_type(dtype: np.dtype, lanes: int = 1) -> str:
    element = "i1" if dtype == BOOL else _FLOATS[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(out: Emitter, number: Any, dtype: np.dtype, lanes: int = 1) -> Val:
    if dtype.kind == "f":
        text = "0x" + struct.pack(">d", float(dtype.type(number))).hex().upper()
    else:
        text = str(bool(number)).lower() if dtype == BOOL else str(int(number))
    return Val(out, dtype, lanes, text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})", number)


class Val:
    """A scalar (`lanes` is 1) or a vector of any length; LLVM splits or widens it to fit the registers.

    A scalar that meets a vector is repeated. Division and `%` of integers truncate, and are undefined for 0.
    """

    __slots__ = ("dtype", "known", "lanes", "out", "ref")

    def __init__(self, out: Emitter, dtype: np.dtype, lanes: int, ref: str, known: Any = None) -> None:
        self.out, self.dtype, self.lanes, self.ref = out, dtype, lanes, ref
        self.known = known
        """The number, if this is a literal."""

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth yet: use `when` or `select`")

    def like(self, other: Scalar) -> Val:
        return other if isinstance(other, Val) else literal(self.out, other, self.dtype)

    def _new(self, instruction: str, dtype: np.dtype | None = None, lanes: int = 0) -> Val:
        return Val(self.out, self.dtype if dtype is None else dtype, lanes or self.lanes, self.out.assign(instruction))

    def _pair(self, other: Scalar) -> tuple[Val, Val]:
        other = self.like(other)
        assert other.dtype == self.dtype, f"{self.dtype} meets {other.dtype}"
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    def _binary(
        self, other: Scalar, floating: str, signed: str, unsigned: str = "", dtype: np.dtype | None = None
    ) -> Val:
        a, b = self._pair(other)
        name = floating if a.dtype.kind == "f" else signed if a.dtype.kind == "i" else unsigned or signed
        return a._new(f"{name} {a}, {b.ref}", dtype)

    def __add__(self, other: Scalar) -> Val:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Scalar) -> Val:
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: Scalar) -> Val:
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: Scalar) -> Val:
        return self._binary(other, "fdiv", "sdiv", "udiv")

    def __mod__(self, other: Scalar) -> Val:
        return self._binary(other, "frem", "srem", "urem")

    def __and__(self, other: Scalar) -> Val:
        return self._binary(other, "", "and")

    def __or__(self, other: Scalar) -> Val:
        return self._binary(other, "", "or")

    def __xor__(self, other: Scalar) -> Val:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Scalar) -> Val:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Scalar) -> Val:
        return self._binary(other, "", "ashr", "lshr")

    def __lt__(self, other: Scalar) -> Val:
        return self._binary(other, "fcmp olt", "icmp slt", "icmp ult", BOOL)

    def __le__(self, other: Scalar) -> Val:
        return self._binary(other, "fcmp ole", "icmp sle", "icmp ule", BOOL)

    def __gt__(self, other: Scalar) -> Val:
        return self.like(other) < self

    def __ge__(self, other: Scalar) -> Val:
        return self.like(other) <= self

    def equals(self, other: Scalar) -> Val:
        return self._binary(other, "fcmp oeq", "icmp eq", dtype=BOOL)

    def differs(self, other: Scalar) -> Val:
        return self._binary(other, "fcmp une", "icmp ne", dtype=BOOL)

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def __rsub__(self, other: Scalar) -> Val:
        return self.like(other) - self

    def __rtruediv__(self, other: Scalar) -> Val:
        return self.like(other) / self

    def __neg__(self) -> Val:
        return self._new(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __abs__(self) -> Val:
        return self.apply("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def select(self, if_true: Scalar, if_false: Scalar) -> Val:
        typed = next((value for value in (if_true, if_false) if isinstance(value, Val)), literal(self.out, 0, I64))
        a, b = typed.like(if_true)._pair(if_false)
        a, b = a.splat(max(a.lanes, self.lanes)), b.splat(max(a.lanes, self.lanes))
        return a._new(f"select {self}, {a}, {b}")

    def at_least(self, floor: Scalar) -> Val:
        """One instruction. A NaN stays, and a NaN `floor` is ignored."""
        return (self < floor).select(floor, self)

    def at_most(self, ceiling: Scalar) -> Val:
        return (self > ceiling).select(ceiling, self)

    def apply(self, intrinsic: str, *others: Scalar) -> Val:
        """An LLVM intrinsic whose operands and result have one type: `sqrt`, `floor`, `fmuladd`..."""
        operands = [self, *map(self.like, others)]
        lanes = max(operand.lanes for operand in operands)
        name, type = f"llvm.{intrinsic}.{_suffix(self.dtype, lanes)}", llvm_type(self.dtype, lanes)
        return Val(
            self.out, self.dtype, lanes, self.out.intrinsic(name, type, *(str(v.splat(lanes)) for v in operands))
        )

    def fma(self, factor: Scalar, addend: Scalar) -> Val:
        return self.apply("fmuladd", factor, addend) if self.dtype.kind == "f" else self * factor + addend

    def to(self, dtype: np.dtype) -> Val:
        """Converts the value. A float outside an integer's range gives some integer, as in C on x86."""
        source = self.dtype
        if dtype == source:
            return self
        if dtype == BOOL:
            return self.differs(0)
        if source.kind == "f" and dtype.kind != "f" and dtype.itemsize < 8 and dtype != I32:
            return self.to(I64 if dtype.itemsize == 4 else I32).to(dtype)
        if source.kind == "f":
            name = (
                ("fpext" if dtype.itemsize > source.itemsize else "fptrunc")
                if dtype.kind == "f"
                else f"fpto{_sign(dtype)}i"
            )
        elif dtype.kind == "f":
            name = f"{_sign(source)}itofp"
        elif source == BOOL or dtype.itemsize > source.itemsize:
            name = "sext" if source.kind == "i" else "zext"
        else:
            name = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
        result = self._new(f"{name} {self} to {llvm_type(dtype, self.lanes)}", dtype)
        return result._new(f"freeze {result}") if name.startswith("fpto") else result

    def bits_as(self, dtype: np.dtype) -> Val:
        """The same bytes as another type, and so perhaps as another number of lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self._new(f"bitcast {self} to {llvm_type(dtype, lanes)}", dtype, lanes)

    def splat(self, lanes: int) -> Val:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"{self.lanes} lanes meet {lanes}"
        if self.known is not None:
            return literal(self.out, self.known, self.dtype, lanes)
        type = llvm_type(self.dtype, lanes)
        first = self.out.assign(f"insertelement {type} poison, {self}, i32 0")
        return self._new(f"shufflevector {type} {first}, {type} poison, <{lanes} x i32> zeroinitializer", lanes=lanes)

    def lane(self, index: int) -> Val:
        return self if self.lanes == 1 else self._new(f"extractelement {self}, i32 {index}", lanes=1)

    def shuffle(self, indices: Sequence[int], second: Val | None = None) -> Val:
        """Picks lanes of this vector, which `second` continues."""
        if list(indices) == list(range(self.lanes)):
            return self
        if len(indices) == 1 and second is None:
            return self.lane(indices[0])
        picks, other = (
            ", ".join(f"i32 {index}" for index in indices),
            f"{self.type} poison" if second is None else second,
        )
        return self._new(f"shufflevector {self}, {other}, <{len(indices)} x i32> <{picks}>", lanes=len(indices))

    def pieces(self, lanes: int) -> list[Val]:
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def any(self) -> Val:
        if self.lanes == 1:
            return self
        return Val(self.out, BOOL, 1, self.out.intrinsic(f"llvm.vector.reduce.or.v{self.lanes}i1", "i1", str(self)))

    def bitmask(self) -> Val:
        """A vector of booleans as an integer, lane 0 in the lowest bit."""
        packed = self.out.assign(f"bitcast {self} to i{self.lanes}")
        return Val(
            self.out, I64, 1, packed if self.lanes == 64 else self.out.assign(f"zext i{self.lanes} {packed} to i64")
        )


Scalar: TypeAlias = Val | int | float
"""A Python number takes the type of the value that it meets."""


def vector_of(scalars: Sequence[Val]) -> Val:
    first = scalars[0]
    if len(scalars) == 1:
        return first
    result = Val(first.out, first.dtype, len(scalars), "poison")
    for index, scalar in enumerate(scalars):
        result = result._new(f"insertelement {result}, {scalar}, i32 {index}")
    return result


def joined(parts: Sequence[Val]) -> Val:
    """Vectors of one length, or scalars, end to end."""
    whole, *rest = parts
    if whole.lanes == 1:
        return vector_of(parts)
    for part in rest:
        as_long = part.shuffle([lane % part.lanes for lane in range(whole.lanes)])
        whole = whole.shuffle(range(whole.lanes + part.lanes), as_long)
    return whole


class Pointer:
    """The address of elements of `dtype`, which need not be aligned. Offsets count elements."""

    __slots__ = ("dtype", "out", "ref")

    def __init__(self, out: Emitter, dtype: np.dtype, ref: str) -> None:
        self.out, self.dtype, self.ref = out, dtype, ref

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    @property
    def _stored(self) -> np.dtype:
        return U8 if self.dtype == BOOL else self.dtype

    def __add__(self, offset: Scalar) -> Pointer:
        if not isinstance(offset, Val) and offset == 0:
            return self
        index = offset if isinstance(offset, Val) else f"i64 {offset}"
        return Pointer(
            self.out, self.dtype, self.out.assign(f"getelementptr {llvm_type(self._stored)}, {self}, {index}")
        )

    def __getitem__(self, offset: Scalar) -> Val:
        return (self + offset).load()

    def __setitem__(self, offset: Scalar, value: Scalar) -> None:
        (self + offset).store(value)

    def as_type(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.out, dtype, self.ref)

    def address(self) -> Val:
        return Val(self.out, I64, 1, self.out.assign(f"ptrtoint {self} to i64"))

    def load(self, lanes: int = 1, stride: Val | int = 1) -> Val:
        """With stride 0, the one scalar that stands for every lane."""
        if isinstance(stride, int) and stride == 0:
            lanes = 1
        if lanes > 1 and isinstance(stride, int) and stride == 2:  # two loads that overlap, so as to end at the last
            picks = [lane + (lane >= lanes) for lane in range(0, 2 * lanes, 2)]
            return self.load(lanes).shuffle(picks, (self + (lanes - 1)).load(lanes))
        if lanes > 1 and (isinstance(stride, Val) or stride != 1):
            return vector_of([self[stride * lane] for lane in range(lanes)])
        loaded = self.out.assign(f"load {llvm_type(self._stored, lanes)}, {self}, align 1")
        return Val(self.out, self._stored, lanes, loaded).to(self.dtype)

    def store(self, value: Scalar, stride: Val | int = 1) -> None:
        value = value if isinstance(value, Val) else literal(self.out, value, self.dtype)
        assert value.dtype == self.dtype, f"{value.dtype} stored as {self.dtype}"
        if value.lanes > 1 and (isinstance(stride, Val) or stride != 1):
            for lane in range(value.lanes):
                self[stride * lane] = value.lane(lane)
        else:
            self.out.emit(f"store {value.to(self._stored)}, {self}, align 1")

    def gather(self, offsets: Val) -> Val:
        """LLVM picks the instruction or single loads, whichever is quicker on the target."""
        lanes, stored = offsets.lanes, self._stored
        if lanes == 1:
            return self[offsets]
        type, name = llvm_type(stored, lanes), f"llvm.masked.gather.{_suffix(stored, lanes)}.v{lanes}p0"
        arguments = (
            f"<{lanes} x ptr> {(self + offsets).ref}",
            "i32 1",
            f"<{lanes} x i1> splat (i1 true)",
            f"{type} poison",
        )
        return Val(self.out, stored, lanes, self.out.intrinsic(name, type, *arguments)).to(self.dtype)

    def prefetch(self, *, nearest_cache: bool = True, to_write: bool = False) -> None:
        """Never faults, wherever it points. `to_write` also takes the line from other cores, as a store must."""
        hints = int(to_write), 3 if nearest_cache else 2, 1
        self.out.intrinsic("llvm.prefetch.p0", "void", str(self), *(f"i32 {hint}" for hint in hints))

    def prefetch_all(self, length: Any, *, to_write: bool = False) -> None:
        """The lines of `length` elements, or the first one if `length` is not a number."""
        starts = range(0, length if isinstance(length, int) else 1, _LINE_BYTES // self.dtype.itemsize)
        for start in starts[:_MOST_PREFETCHES]:
            (self + start).prefetch(to_write=to_write)

    def atomic_load(self) -> Val:
        return Val(self.out, I64, 1, self.out.assign(f"load atomic i64, {self} seq_cst, align 8"))

    def atomic(self, operation: str, operand: Scalar) -> Val:
        """`add`, `and`, `or` or `xchg`, sequentially consistent. Returns the old value."""
        value = operand if isinstance(operand, Val) else f"i64 {operand}"
        return Val(self.out, I64, 1, self.out.assign(f"atomicrmw {operation} {self}, {value} seq_cst"))

    def compare_and_swap(self, expected: Val, desired: Val) -> Val:
        outcome = self.out.assign(f"cmpxchg {self}, {expected}, {desired} seq_cst seq_cst")
        return Val(self.out, BOOL, 1, self.out.assign(f"extractvalue {{ i64, i1 }} {outcome}, 1"))


def _sign(dtype: np.dtype) -> str:
    return "s" if dtype.kind == "i" else "u"


def _suffix(dtype: np.dtype, lanes: int) -> str:
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else llvm_type(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"
