"""Operators that only move elements."""

from collections.abc import Sequence
from typing import Any

from trunkline.graph import Dim, Node
from trunkline.providers.cpu.kernels.gather import gather
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

native("Concat")(CpuLowering.concatenate)


@native("Gather", when=lambda node: node.input(1).dtype.kind == "i")
def lower_gather(low: CpuLowering, node: Node) -> None:
    data, indices = (low.dense(low.view(value)) for value in node.operands)
    with low.kernel() as k:
        gather(k, data, indices, node.attrs["axis"] % data.rank, low.new(node.output))


def _constant_padding(node: Node) -> tuple[list[int], Any]:
    fill = node.optional(2)
    return node.input(1).array.tolist(), fill.array.item() if fill else 0


@native(
    "Pad",
    when=lambda n: n.attrs["mode"] == "constant" and not n.optional(3) and min(_constant_padding(n)[0], default=0) >= 0,
)
def lower_pad(low: CpuLowering, node: Node) -> None:
    view, (pads, fill) = low.view(node.input(0)), _constant_padding(node)
    order = () if node.output in low.graph.outputs else view.order
    low.views[node.output] = padded(low, view, pads[: view.rank], pads[view.rank :], fill, order)


def padded(
    low: CpuLowering, view: View, before: Sequence[Dim], after: Sequence[Dim], fill: Any, order: Sequence[int]
) -> View:
    whole = inside = View.new(view.dtype, [b + size + a for b, size, a in zip(before, view.shape, after)], order)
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
    low.compute(Term.load(view), inside)
    return whole
