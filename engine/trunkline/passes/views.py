"""One spelling for each way of looking at a tensor, so that patterns see through what exporters wrap around them."""

from collections.abc import Sequence

from trunkline.graph import Dim, Node, Value
from trunkline.graph.dims import product
from trunkline.ops.builder import Builder, Operand
from trunkline.ops.generators import fill_value
from trunkline.ops.reshaping import permutation
from trunkline.ops.resize import resized_axes
from trunkline.ops.slicing import slice_ranges
from trunkline.passes.fusion import ELEMENTWISE
from trunkline.passes.rewrite import Rules

RULES = Rules()
_DEEPEST_SEARCH = 12


def reshape(g: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else g.op("Reshape", x, list(shape), allowzero=1)


def expand(g: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else g.op("Expand", x, list(shape))


def unexpanded(x: Value) -> Value:
    return x.node.input(0) if x.made_by("Expand") else x


def same_op(g: Builder, node: Node, inputs: Sequence[Operand]) -> Value:
    return g.op(node.op, *inputs, domain=node.domain, **node.attrs)


def moving(shape: Sequence[Dim]) -> list[Dim]:
    return [size for size in shape if size != 1]


@RULES.on("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def plain_reshape(g: Builder, node: Node) -> Value | None:
    """All four become one Reshape, to an explicit shape, of something that is not a Reshape."""
    x, shape = node.input(0), node.output.shape
    stated = [tuple(value.content.flat) for value in node.operands[1:]]  # or the data decides, and it stays
    source = x.node.input(0) if x.made_by("Reshape") else x
    if source.made_by("Expand") and moving(source.shape) == moving(shape):
        small = unexpanded(source)
        sizes = (own for own, full in zip((1,) * (source.rank - small.rank) + small.shape, source.shape) if full != 1)
        return expand(g, reshape(g, small, [1 if size == 1 else next(sizes) for size in shape]), shape)
    is_plain = node.op == "Reshape" and node.attrs["allowzero"] and stated == [shape]
    return None if is_plain and source is x and x.shape != shape else reshape(g, source, shape)


@RULES.on("Reshape")
def undo_flattening(g: Builder, node: Node) -> Value | None:
    """Exporters merge leading axes to suit Gemm or bmm, and split them after. The work is done unmerged instead."""
    x, shape = node.input(0), node.output.shape
    counts = (count for count in range(2, len(shape)) if x.rank > 1 and product(shape[:count]) == x.shape[0])
    counts = (count for count in counts if x.shape[:count] != shape[:count])  # or sizes of 1 would split forever
    leading = next((shape[:count] for count in counts if _merged_from(g, x, shape[:count], _DEEPEST_SEARCH)), None)
    if leading is None or x.made_by("Reshape"):
        return None
    carriers, added = _carriers(x), len(leading) - 1
    inputs = [
        reshape(g, value, (*leading, *value.shape[1:])) if value in carriers else value for value in x.node.operands
    ]
    if x.made_by("Transpose"):
        result = g.op("Transpose", *inputs, perm=(*range(added), *(axis + added for axis in permutation(x.node))))
    elif x.made_by("Softmax"):
        result = g.op("Softmax", *inputs, axis=x.node.attrs["axis"] % x.rank + added)
    else:
        result = same_op(g, x.node, inputs)
    return reshape(g, result, shape)


def _carriers(x: Value) -> list[Value]:
    """The operands whose first axis is the first axis of `x`, if its node treats that axis as a batch."""
    node = x.node
    if node.kind == "MatMul" and min(value.rank for value in node.operands) > 1:
        a, b = node.operands
        candidates = [a, b] if x.rank > 2 else [] if a == b else [a]
    elif node.kind == "Transpose":
        candidates = node.operands if permutation(node)[0] == 0 else []
    elif node.kind == "Softmax":
        candidates = node.operands if node.attrs["axis"] % x.rank else []
    else:
        candidates = node.operands if node.kind in ELEMENTWISE else []
    return [value for value in candidates if value.rank == x.rank and value.shape[0] == x.shape[0]]


def _merged_from(g: Builder, x: Value, leading: tuple[Dim, ...], depth: int) -> bool:
    if x.made_by("Reshape"):
        return x.node.input(0).shape[: len(leading)] == leading
    return depth > 0 and g.used_once(x) and any(_merged_from(g, value, leading, depth - 1) for value in _carriers(x))


@RULES.on("Transpose")
def one_transpose(g: Builder, node: Node) -> Value | None:
    x, axes = node.input(0), permutation(node)
    if inner := x.made_by("Transpose"):
        return g.op("Transpose", inner.input(0), perm=tuple(permutation(inner)[axis] for axis in axes))
    return x if list(axes) == sorted(axes) else None


@RULES.on("Slice")
def whole_slice(g: Builder, node: Node) -> Value | None:
    forwards = all(step == 1 for _, _, step in slice_ranges(node).values())
    return node.input(0) if forwards and node.input(0).shape == node.output.shape else None


@RULES.on("Resize")
def same_size(g: Builder, node: Node) -> Value | None:
    return None if resized_axes(node) else node.input(0)


@RULES.on("ConstantOfShape")
def repeated_constant(g: Builder, node: Node) -> Value:
    return expand(g, g.constant(fill_value(node.attrs["value"]).reshape(())), list(node.input(0).content.flat))


@RULES.on("Expand")
def one_expand(g: Builder, node: Node) -> Value | None:
    x, shape = node.input(0), node.output.shape
    stated = tuple(node.input(1).content.flat)
    return None if stated == shape != x.shape and not x.made_by("Expand") else expand(g, unexpanded(x), shape)


@RULES.on(*ELEMENTWISE)
def expand_afterwards(g: Builder, node: Node) -> Value | None:
    """Computes on the small tensors. A mask then stays [batch, 1, 1, key] however it was expanded."""
    if not any(value.made_by("Expand") for value in node.operands):
        return None
    return expand(g, same_op(g, node, [unexpanded(value) for value in node.operands]), node.output.shape)
