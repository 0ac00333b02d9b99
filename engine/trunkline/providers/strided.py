"""Tensors as strided views of buffers, with symbolic sizes.

Transposes, slices, broadcasts and most reshapes only make a new view, and a kernel lays out its result as suits it. So
channels-last needs no pass of its own: it is a choice of strides that later kernels follow.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trunkline.graph import Dim
from trunkline.graph.dims import estimate, exact_quotient, product
from trunkline.weights import Weight


@dataclass(eq=False)
class Buffer:
    nbytes: Dim
    weight: Weight | None = None


@dataclass(frozen=True)
class View:
    """Strides and the offset count elements. An axis of size 1 has stride 0."""

    buffer: Buffer
    dtype: np.dtype
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim = 0

    @staticmethod
    def new(dtype: np.dtype, shape: Sequence[Dim], order: Sequence[int] = (), weight: Weight | None = None) -> "View":
        """A whole new buffer. `order` lists the axes from outermost to innermost; the default is row-major."""
        strides: list[Dim] = [0] * len(shape)
        size: Dim = 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], size = 0 if shape[axis] == 1 else size, size * shape[axis]
        return View(Buffer(size * dtype.itemsize, weight), dtype, tuple(shape), tuple(strides))

    @staticmethod
    def of(weight: Weight) -> "View":
        return View.new(weight.dtype, weight.shape, weight=weight)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost. Those that do not move come first."""
        return sorted(range(self.rank), key=lambda axis: -(abs(estimate(self.strides[axis])) or np.inf))

    @property
    def is_row_major(self) -> bool:
        return self.strides == View.new(self.dtype, self.shape).strides

    @property
    def is_whole_buffer(self) -> bool:
        """Whether every element of the buffer appears once, in any order."""
        dense = self.offset == 0 and self.permuted(self.order).is_row_major
        return dense and product(self.shape) * self.dtype.itemsize == self.buffer.nbytes

    def restrided(self, shape: Iterable[Dim], strides: Iterable[Dim], offset: Dim = 0) -> "View":
        shape = tuple(shape)
        strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        return replace(self, shape=shape, strides=strides, offset=self.offset + offset)

    def permuted(self, axes: Sequence[int]) -> "View":
        return self.restrided((self.shape[axis] for axis in axes), (self.strides[axis] for axis in axes))

    def broadcast(self, shape: Sequence[Dim]) -> "View":
        return self.restrided(shape, (0,) * (len(shape) - self.rank) + self.strides)

    def sliced(self, axis: int, start: Dim, length: Dim, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.restrided(shape, strides, start * self.strides[axis])

    def with_axes(self, position: int, sizes: Sequence[Dim]) -> "View":
        """New axes, along which the values repeat."""
        shape, strides = list(self.shape), list(self.strides)
        shape[position:position], strides[position:position] = sizes, [0] * len(sizes)
        return self.restrided(shape, strides)

    def split(self, axis: int, outer: Dim) -> "View":
        """`axis` as two, of which the first has size `outer`."""
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        return self.restrided(shape, (*self.strides[:axis], stride * inner, *self.strides[axis:]))

    def in_pairs(self, axis: int, dtype: np.dtype) -> "View":
        """Each two neighbours along `axis`, which is contiguous, as one element. All other strides must be even."""
        shape = [size // 2 if each == axis else size for each, size in enumerate(self.shape)]
        strides = [1 if each == axis else stride // 2 for each, stride in enumerate(self.strides)]
        return replace(self, dtype=dtype, offset=self.offset // 2).restrided(shape, strides)

    def reshaped(self, shape: Sequence[Dim]) -> "View | None":
        """None if the elements would have to move."""
        runs = [(axis.size, axis.strides[0]) for axis in merged(range(self.rank), [self])]
        strides: list[Dim] = []
        left: Dim | None = 1
        stride: Dim = 0
        for size in reversed(shape):
            if left == 1 and size != 1 and runs:
                left, stride = runs.pop()
            strides.append(stride)
            left, stride = exact_quotient(left, size), stride * size  # type: ignore[arg-type]
            if left is None:
                return self.restrided(shape, View.new(self.dtype, shape).strides) if self.is_row_major else None
        return self.restrided(shape, reversed(strides))

    def over(self, array: np.ndarray) -> np.ndarray:
        """This view, whose sizes must be constants, of an array that holds the buffer's contents."""
        size = self.dtype.itemsize
        strides = [int(stride) * size for stride in self.strides]
        return np.ndarray([int(dim) for dim in self.shape], self.dtype, array, int(self.offset) * size, strides)


class Axis(NamedTuple):
    size: Dim
    strides: tuple[Dim, ...]
    """One for each view."""


def merged(axes: Iterable[int], views: Sequence[View]) -> list[Axis]:
    """The fewest loops that walk `axes`, outermost first, in all of the views, which have one shape."""
    loops: list[Axis] = []
    for axis in axes:
        size, strides = views[0].shape[axis], tuple(view.strides[axis] for view in views)
        if size == 1:
            continue
        if loops and all(outer == inner * size for outer, inner in zip(loops[-1].strides, strides)):
            size = size * loops.pop().size
        loops.append(Axis(size, strides))
    return loops
