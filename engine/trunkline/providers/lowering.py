"""Turns a part of a graph into views and kernels. What is here holds for any device that can run a fused expression."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from trunkline.analysis.axes import RESHAPES
from trunkline.graph import Dim, Graph, Node, Unknown, Value
from trunkline.ops.reshaping import permutation
from trunkline.ops.slicing import slice_ranges
from trunkline.ops.windows import window_of
from trunkline.passes.fusion import Group
from trunkline.providers.strided import Buffer, View
from trunkline.providers.terms import Term, expression


class Frame(NamedTuple):
    """Margins around a tensor, and the order of its axes in memory."""

    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    order: tuple[int, ...]

    def around(self, dtype: np.dtype, shape: Sequence[Dim]) -> View:
        return View.new(dtype, [b + size + a for b, size, a in zip(self.before, shape, self.after)], self.order)


class Lowering(ABC):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.views: dict[Value, View] = {value: View.new(value.dtype, value.shape) for value in graph.inputs}
        self.input_buffers = [view.buffer for view in self.views.values()]
        self.wanted_frames: dict[Value, Frame] = {}
        self.framed: dict[tuple[View, Frame], View] = {}
        self._copies: dict[tuple[View, tuple[int, ...]], View] = {}

    @abstractmethod
    def compute(self, result: Term, out: View, reduced: Collection[int] = ()) -> None:
        """Adds a kernel that stores `result`. All views have one shape; `out` repeats along axes that it lacks."""

    def view(self, value: Value) -> View:
        return View.of(value.weight) if value.weight else self.views[value]

    def new(self, value: Value, order: Sequence[int] = ()) -> View:
        """Room for `value`, with its axes in `order` from outermost to innermost."""
        self.views[value] = View.new(value.dtype, value.shape, order)
        return self.views[value]

    def order_like(self, value: Value, source: View) -> Sequence[int]:
        """The layout that lets a kernel walk `source` and `value` alike, unless the caller is to get `value`."""
        return () if value in self.graph.outputs else source.order

    def new_framed(self, value: Value, order: Sequence[int]) -> View:
        """Like `new`, for a kernel that writes through any strides: it leaves the margins that a reader wants."""
        frame = self.wanted_frames.get(value)
        if frame is None or frame.order != tuple(order):
            return self.new(value, order)
        whole = inside = frame.around(value.dtype, value.shape)
        for axis, size in enumerate(value.shape):
            inside = inside.sliced(axis, frame.before[axis], size)
        self.views[value], self.framed[inside, frame] = inside, whole
        return inside

    def fill(self, out: View, number: Any) -> None:
        """`number` may be the view of a scalar."""
        given = isinstance(number, View)
        self.compute(Term.load(number.broadcast(out.shape)) if given else Term("Number", out.dtype, number=number), out)

    def copy(self, view: View, order: Sequence[int] = ()) -> View:
        copy = View.new(view.dtype, view.shape, order)
        self.compute(Term.load(view), copy)
        return copy

    def dense(self, view: View, order: Sequence[int] = ()) -> View:
        """`view` without gaps and with its axes in `order`: itself if it is so already."""
        if view.permuted(order or range(view.rank)).is_row_major:
            return view
        key = (view, tuple(order))
        return self._copies.get(key) or self._copies.setdefault(key, self.copy(view, order))

    def with_contiguous_channels(self, view: View) -> View:
        return view if view.strides[1] == 1 else self.dense(view, channels_last(view.rank))

    def reshaped(self, view: View, shape: Sequence[Dim]) -> View:
        result = view.reshaped(shape) or self.dense(view).reshaped(shape)
        assert result is not None
        return result

    def fused(self, group: Group) -> None:
        """The result is laid out like the largest operand, so that both are walked in memory order."""
        result = expression(group, lambda value: self.view(value).broadcast(group.domain))
        largest = max(result.loads.values(), key=lambda view: sum(stride != 0 for stride in view.strides), default=None)
        follows = largest and group.output not in self.graph.outputs
        full = largest and all(stride != 0 or size == 1 for size, stride in zip(largest.shape, largest.strides))
        out = self.new_framed(group.output, largest.order if largest and follows and full else ())
        self.compute(result, out.broadcast(group.domain), group.reduced or ())

    def matrices(self, group: Group) -> tuple[View, View, View, Term]:
        """A MatMul's A [batch..., row..., inner], B [batch..., inner, column], result and epilogue.

        B has size 1 along the batch axes that it repeats on.
        """
        assert group.anchor
        a, b = map(self.view, group.anchor.operands)
        no_rows, no_columns = a.rank == 1, b.rank == 1
        a, b = a.with_axes(0, [1] * no_rows), b.with_axes(1, [1] * no_columns)

        def as_matrices(view: View) -> View:
            view = view.broadcast(group.domain)
            view = view.with_axes(view.rank, [1] * no_columns)
            return view.with_axes(view.rank - 1, [1] * no_rows)

        out = as_matrices(self.new_framed(group.output, range(group.output.rank)))
        # Batch axes after the last one that B varies along are just more rows.
        b = b.broadcast((*out.shape[:-2], *b.shape[-2:]))
        batch_rank = max((axis + 1 for axis in range(b.rank - 2) if b.strides[axis] != 0), default=0)
        distinct = [size if stride != 0 else 1 for size, stride in zip(b.shape, b.strides[:batch_rank])]
        b = b.restrided((*distinct, *b.shape[-2:]), (*b.strides[:batch_rank], *b.strides[-2:]))
        epilogue = expression(group, lambda value: as_matrices(self.view(value)))
        return a.broadcast((*out.shape[:-1], a.shape[-1])), b, out, epilogue

    def output_buffers(self) -> list[Buffer]:
        """For each output, a buffer that is a whole row-major array of its own."""
        buffers: list[Buffer] = []
        for view in map(self.view, self.graph.outputs):
            taken = view.buffer.weight or view.buffer in self.input_buffers or view.buffer in buffers
            buffers.append(
                (view if view.is_row_major and view.is_whole_buffer and not taken else self.copy(view)).buffer
            )
        return buffers

    def concatenate(self, node: Node) -> None:
        parts, axis = [self.view(value) for value in node.operands], node.attrs["axis"]
        out = self.new(
            node.output, () if node.output in self.graph.outputs or 0 in parts[0].strides[1:] else parts[0].order
        )
        start: Dim = 0
        for part in parts:
            self.compute(Term.load(part), out.sliced(axis, start, part.shape[axis]))
            start += part.shape[axis]

    def pad(self, node: Node) -> None:
        view, (pads, fill) = self.view(node.input(0)), _constant_padding(node)
        order = self.order_like(node.output, view)
        self.views[node.output] = padded(self, view, pads[: view.rank], pads[view.rank :], fill, order)


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def has_known_window(node: Node) -> bool:
    """Raises `Unknown` if the geometry depends on more than the input's shape."""
    return window_of(node) is not None


