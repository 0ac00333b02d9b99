"""Recognises indices that only count, so that gathering by them becomes a view.

PyTorch spells `mask[batch_index, key_index]` as a Gather or GatherND over Ranges. Left so, it would hide the mask's
shape from attention and make the rows of a batch look as if they could mix.
"""

from typing import NamedTuple

import numpy as np

from trunkline.graph import Dim, Node, Unknown, Value, facts
from trunkline.graph.dims import product
from trunkline.ops.builder import Builder
from trunkline.passes.rewrite import Rules
from trunkline.passes.views import expand, moving, reshape

RULES = Rules()
_DEEPEST = 16
_LARGEST_CONSTANT = 1 << 16


class Affine(NamedTuple):
    """An integer tensor whose element at some coordinates is `start` plus their dot product with `steps`."""

    start: Dim
    steps: tuple[Dim, ...]

    def with_rank(self, rank: int) -> "Affine":
        return Affine(self.start, (0,) * (rank - len(self.steps)) + self.steps)


def affine(value: Value, depth: int = _DEEPEST) -> Affine:
    """Raises `Unknown` if `value` is not one."""
    node = value.node
    if value.dtype != np.int64 or depth == 0 or 0 in value.shape:
        raise Unknown
    if value.weight or value.type.content is not None:
        return _from_elements(value)
    if node.kind == "Range":
        return Affine(node.input(0).content.item(), (0 if value.size == 1 else node.input(2).content.item(),))
    if node.kind == "Expand":
        return affine(node.input(0), depth - 1).with_rank(value.rank)
    if node.kind == "Reshape" and moving(node.input(0).shape) == moving(value.shape):
        start, steps = affine(node.input(0), depth - 1)
        remaining = (step for step, size in zip(steps, node.input(0).shape) if size != 1)
        return Affine(start, tuple(0 if size == 1 else next(remaining) for size in value.shape))
    if node.kind in ("Add", "Mul"):
        a, b = (affine(operand, depth - 1).with_rank(value.rank) for operand in node.operands)
        if node.kind == "Add":
            return Affine(a.start + b.start, tuple(x + y for x, y in zip(a.steps, b.steps)))
        for varying, factor in ((a, b), (b, a)):
            if all(step == 0 for step in factor.steps):
                return Affine(varying.start * factor.start, tuple(step * factor.start for step in varying.steps))
    raise Unknown


def _from_elements(value: Value) -> Affine:
    if value.size == 1:
        return Affine(value.content.item(), (0,) * value.rank)
    if value.size > _LARGEST_CONSTANT:
        raise Unknown
    array = value.array
    differences = [np.unique(np.diff(array, axis=axis)) for axis in range(array.ndim)]
    if any(len(steps) > 1 for steps in differences):
        raise Unknown
    return Affine(int(array.flat[0]), tuple(int(steps.sum()) for steps in differences))


def _counted(g: Builder, data: Value, axis: int, index: Affine, shape: tuple[Dim, ...]) -> tuple[Value, list[Dim]]:
    """The slice that `index` walks through in order, and the sizes of the index's axes that do the walking."""
    sizes = [1 if step == 0 else size for step, size in zip(index.steps, shape)]
    in_order = all(step in (0, product(sizes[position + 1 :])) for position, step in enumerate(index.steps))
    stop = index.start + product(sizes)
    if not (in_order and facts.proven_at_least(index.start, 0) and facts.guess_at_least(data.shape[axis], stop)):
        raise Unknown
    return g.op("Slice", data, [index.start], [stop], [axis]), sizes


@RULES.on("Gather")
def gather_in_order(g: Builder, node: Node) -> Value:
    data, indices = node.operands
    axis = node.attrs["axis"] % data.rank
    index = affine(indices)
    if indices.size == 1 and isinstance(index.start, int) and index.start < 0:
        index = Affine(index.start + data.shape[axis], index.steps)
    part, sizes = _counted(g, data, axis, index, indices.shape)
    return expand(g, reshape(g, part, (*data.shape[:axis], *sizes, *data.shape[axis + 1 :])), node.output.shape)


@RULES.on("GatherND")
def gather_by_coordinates(g: Builder, node: Node) -> Value | None:
    data, indices = node.operands
    joined = indices.made_by("Concat")
    if node.attrs["batch_dims"] or not joined or len(joined.inputs) != indices.shape[-1]:
        return None
    if joined.attrs["axis"] % indices.rank != indices.rank - 1:
        return None
    shape: list[Dim] = [1] * indices.rank
    for axis, coordinate in enumerate(joined.operands):
        data, sizes = _counted(g, data, axis, affine(coordinate), coordinate.shape)
        walking = [position for position, size in enumerate(sizes) if size != 1]
        if walking and moving(shape[walking[0] :]):
            return None  # a diagonal or a transpose
        shape = [a * b for a, b in zip(shape, sizes)]
    return expand(g, reshape(g, data, (*shape[:-1], *data.shape[len(joined.inputs) :])), node.output.shape)


@RULES.on("GreaterOrEqual")
def count_is_not_negative(g: Builder, node: Node) -> Value | None:
    a, b = (affine(value).with_rank(node.output.rank) for value in node.operands)
    holds = all(facts.proven_at_least(x, y) for x, y in zip((a.start, *a.steps), (b.start, *b.steps)))
    return expand(g, g.constant(True), node.output.shape) if holds else None
