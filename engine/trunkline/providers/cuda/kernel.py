"""Builds the source of one kernel in the Triton language.

Constant sizes are written into the source. The others are read from a table in device memory, and programs beyond what
those sizes need leave at once. So one recorded launch serves every smaller shape exactly, and nothing is ever padded.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from trunkline.graph import Dim
from trunkline.providers.strided import Buffer, View, merged

BOOL, I32, I64, F16, F32, F64 = map(np.dtype, ("?", "i4", "i8", "f2", "f4", "f8"))
BF16 = np.dtype(ml_dtypes.bfloat16)
HALVES = (F16, BF16)
ALIGNMENT = 256
"""Of every buffer."""
COUNTERS = Buffer(4096)
"""int32 words that are zero between kernels."""
SCRATCH = Buffer(0)
"""Holds nothing from one kernel to the next."""

_PRELUDE = """\
@jit
def add(a, b):
    return a + b
@jit
def multiply(a, b):
    return a * b
@jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
@jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
@jit
"""


class Target(NamedTuple):
    capability: int
    """80 for sm_80."""
    processors: int
    shared_bytes: int

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start, and read its sizes, while the one before it still runs."""
        return self.capability >= 90


class Source(NamedTuple):
    """All that the compiler needs."""

    text: str
    parameters: tuple[tuple[str, str], ...]
    """The name of each pointer, and of the dtype that it points to."""
    warps: int
    stages: int


class Index(NamedTuple):
    """Positions that count through `axes` of a view in row-major order. Those outside `mask` do not exist."""

    name: str
    axes: Sequence[int]
    mask: str | None = None


def type_name(dtype: np.dtype) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BF16


def working(dtype: np.dtype) -> np.dtype:
    """Half precision is for memory and the matrix units. All other arithmetic is in float32."""
    return F32 if dtype in HALVES else dtype


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def number(value: Any, dtype: np.dtype) -> str:
    literal = repr(float(value)) if is_float(dtype) else repr(int(value))
    return f"tl.full([], {literal if math.isfinite(value) else f'float({literal!r})'}, {type_name(dtype)})"


def all_of(*masks: str | None) -> str | None:
    return " & ".join(filter(None, masks)) or None


