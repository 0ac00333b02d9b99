"""Shape, content and axis rules that several operators share, and the checks that go with them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node, Type, Unknown, Value, facts
from trunkline.graph.dims import product
from trunkline.graph.facts import ShapeError
from trunkline.ops.registry import AxisMap, ContentRule, find

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
HUGE = 99_999
"""From here up, a constant that meets a symbolic size is taken to mean "no bound"."""
_HIGHEST_RANK = 64


def normal_axis(axis: Dim, rank: int) -> int:
    if not -rank <= int(axis) < rank:
        raise ShapeError(f"axis {axis} is outside [{-rank}, {rank - 1}]")
    return int(axis) % rank


def normal_axes(axes: Iterable[Dim], rank: int) -> list[int]:
    result = [normal_axis(axis, rank) for axis in axes]
    if len(set(result)) < len(result):
        raise ShapeError(f"axes {result} name an axis twice")
    return result


def at_least(dim: Dim, least: Dim) -> bool:
    """`facts.guess_at_least`, but usable at run time too, where all sizes are ints and no facts are in force."""
    slack = dim - least
    return slack >= 0 if isinstance(slack, int) else facts.guess_at_least(dim, least)


def decide_at_least(a: Dim, b: Dim) -> bool:
    """Whether `a >= b`. Guesses only what nearly always holds: that a size is positive, and that it is not huge."""
    if facts.proven_at_least(a, b):
        return True
    if facts.proven_at_least(b, a + 1):
        return False
    if _nearly_always_at_least(a, b):
        return True
    if _nearly_always_at_least(b, a + 1):
        return False
    raise Unknown


def _nearly_always_at_least(a: Dim, b: Dim) -> bool:
    likely = (b == 1 and facts.proven_at_least(a, 0)) or (isinstance(a, int) and a >= HUGE)
    return likely and at_least(a, b)


def integers(values: Value | np.ndarray) -> list[Any]:
    """The elements of a tensor of sizes or axes: ints at run time, `Dim`s in a rule."""
    if np.dtype(values.dtype).kind not in "iu":
        raise ShapeError(f"sizes and axes must be integers, not {values.dtype}")
    return (values.content if isinstance(values, Value) else values).ravel().tolist()


def scalar(values: Value | np.ndarray) -> Any:
    """The one element of a tensor, whatever its rank."""
    if int(values.size) != 1:
        raise ShapeError(f"expected one value, but got shape {list(values.shape)}")
    return (values.content if isinstance(values, Value) else values).item()


def fresh_shape(rank: Dim) -> tuple[Dim, ...]:
    if rank > _HIGHEST_RANK:
        raise ShapeError(f"rank {rank} is above the limit of {_HIGHEST_RANK}")
    return tuple(facts.fresh() for _ in range(rank))


def with_size(shape: Sequence[Dim], axis: int, *sizes: Dim) -> tuple[Any, ...]:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def common_dtype(values: Sequence[Value] | Sequence[np.ndarray]) -> np.dtype:
    dtype = values[0].dtype
    for value in values[1:]:
        if value.dtype != dtype:
            raise ShapeError(f"operands have different types: {dtype} and {value.dtype}")
    return dtype


def is_narrow_float(dtype: np.dtype) -> bool:
    return dtype.itemsize < 4 and "float" in dtype.name


def widened(x: np.ndarray) -> np.ndarray:
    """Narrow floats are computed in float32 and rounded once, as ONNX Runtime does."""
    return x.astype(np.float32) if is_narrow_float(x.dtype) else x


def check_indices(indices: np.ndarray, size: int, axis: int) -> None:
    if indices.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, not {indices.dtype}")
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -size <= index < size:
            raise IndexError(f"index {index} is outside the range [{-size}, {size - 1}] on axis {axis}")


def like_input(node: Node) -> Type:
    return Type(node.input(0).dtype, node.input(0).type.dims)


def broadcast_shape(node: Node) -> tuple[Dim, ...] | None:
    values = [node.input(position) for position in range(len(node.inputs))]
    if any(value.type.dims is None for value in values):
        return None
    return facts.broadcast(*(value.shape for value in values))


def elementwise_type(node: Node) -> Type:
    return Type(common_dtype(node.operands), broadcast_shape(node))


def predicate_type(node: Node) -> Type:
    return Type(BOOL, elementwise_type(node).dims)


def each_element(function: Callable[..., Any]) -> ContentRule:
    """A content rule that applies `function` to the broadcast inputs' elements."""
    return lambda node: np.frompyfunc(function, len(node.inputs), 1)(*(value.content for value in node.operands))


def moved_content(node: Node) -> np.ndarray:
    """The content rule of an operator that only moves the elements of its first input."""
    definition = find(node)
    assert definition is not None
    parameters = (value and value.array for value in node.inputs[1:])
    return definition.function(node.input(0).content, *parameters, **node.attrs)


def aligned_right(value: Value, rank: int) -> AxisMap:
    return tuple(range(rank - value.rank, rank))


def elementwise_axes(node: Node) -> list[AxisMap | None]:
    return [value and aligned_right(value, node.output.rank) for value in node.inputs]


def all_but(rank: int, *mixed: int) -> AxisMap:
    return tuple(None if axis in mixed else axis for axis in range(rank))


def first_input_only(node: Node, axes: AxisMap) -> list[AxisMap | None]:
    """For an operator whose other inputs only state shapes or axes."""
    return [axes, *[None] * (len(node.inputs) - 1)]


def reshape_axes(node: Node) -> list[AxisMap | None]:
    """An axis survives if one of the same size starts at the same stride."""
    old, new = node.input(0).shape, node.output.shape
    free = {j: (product(new[:j]), size) for j, size in enumerate(new)}
    axes = []
    for i, size in enumerate(old):
        place = (product(old[:i]), size)
        axes.append(match := next((j for j, candidate in free.items() if candidate == place), None))
        if match is not None:
            del free[match]
    return first_input_only(node, tuple(axes))


def mixes_along_axis(node: Node) -> list[AxisMap | None]:
    """For an operator that keeps its first input's rank and works along its `axis` attribute."""
    rank = node.input(0).rank
    return first_input_only(node, all_but(rank, normal_axis(node.attrs["axis"], rank)))
