"""One function being written: its variables, control flow and calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np

from trunkline.providers.cpu.jit.target import Target
from trunkline.providers.cpu.jit.values import I64, U8, Pointer, Scalar, Val, joined, literal, llvm_type

NAME = "@NAME"
"""Stands for the function's symbol, which is a hash of its text."""


class Variable:
    """A value that can be assigned again. LLVM keeps it in a register."""

    def __init__(self, function: "Function", initial: Val) -> None:
        self._function, self._dtype, self._lanes = function, initial.dtype, initial.lanes
        # LLVM carries a vector round a loop one element at a time unless its length is a power of two.
        self._piece = piece if (piece := self._lanes & -self._lanes) >= 4 else self._lanes
        self._cells = [function.stack(llvm_type(self._dtype, self._piece)) for _ in range(self._lanes // self._piece)]
        self.value = initial

    @property
    def value(self) -> Val:
        f, type = self._function, llvm_type(self._dtype, self._piece)
        return joined([Val(f, self._dtype, self._piece, f.assign(f"load {type}, ptr {cell}")) for cell in self._cells])

    @value.setter
    def value(self, new: Scalar) -> None:
        new = self._function.const(new, self._dtype)
        assert new.dtype == self._dtype, f"{new.dtype} assigned to {self._dtype}"
        new = new.splat(self._lanes)
        for piece, cell in zip(new.pieces(self._piece), self._cells):
            self._function.emit(f"store {piece}, ptr {cell}")


class Function:
    """Takes `parameters` 64-bit integers, which may be addresses, and returns one: 0 unless `leave` says otherwise.

    A value is only valid inside the block that made it; a `Variable` carries one out.
    """

    def __init__(self, target: Target, parameters: int) -> None:
        self.target = target
        self.parameters = [Val(self, I64, 1, f"%p{position}") for position in range(parameters)]
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = count()

    def text(self) -> str:
        # Without these, LLVM splits 512-bit vectors on processors that it thinks prefer 256.
        bits = 32 * self.target.lanes
        attributes = f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        header = f"define i64 {NAME}({', '.join(map(str, self.parameters))}) {attributes} {{"
        return "\n".join([header, *self._entry, *self._body, "ret i64 0", "}", *self._declarations.values()])

    def emit(self, instruction: str) -> None:
        self._body.append(instruction)

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._body.append(f"{name} = {instruction}")
        return name

    def intrinsic(self, name: str, returns: str, *arguments: str) -> str:
        """Each argument is a type and a value, as `str(value)` gives them."""
        if name not in self._declarations:
            types = (text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in arguments)
            self._declarations[name] = f"declare {returns} @{name}({', '.join(types)})"
        call = f"call {returns} @{name}({', '.join(arguments)})"
        if returns != "void":
            return self.assign(call)
        self.emit(call)
        return ""

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is emitted here runs first, and so is valid everywhere."""
        body, self._body = self._body, self._entry
        yield
        self._body = body

    def stack(self, type: str) -> str:
        with self.at_entry():
            return self.assign(f"alloca {type}, align 64")

    def array(self, dtype: np.dtype, length: int) -> Pointer:
        return Pointer(self, dtype, self.stack(f"[{length * dtype.itemsize} x i8]"))

    def const(self, number: Any, dtype: np.dtype = I64, lanes: int = 1) -> Val:
        """A `Val` passes through."""
        return number if isinstance(number, Val) else literal(self, number, dtype, lanes)

    def variable(self, initial: Scalar, dtype: np.dtype = I64, lanes: int = 1) -> Variable:
        return Variable(self, self.const(initial, dtype, lanes))

    def at(self, address: Val, dtype: np.dtype = U8) -> Pointer:
        return Pointer(self, dtype, self.assign(f"inttoptr {address} to ptr"))

    def call(self, address: Val, *arguments: Scalar | Pointer) -> Val:
        words = (each.address() if isinstance(each, Pointer) else self.const(each) for each in arguments)
        return Val(self, I64, 1, self.assign(f"call i64 {self.at(address).ref}({', '.join(map(str, words))})"))

    def leave(self, result: Scalar = 0) -> None:
        self.emit(f"ret {self.const(result)}")
        self.emit(f"{self._label()}:")

    def in_order(self) -> None:
        """No load or store moves past this point, so LLVM holds no more values than there are registers."""
        self.emit('fence syncscope("singlethread") seq_cst')

    def relax(self) -> None:
        """Tells the processor that this loop only waits."""
        if self.target.is_x86:
            self.intrinsic("llvm.x86.sse2.pause", "void")
        else:
            self.intrinsic("llvm.aarch64.isb", "void", "i32 15")

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        then, after = self._label(), self._label()
        self.emit(f"br {condition}, label %{then}, label %{after}\n{then}:")
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def while_(self, condition: Callable[[], Val]) -> Iterator[None]:
        test, body, after = self._label(), self._label(), self._label()
        self.emit(f"br label %{test}\n{test}:")
        self.emit(f"br {condition()}, label %{body}, label %{after}\n{body}:")
        yield
        self.emit(f"br label %{test}\n{after}:")

    @contextmanager
    def loop(self, start: Scalar, stop: Scalar, step: Scalar = 1) -> Iterator[Val]:
        counter = self.variable(start)
        with self.while_(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def unravel(self, position: Val, sizes: Sequence[Scalar]) -> list[Val]:
        """The row-major coordinates of `position` in a grid."""
        coordinates = []
        for size in reversed(sizes[1:]):
            quotient = position // size
            coordinates.append(position - quotient * size)
            position = quotient
        return [position, *reversed(coordinates)][: len(sizes)]

    @contextmanager
    def grid(self, start: Scalar, stop: Scalar, sizes: Sequence[Scalar]) -> Iterator[tuple[Val, list[Val]]]:
        """Loops over positions, giving each with its coordinates. It counts like an odometer: division is slow."""
        wheels = [self.variable(coordinate) for coordinate in self.unravel(self.const(start), sizes)]
        with self.loop(start, stop) as position:
            coordinates = [wheel.value for wheel in wheels]
            yield position, coordinates
            carry = self.const(1)
            for axis in reversed(range(len(sizes))):
                turned = coordinates[axis] + carry
                wrapped = turned.equals(sizes[axis])
                wheels[axis].value, carry = wrapped.select(0, turned) if axis else turned, wrapped.to(I64)

    def dot(self, coordinates: Sequence[Val], strides: Sequence[Scalar]) -> Val:
        terms = (
            index * stride
            for index, stride in zip(coordinates, strides, strict=True)
            if isinstance(stride, Val) or stride
        )
        return sum(terms, self.const(0))

    def _label(self) -> str:
        return f"b{next(self._numbers)}"