class Kernel:
    def __init__(self, name: str, target: Target, programs: Dim, warps: int = 4, stages: int = 1) -> None:
        self.name, self.target, self.programs, self.warps, self.stages = name, target, programs, warps, stages
        self.scratch_bytes: Dim = 0
        self.table: list[Dim] = []
        self._sizes: dict[Dim, str] = {}
        self._pointers: dict[tuple[Buffer, np.dtype], str] = {}
        self._head: list[str] = []
        self._body: list[str] = []
        self._depth = 1
        self.line("program = tl.program_id(0)")
        if not isinstance(programs, int):
            with self.block(f"if program >= {self.size(programs)}"):
                self.line("return")

    @property
    def buffers(self) -> list[Buffer]:
        """The arguments, after the table."""
        return [buffer for buffer, _ in self._pointers]

    @property
    def element_counts(self) -> list[Dim]:
        """Each must fit in the int32 that indexes it."""
        return [buffer.nbytes // dtype.itemsize for buffer, dtype in self._pointers]

    @cached_property
    def source(self) -> Source:
        pointers = ((name, "uint8" if dtype == BOOL else dtype.name) for (_, dtype), name in self._pointers.items())
        parameters = (("table", "int32"), *pointers)
        # Even a program with no work waits, or the next kernel could overtake the one before this.
        handover = ["cuda.gdc_wait()", "cuda.gdc_launch_dependents()"] if self.target.overlaps_launches else []
        header = f"def {self.name}({', '.join(name for name, _ in parameters)}):"
        lines = [header, *(f"    {line}" for line in (*self._head, *handover)), *self._body, ""]
        return Source(_PRELUDE + "\n".join(lines), parameters, self.warps, self.stages)

    def line(self, *statements: str) -> None:
        self._body += ("    " * self._depth + statement for statement in statements)

    def let(self, expression: str) -> str:
        name = f"v{len(self._body)}"
        self.line(f"{name} = {expression}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def size(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim)
        if dim not in self._sizes:
            # The constant factor is left in the source, where it tells the compiler about alignment.
            factor = math.gcd(*dim.terms.values())
            self._sizes[dim] = f"n{len(self.table)}"
            self._head.append(f"{self._sizes[dim]} = tl.load(table + {len(self.table)}) * {factor}")
            self.table.append(dim // factor)
        return self._sizes[dim]

    def pointer(self, view: View) -> str:
        name = self._pointers.setdefault((view.buffer, view.dtype), f"p{len(self._pointers)}")
        return name if view.offset == 0 else f"({name} + {self.size(view.offset)})"

    def span(self, start: str, width: int, total: Dim, axes: Sequence[int], along: int | None = None) -> Index:
        """`width` positions from `start`, a multiple of it, as rows (`along` 0) or columns (1) of a tile."""
        name = self.let(
            f"({start} + tl.arange(0, {width})){'' if along is None else ('[:, None]', '[None, :]')[along]}"
        )
        return Index(name, axes, None if total % width == 0 else self.let(f"{name} < {self.size(total)}"))

    def digits(self, position: str, sizes: Sequence[Dim]) -> list[str]:
        """The row-major coordinates of `position` in a box of `sizes`."""
        found: list[str] = []
        inner: Dim = 1
        for axis, size in reversed(list(enumerate(sizes))):
            digit = position if inner == 1 else f"{position} // {self.size(inner)}"
            found.insert(0, f"({digit} % {self.size(size)})" if axis else f"({digit})")
            inner = inner * size
        return found

    def offset(self, view: View, index: Index) -> str | None:
        """None if the view does not move along the index."""
        loops = merged(index.axes, [view])
        digits = self.digits(index.name, [loop.size for loop in loops])
        steps = [(digit, loop.strides[0]) for digit, loop in zip(digits, loops) if loop.strides[0] != 0]
        return " + ".join(digit if step == 1 else f"{digit} * {self.size(step)}" for digit, step in steps) or None

    def address(self, view: View, indices: Sequence[Index]) -> tuple[str, str | None]:
        """Pointers and their mask, with no extent along an index that the view repeats on."""
        moving = [(offset, index.mask) for index in indices if (offset := self.offset(view, index))]
        total = " + ".join(f"({offset})" for offset, _ in moving)
        return self.pointer(view) + (total and f" + ({total})"), all_of(*(mask for _, mask in moving))

    def load(self, view: View, indices: Sequence[Index], dtype: np.dtype | None = None) -> str:
        return self.load_at(*self.address(view, indices), dtype or working(view.dtype))

    def load_at(self, pointers: str, mask: str | None, dtype: np.dtype) -> str:
        """Zero outside the mask."""
        loaded = f"tl.load({pointers}{f', {mask}, 0' if mask else ''})"
        return self.let(f"{loaded} != 0" if dtype == BOOL else f"tl.cast({loaded}, {type_name(dtype)})")

    def tile(self, view: View, indices: Sequence[Index], dtype: np.dtype) -> str:
        """An operand for the matrix units: of full extent, and zero outside every mask."""
        return self.load_at(*self._whole(view, indices), dtype)

    def store(self, view: View, indices: Sequence[Index], value: str) -> None:
        pointers, mask = self._whole(view, indices)
        stored = "tl.uint8" if view.dtype == BOOL else type_name(view.dtype)
        self.line(f"tl.store({pointers}, tl.cast({value}, {stored}), {mask})")

    def _whole(self, view: View, indices: Sequence[Index]) -> tuple[str, str | None]:
        offsets = " + ".join(f"({self.offset(view, index) or f'{index.name} * 0'})" for index in indices)
        return f"{self.pointer(view)} + ({offsets})", all_of(*(index.mask for index in indices))