def has_constant_padding(node: Node) -> bool:
    return node.attrs["mode"] == "constant" and not node.optional(3) and min(_constant_padding(node)[0], default=0) >= 0


def _constant_padding(node: Node) -> tuple[list[int], Any]:
    fill = node.optional(2)
    return node.input(1).array.tolist(), fill.array.item() if fill else 0


def padded(
    low: Lowering, view: View, before: Sequence[Dim], after: Sequence[Dim], fill: Any, order: Sequence[int]
) -> View:
    frame = Frame(tuple(before), tuple(after), tuple(order))
    # Only one reader gets the margins that the producer left, since another may fill them differently.
    whole = inside = low.framed.pop((view, frame), None) or frame.around(view.dtype, view.shape)
    for axis, size in enumerate(view.shape):
        if before[axis] != 0 and before[axis] == after[axis]:  # both margins as one view
            margin = inside.sliced(axis, 0, before[axis])
            far = (before[axis] + size) * inside.strides[axis]
            low.fill(margin.restrided((2, *margin.shape), (far, *margin.strides)), fill)
        else:
            for start, length in ((0, before[axis]), (before[axis] + size, after[axis])):
                if length != 0:
                    low.fill(inside.sliced(axis, start, length), fill)
        inside = inside.sliced(axis, before[axis], size)
    if inside != view:
        low.compute(Term.load(view), inside)
    return whole


def out_of_range(index: int, size: Dim, axis: int) -> str:
    valid = f"[{-size}, {size - 1}]" if isinstance(size, int) else "of the input"
    return f"index {index} is outside the range {valid} on axis {axis}"


def can_lower(node: Node, dtypes: Collection[np.dtype], has_kernel: Callable[[Node], bool]) -> bool:
    """Whether `node` is a view or has a kernel, on tensors of these types that are not empty."""
    if any(value.dtype not in dtypes or 0 in value.shape for value in (*node.operands, *node.outputs)):
        return False
    try:
        if node.kind == "Slice":
            slice_ranges(node)
        return bool(view_rule(node)) or has_kernel(node)
    except Unknown:
        return False


def view_rule(node: Node) -> Callable[[Lowering, Node], View] | None:
    """How `node` only looks at its first input in another way, if it does."""
    if node.kind == "Gather" and node.input(1).weight and node.input(1).size == 1:
        index, size = int(node.input(1).array.item()), node.input(0).shape[node.attrs["axis"]]
        return _select if index in (0, -1) or (isinstance(size, int) and -size <= index < size) else None
    return _VIEW_RULES.get(node.kind)


def _transpose(lowering: Lowering, node: Node) -> View:
    return lowering.view(node.input(0)).permuted(permutation(node))


def _slice(lowering: Lowering, node: Node) -> View:
    view = lowering.view(node.input(0))
    for axis, (start, length, step) in slice_ranges(node).items():
        view = view.sliced(axis, start, length, step)
    return view


def _select(lowering: Lowering, node: Node) -> View:
    view, axis, index = lowering.view(node.input(0)), node.attrs["axis"], int(node.input(1).array.item())
    return lowering.reshaped(view.sliced(axis, index + view.shape[axis] * (index < 0), 1), node.output.shape)


_VIEW_RULES: dict[str, Callable[[Lowering, Node], View]] = {
    **dict.fromkeys(
        RESHAPES, lambda lowering, node: lowering.reshaped(lowering.view(node.input(0)), node.output.shape)
    ),
    "Expand": lambda lowering, node: lowering.view(node.input(0)).broadcast(node.output.shape),
    "Transpose": _transpose,
    "Slice": _slice,
}
