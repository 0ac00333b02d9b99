"""Follows one axis of the inputs through a graph, and tells where positions along it start to affect one another.

A value that is `Along` the axis has a slice for each position, computed from that position's inputs by arithmetic that
knows neither the position nor the axis's length. A value with no state does not depend on the axis at all. Whatever
cannot be shown to be one or the other is `Mixed`. The graph must be specialised, with its facts in force.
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
SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Slice": 2, "Resize": 3}
"""Inputs that may hold the axis's length, because all that they decide is the output's shape, which is checked."""

_DYNAMICALLY_QUANTISED = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})


@dataclass(frozen=True, slots=True)
class Along:
    """The positions lie along `axis`, whose size is `outer * length * inner`: reshapes fold other axes into it."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1

    def fits(self, shape: Sequence[Dim], length: Expr) -> bool:
        return self.axis < len(shape) and shape[self.axis] == self.outer * length * self.inner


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
    states: dict[Value, State] = dict(seeds)
    for node in graph.nodes:
        operands = {position: states[value] for position, value in enumerate(node.inputs) if value in states}
        try:
            state = _step(node, operands, length)
        except Unknown:
            state = Mixed(f"the shapes at {node} are not known before it runs")
        if state is not None:
            states.update(dict.fromkeys(node.outputs, state))
    return states


def mentions(dim: Dim, length: Expr) -> bool:
    return isinstance(dim, Expr) and str(length) in symbols_in([dim])


def axis_maps(node: Node) -> Sequence[AxisMap | None] | None:
    definition = find(node)
    return definition.axes(node) if definition is not None and definition.axes is not None else None


def reshaped(node: Node, along: Along, length: Expr) -> Along | None:
    """As many elements must lie before and after a position's own as did, within one axis of the output."""
    source, shape = node.input(0).shape, node.output.shape
    before = product(source[: along.axis]) * along.outer
    after = along.inner * product(source[along.axis + 1 :])
    for axis, dim in enumerate(shape):
        if mentions(dim, length):
            outer = exact_quotient(before, product(shape[:axis]))
            inner = exact_quotient(after, product(shape[axis + 1 :]))
            if outer is not None and inner is not None:
                return Along(axis, outer, inner)
    return None


def _step(node: Node, operands: Mapping[int, State], length: Expr) -> State | None:
    """Return the state of the node's outputs, given those of its inputs by position."""
    definition = find(node)
    if definition is not None and not definition.pure:
        return Mixed(f"{node} may give a different result on every run")
    if node.kind == SIZES:
        depends = operands or any(mentions(dim, length) for dim in node.attrs["dims"])
        return Mixed("the size of the axis is used as a number", is_length=True) if depends else None
    if not operands:
        return Mixed(f"{node} has a subgraph") if subgraphs(node) else None
    if node.op in _DYNAMICALLY_QUANTISED:
        return Mixed(f"{node} quantises dynamically, with one scale for the whole batch", True)
    if obstacle := _inherited(node, operands):
        return obstacle
    along = {position: state for position, state in operands.items() if isinstance(state, Along)}
    state = _moved(node, along, length) if along else _repeated(node, length)
    return _checked(node, state, length) if isinstance(state, Along) else state


def _inherited(node: Node, operands: Mapping[int, State]) -> Mixed | None:
    mixed = [
        state
        for position, state in operands.items()
        if isinstance(state, Mixed) and not (state.is_length and SHAPE_INPUTS.get(node.kind) == position)
    ]
    if not mixed:
        return None
    worst = max(mixed, key=lambda state: state.certain)
    return Mixed(f"{node} computes with the size of the axis", True) if worst.is_length else worst


def _repeated(node: Node, length: Expr) -> State:
    """The node takes nothing from the axis but its length."""
    shape = node.output.shape
    axes = [axis for axis, dim in enumerate(shape) if mentions(dim, length)]
    if node.kind in REPEATS and len(axes) == 1:
        source = () if node.kind == "ConstantOfShape" else node.input(0).shape
        source = (1,) * (len(shape) - len(source)) + source
        count = exact_quotient(shape[axes[0]], length)
        if count is not None and source[axes[0]] in (1, count):
            return Along(axes[0], inner=count)
    return Mixed(f"{node} treats positions along the axis differently", True)


def _moved(node: Node, along: Mapping[int, Along], length: Expr) -> State:
    if node.kind in RESHAPES and set(along) == {0}:
        return reshaped(node, along[0], length) or Mixed(f"{node} spreads the axis over others")
    maps = axis_maps(node)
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


def _checked(node: Node, state: Along, length: Expr) -> State:
    """Each output has the axis, whole, where the rule says, and no other size that the batch could change."""
    for output in node.outputs:
        if not state.fits(output.shape, length):
            return Mixed(f"{node} changes the length of the axis")
        if sum(mentions(dim, length) for dim in output.shape) > 1:
            return Mixed(f"{node} has an output whose other sizes depend on the axis", True)
    # Such a size, the longest row's for instance, may be decided by any position.
    return Mixed(f"{node} has an output whose size depends on the data") if node.found_symbols else state
