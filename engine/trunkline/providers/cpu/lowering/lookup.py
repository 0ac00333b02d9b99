"""Operators that index, count, repeat or pad."""

from collections.abc import Sequence

import numpy as np

from trunkline.graph import Dim, Node
from trunkline.graph.dims import lower_bound
from trunkline.ops.padding import pad_margins
from trunkline.ops.rules import BOOL, scalar
from trunkline.providers.cpu.jit import I64
from trunkline.providers.cpu.kernels.lookup import Lookup, count, pad, pick, running_total, scatter
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.lowering import has_constant_padding
from trunkline.providers.strided import View
from trunkline.providers.terms import Term
from trunkline.weights import intern

_COMBINE = {"none": None, "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def _has_plain_indices(node: Node) -> bool:
    indices = node.input(1)
    return indices.dtype.kind == "i" and (not node.op.endswith("ND") or isinstance(indices.shape[-1], int))


def _by_elements(node: Node, data: View, indices: View, shape: Sequence[Dim]) -> tuple[View, list[Lookup]]:
    axis = node.attrs["axis"] % data.rank
    return data.sliced(axis, 0, 1).broadcast(shape), [Lookup(indices, axis, data.shape[axis], data.strides[axis])]


def _by_tuples(node: Node, data: View, indices: View, shape: Sequence[Dim]) -> tuple[View, list[Lookup]]:
    batch, outer = node.attrs.get("batch_dims", 0), indices.rank - 1
    axes, spread = range(batch, batch + int(indices.shape[-1])), (*indices.strides[:-1], *[0] * (len(shape) - outer))
    lookups = [
        Lookup(indices.restrided(shape, spread, n * indices.strides[-1]), axis, data.shape[axis], data.strides[axis])
        for n, axis in enumerate(axes)
    ]
    return data.restrided(shape, (*data.strides[:batch], *[0] * (outer - batch), *data.strides[axes.stop :])), lookups


@native("GatherElements", "GatherND", when=_has_plain_indices)
def lower_pick(low: CpuLowering, node: Node) -> None:
    addressed = _by_tuples if node.op == "GatherND" else _by_elements
    data, indices = map(low.view, node.operands)
    low.launch(pick, *addressed(node, data, indices, node.output.shape), low.new(node.output))


def _has_plain_reduction(node: Node) -> bool:
    reduction = node.attrs["reduction"]
    return _has_plain_indices(node) and reduction in _COMBINE and (reduction == "none" or node.output.dtype != BOOL)


@native("ScatterElements", "ScatterND", when=_has_plain_reduction)
def lower_scatter(low: CpuLowering, node: Node) -> None:
    data, indices, updates = map(low.view, node.operands)
    out = low.views[node.output] = low.copy(data, low.order_like(node.output, data))
    addressed = _by_tuples if node.op == "ScatterND" else _by_elements
    low.launch(scatter, *addressed(node, out, indices, updates.shape), updates, _COMBINE[node.attrs["reduction"]])


def _has_known_axis(node: Node) -> bool:
    axis, x = scalar(node.input(1)), node.input(0)
    return isinstance(axis, int) and -x.rank <= axis < x.rank and x.dtype != BOOL


@native("CumSum", "CumProd", when=_has_known_axis)
def lower_running_total(low: CpuLowering, node: Node) -> None:
    x, axis = low.view(node.input(0)), scalar(node.input(1)) % node.output.rank
    out = low.new(node.output, low.order_like(node.output, x))
    if node.attrs["reverse"]:
        x, out = (view.sliced(axis, view.shape[axis] - 1, view.shape[axis], -1) for view in (x, out))
    low.launch(running_total, x, axis, bool(node.attrs["exclusive"]), node.op == "CumProd", out)


def _counts_in_sizes(node: Node) -> bool:
    return node.output.dtype.kind == "i" and all(scalar(value) is not None for value in node.operands)


@native("Range", when=_counts_in_sizes)
def lower_range(low: CpuLowering, node: Node) -> None:
    low.launch(count, scalar(node.input(0)), scalar(node.input(2)), low.new(node.output))


@native("Trilu", when=lambda node: all(value.size == 1 and value.dtype == I64 for value in node.operands[1:]))
def lower_trilu(low: CpuLowering, node: Node) -> None:
    x = low.view(node.input(0))
    rows, columns = x.shape[-2:]
    diagonals = View.new(I64, (rows + columns - 1,))
    low.launch(count, 1 - rows, 1, diagonals)
    own = Term.load(diagonals.restrided((rows, columns), (-1, 1), rows - 1).broadcast(x.shape))
    given = low.view(node.input(1)) if node.optional(1) else View.of(intern(np.zeros((), I64)))
    limit = Term.load(given.restrided(x.shape, [0] * x.rank))
    kept = Term("GreaterOrEqual" if node.attrs["upper"] else "LessOrEqual", BOOL, (own, limit))
    low.compute(Term.of("Where", kept, Term.load(x), Term("Number", x.dtype, number=0)), low.new(node.output))


@native("Tile", when=lambda node: node.input(1).content is not None)
def lower_tile(low: CpuLowering, node: Node) -> None:
    x, out = low.view(node.input(0)), low.new(node.output)
    shape = [size for pair in zip(node.input(1).content.tolist(), x.shape) for size in pair]
    source = x.restrided(shape, [step for stride in x.strides for step in (0, stride)])
    low.compute(Term.load(source), out.restrided(shape, View.new(x.dtype, shape).strides))


@native("DepthToSpace", "SpaceToDepth")
def lower_blocks(low: CpuLowering, node: Node) -> None:
    x, side = low.view(node.input(0)), node.attrs["blocksize"]
    out = low.new(node.output, low.order_like(node.output, x))
    deep, wide = (x, out) if node.op == "DepthToSpace" else (out, x)
    shape = (*wide.shape[:2], deep.shape[2], side, deep.shape[3], side)
    (batch, channel, row, column), (*planes, down, across) = deep.strides, wide.strides
    per_channel, per_cell = (
        (channel, channel * shape[1]) if node.attrs["mode"] == "DCR" else (channel * side**2, channel)
    )
    deep = deep.restrided(shape, (batch, per_channel, row, per_cell * side, column, per_cell))
    wide = wide.restrided(shape, (*planes, down * side, down, across * side, across))
    source, target = (deep, wide) if node.op == "DepthToSpace" else (wide, deep)
    low.compute(Term.load(source), target)


def _has_known_margins(node: Node) -> bool:
    margins = [margin for pair in pad_margins(node) for margin in pair]
    grows = node.attrs["mode"] in ("reflect", "edge", "wrap") and all(lower_bound(margin) >= 0 for margin in margins)
    return bool(margins) and (grows or node.attrs["mode"] == "constant")


@native("Pad", when=_has_known_margins)
def lower_pad(low: CpuLowering, node: Node) -> None:
    if all(value.weight for value in node.operands[1:]) and has_constant_padding(node):
        low.pad(node)  # plain copies, whose axes merge
        return
    x, margins = low.view(node.input(0)), pad_margins(node)
    out = low.new(node.output, low.order_like(node.output, x))
    fill = low.view(node.input(2)) if node.optional(2) else View.of(intern(np.zeros((), x.dtype)))
    before = [margins[axis][0] for axis in out.order]
    low.launch(pad, x.permuted(out.order), before, node.attrs["mode"], fill, out.permuted(out.order))
