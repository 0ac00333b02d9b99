"""Recognises `x[mask] = y[mask]` and `x[:, 2:5] = y` behind the scatters that PyTorch's exporters write."""

from trunkline.graph import Dim, Node, Unknown, Value, facts
from trunkline.ops.builder import Builder
from trunkline.passes.indices import affine
from trunkline.passes.rewrite import Rules
from trunkline.passes.views import moving, reshape, unexpanded

RULES = Rules()


@RULES.on("ScatterND")
def masked_assignment(g: Builder, node: Node) -> Value | None:
    """As a Where, it has no size that the data decides, so an empty mask needs no plan of its own."""
    data, indices, updates = node.operands
    found = indices.made_by("Transpose") and indices.node.input(0).made_by("NonZero")
    if node.attrs["reduction"] != "none" or not found:
        return None
    mask, gathered = found.input(0), updates.made_by("GatherND")
    if mask.dtype != bool or not mask.rank or mask.shape != data.shape[: mask.rank]:
        return None
    if gathered and not gathered.attrs["batch_dims"] and gathered.input(1) == indices:
        source = gathered.input(0) if gathered.input(0).shape == data.shape else None
    else:
        source = reshape(g, unexpanded(updates), ()) if unexpanded(updates).size == 1 else None
    return source and g.op("Where", reshape(g, mask, (*mask.shape, *[1] * (data.rank - mask.rank))), source, data)


@RULES.on("ScatterND")
def slice_assignment(g: Builder, node: Node) -> Value | None:
    data, indices, updates = node.operands
    joined = indices.made_by("Concat")
    if node.attrs["reduction"] != "none" or not joined or len(joined.inputs) != indices.shape[-1]:
        return None
    if joined.attrs["axis"] % indices.rank != indices.rank - 1:
        return None
    starts, lengths, walked = zip(*map(_run_of, joined.operands))
    in_order = [axis for axes in walked for axis in axes]
    if in_order != [axis for axis, size in enumerate(indices.shape[:-1]) if size != 1]:
        return None
    if not all(facts.proven_at_least(start, 0) for start in starts):
        return None
    return _with_block(g, data, reshape(g, updates, (*lengths, *data.shape[len(lengths) :])), list(starts))


def _run_of(coordinate: Value) -> tuple[Dim, Dim, list[int]]:
    """The first of its consecutive positions, how many they are, and the axis that counts them, if any."""
    start, steps = affine(coordinate)
    axes = [axis for axis, step in enumerate(steps) if step != 0]
    if len(axes) > 1 or moving([steps[axis] for axis in axes]):
        raise Unknown
    return start, coordinate.shape[axes[0]] if axes else 1, axes


def _with_block(g: Builder, data: Value, block: Value, starts: list[Dim], axis: int = 0) -> Value:
    if axis == len(starts):
        return block
    start, stop, size = starts[axis], starts[axis] + block.shape[axis], data.shape[axis]
    ranges = [(first, last) for first, last in ((0, start), (start, stop), (stop, size)) if first != last]
    if not all(facts.proven_at_least(last, first + 1) for first, last in ranges):
        raise Unknown
    parts = [g.op("Slice", data, [first], [last], [axis]) for first, last in ranges]
    middle = ranges.index((start, stop))
    parts[middle] = _with_block(g, parts[middle], block, starts, axis + 1)
    return g.op("Concat", *parts, axis=axis)


@RULES.on("Concat")
def without_empty_parts(g: Builder, node: Node) -> Value | None:
    """Such as the state before the first step of decoding, which no kernel takes."""
    parts = [value for value in node.operands if value.shape[node.attrs["axis"]] != 0]
    if len(parts) == 1 and parts[0].shape == node.output.shape:
        return parts[0]
    return g.op("Concat", *parts, **node.attrs) if 1 < len(parts) < len(node.inputs) else None
