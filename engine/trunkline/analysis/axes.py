"""Follows one axis of the inputs through a graph, and tells where positions along it start to affect one another.

A value that is `Along` the axis has a slice for each position, computed from that position's inputs by arithmetic that
knows neither the position nor the axis's length. A value with no state does not depend on the axis at all. Whatever
cannot be shown to be one or the other is `Mixed`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from trunkline.graph import Dim, Expr, Graph, Node, Unknown, Value
from trunkline.graph.dims import exact_quotient, product, symbols_in
from trunkline.graph.ir import subgraphs
from trunkline.ops.registry import AxisMap, find
from trunkline.ops.sizes import SIZES

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
"""They keep the elements in order, so the shapes alone tell where an axis goes."""
REPEATS = frozenset({"Expand", "Tile", "ConstantOfShape"})

# Inputs that may hold the axis's length, because all that they decide is the output's shape, which is checked.
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Slice": 2, "Resize": 3}
_WHOLE_TENSOR_SCALES = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})


@dataclass(frozen=True, slots=True)
class Along:
    """The positions lie along `axis`, whose size is `outer * length * inner`: reshapes fold other axes into it."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1


@dataclass(frozen=True, slots=True)
class Mixed:
    reason: str
    certain: bool = False
    """Whether the operator is known to work across the axis, and not just beyond the analysis."""
    is_length: bool = False
    """Whether this is a tensor of sizes, which is harmless as long as it only states a shape."""


State: TypeAlias = Along | Mixed


def follow(graph: Graph, seeds: Mapping[Value, Along], length: Expr) -> dict[Value, State]:
    """Return the state of every value that depends on the axis, which `seeds` have and whose size is `length`."""
    return AxisWalk(seeds, length).over(graph)


class AxisWalk:
    def __init__(self, seeds: Mapping[Value, Along], length: Expr) -> None:
        self.states: dict[Value, State] = dict(seeds)
        self.length = length

    def over(self, graph: Graph) -> dict[Value, State]:
        for node in graph.nodes:
            try:
                state = self.step(node)
            except Unknown:
                state = Mixed(f"the shapes at {node} are not known before it runs")
            if state is not None:
                self.states.update(dict.fromkeys(node.outputs, state))
        return self.states

    def step(self, node: Node) -> State | None:
        """Return the state of the node's outputs."""
        definition = find(node)
        if definition is not None and not definition.pure:
            return Mixed(f"{node} gives a different result on every run")
        if node.kind == SIZES:
            depends = any(self.has_length(dim) for dim in node.attrs["dims"]) or self.operand_states(node)
            return Mixed("the size of the axis is used as a number", is_length=True) if depends else None
        states = self.operand_states(node)
        if states and node.op in _WHOLE_TENSOR_SCALES:
            return Mixed(f"{node} quantises dynamically, with one scale for the whole batch", True)
        mixed = [s for position, s in states.items() if isinstance(s, Mixed) and not _states_shape(node, position, s)]
        if mixed:
            first = max(mixed, key=lambda state: state.certain)
            return Mixed(f"{node} computes with the size of the axis", True) if first.is_length else first
        if not states:
            return Mixed(f"{node} has a subgraph") if subgraphs(node) else None
        along = {position: state for position, state in states.items() if isinstance(state, Along)}
        state = self._moved(node, along) if along else self._repeated(node)
        return self._checked(node, state) if isinstance(state, Along) else state

    def operand_states(self, node: Node) -> dict[int, State]:
        return {position: self.states[value] for position, value in enumerate(node.inputs) if value in self.states}

    def has_length(self, dim: Dim) -> bool:
        return str(self.length) in symbols_in([dim])

    def _repeated(self, node: Node) -> State | None:
        """The node takes nothing from the axis but its length."""
        shape = node.output.shape
        axes = [axis for axis, dim in enumerate(shape) if self.has_length(dim)]
        if node.kind in REPEATS and len(axes) == 1:
            source = () if node.kind == "ConstantOfShape" else node.input(0).shape
            source_size = (1,) * (len(shape) - len(source)) + source
            count = exact_quotient(shape[axes[0]], self.length)
            if count is not None and source_size[axes[0]] in (1, count):
                return Along(axes[0], inner=count)
        return Mixed(f"{node} treats positions along the axis differently", True)

    def _moved(self, node: Node, along: Mapping[int, Along]) -> State:
        if node.kind in RESHAPES and set(along) == {0}:
            return self._reshaped(node, along[0])
        maps = self.axis_maps(node)
        if maps is None:
            return Mixed(f"nothing is known of how {node} treats its axes")
        targets = set()
        for position, state in along.items():
            axis_map = maps[position] if position < len(maps) else None
            if axis_map is None or (axis := axis_map[state.axis]) is None:
                return Mixed(f"{node} works across the axis", True)
            targets.add(replace(state, axis=axis))
        if len(targets) > 1:
            return Mixed(f"{node} pairs each position along the axis with others", True)
        (target,) = targets
        for position, (value, axis_map) in enumerate(zip(node.inputs, maps)):
            if not value or not axis_map or position in along:
                continue
            if any(to == target.axis and dim != 1 for to, dim in zip(axis_map, value.shape)):
                return Mixed(f"{node} gives each position along the axis its own operand", True)
        return target

    def axis_maps(self, node: Node) -> Sequence[AxisMap | None] | None:
        if node.kind in ("Expand", "Tile"):
            # The check of the output's shape catches a repeat of the axis itself.
            rank = node.output.rank
            return [tuple(range(rank - node.input(0).rank, rank)), None]
        definition = find(node)
        return definition.axes(node) if definition is not None and definition.axes is not None else None

    def _reshaped(self, node: Node, state: Along) -> State:
        """As many elements must lie before and after a position's own as did, within one axis of the output."""
        source, shape = node.input(0).shape, node.output.shape
        before = product(source[: state.axis]) * state.outer
        after = state.inner * product(source[state.axis + 1 :])
        for axis, dim in enumerate(shape):
            if self.has_length(dim):
                outer = exact_quotient(before, product(shape[:axis]))
                inner = exact_quotient(after, product(shape[axis + 1 :]))
                if outer is not None and inner is not None:
                    return Along(axis, outer, inner)
        return Mixed(f"{node} spreads the axis over others")

    def _checked(self, node: Node, state: Along) -> State:
        """Each output has the axis, whole, where the rule says, and no other size that the batch could change."""
        known = symbols_in(dim for value in node.operands for dim in _sizes_in(value))
        for output in node.outputs:
            shape = list(output.shape)
            if state.axis >= len(shape) or shape.pop(state.axis) != state.outer * self.length * state.inner:
                return Mixed(f"{node} changes the length of the axis")
            if any(map(self.has_length, shape)):
                return Mixed(f"{node} has an output whose other sizes depend on the axis", True)
            if not symbols_in(shape) <= known:
                return Mixed(f"{node} has an output whose size depends on the data")
        return state


def _sizes_in(value: Value) -> list[Dim]:
    content = () if value.type.content is None else value.type.content.flat
    return [*(value.type.dims or ()), *content]


def _states_shape(node: Node, position: int, state: Mixed) -> bool:
    return state.is_length and _SHAPE_INPUTS.get(node.kind) == position
