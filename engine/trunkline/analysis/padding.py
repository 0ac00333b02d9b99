"""Proves that padding token sequences at their end leaves the results for the real tokens as they were.

For each value, the walk knows which axes run over tokens, and holds that the real part of the value is what an unpadded
run computes. An operator may read across tokens only if the padding cannot count: a sum over zeros, a softmax or
maximum over scores that the mask has sunk, a running sum, or the first token. So the walk also works out what the
mask's zeros and ones become, which covers every spelling of a mask. It is given that the mask has only zeros and ones,
and a one in each row. The graph must be specialised, with its facts in force.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from trunkline.analysis.axes import (
    REPEATS,
    RESHAPES,
    SHAPE_INPUTS,
    Along,
    axis_maps,
    mentions,
    reshaped,
)
from trunkline.errors import TrunklineError
from trunkline.graph import Expr, Graph, Node, Unknown, Value
from trunkline.graph.dims import exact_quotient
from trunkline.ops.evaluate import evaluate
from trunkline.ops.registry import find
from trunkline.ops.rules import elementwise_axes
from trunkline.ops.sizes import SIZES
from trunkline.ops.slicing import slice_ranges

SUNK = -1e4
"""The mildest constant that exporters add to masked scores. Its exponential is zero in every float type."""

_KEEP_ELEMENTS = RESHAPES | REPEATS | {"Transpose", "Slice"}
_MAKE_SCORES = frozenset({"MatMul", "Einsum"})


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """What is known of a value along one of its token axes."""

    padded: np.ndarray | None = None
    """The value at every padded position."""
    attended: np.ndarray | None = None
    """The value at every position where the mask is 1."""
    sunk: bool = False
    """Whether the padded positions lie far below the attended ones."""


Axes: TypeAlias = dict[Along, Tokens]
"""A value's token axes. Attention scores have two."""
_Sources: TypeAlias = dict[int, Tokens]
"""What each input, by position, has along one axis."""


class _Affected(Exception):
    """Padding may change the real part of a node's result."""


class PaddingWalk:
    def __init__(self, graph: Graph, mask: Value, padded: Sequence[Value]) -> None:
        """Axis 1 of the `padded` inputs, `mask` among them, runs over tokens and is padded with zeros."""
        length = mask.shape[1]
        assert isinstance(length, Expr)
        self._length = length
        self._axes: dict[Value, Axes] = {value: {Along(1): Tokens(np.zeros((), value.dtype))} for value in padded}
        self._axes[mask] = {Along(1): Tokens(np.zeros((), mask.dtype), np.ones((), mask.dtype))}
        self._lengths: set[Value] = set()
        self._affected: set[Value] = set()
        self.attends = False
        """Whether the mask hides the padding from some softmax."""
        for node in graph.nodes:
            try:
                self._visit(node)
            except (_Affected, Unknown):
                self._affected.update(node.outputs)

    def token_axes(self, value: Value) -> list[Along] | None:
        """Return the axes of `value` to cut back to the real length, or None if padding may change the rest."""
        return None if value in self._affected or value in self._lengths else list(self._axes.get(value, ()))

    def _visit(self, node: Node) -> None:
        if not self._affected.isdisjoint(node.operands):
            raise _Affected
        if node.kind == SIZES:
            if node.operands or any(mentions(dim, self._length) for dim in node.attrs["dims"]):
                self._lengths.add(node.output)
            return
        given_length = {position for position, value in enumerate(node.inputs) if value in self._lengths}
        if not given_length and not any(self._axes.get(value) for value in node.operands):
            return
        if given_length - {1 if node.kind == "Range" else SHAPE_INPUTS.get(node.kind)} or node.found_symbols:
            raise _Affected
        axes = self._carried(node) | dict.fromkeys(self._created(node), Tokens())
        for output in node.outputs:
            with_length = [axis for axis, dim in enumerate(output.shape) if mentions(dim, self._length)]
            if sorted(along.axis for along in axes) != with_length:
                raise _Affected
            if not all(along.fits(output.shape, self._length) for along in axes):
                raise _Affected
            self._axes[output] = axes

    def _created(self, node: Node) -> Iterator[Along]:
        """New token axes. Each starts from a fixed point, so a longer one only adds to the end."""
        shape = node.output.shape
        if node.kind == "Range":
            yield Along(0)
        elif node.kind == "Slice":
            for axis, (start, count, step) in slice_ranges(node).items():
                if count == self._length and not mentions(node.input(0).shape[axis], self._length):
                    if not isinstance(start, int) or step < 0:
                        raise _Affected
                    yield Along(axis)
        elif node.kind in REPEATS:
            source = () if node.kind == "ConstantOfShape" else node.input(0).shape
            for axis, (before, after) in enumerate(zip((1,) * (len(shape) - len(source)) + source, shape)):
                if before == 1 and (outer := exact_quotient(after, self._length)) is not None:
                    yield Along(axis, outer)

    def _carried(self, node: Node) -> Axes:
        """The token axes that the output takes from the inputs."""
        operands = {position: self._axes[value] for position, value in enumerate(node.inputs) if value in self._axes}
        if not any(operands.values()):
            return {}
        if node.kind in RESHAPES:
            return {self._reshaped(node, along): tokens for along, tokens in operands[0].items()}
        maps = axis_maps(node)
        if maps is None:
            raise _Affected
        kept: dict[Along, _Sources] = {}
        crossed: list[tuple[Along, Tokens]] = []
        for position, axes in operands.items():
            for along, tokens in axes.items():
                axis_map = maps[position] if position < len(maps) else None
                if axis_map is None:
                    raise _Affected
                if (axis := axis_map[along.axis]) is None:
                    crossed.append((along, tokens))
                else:
                    kept.setdefault(replace(along, axis=axis), {})[position] = tokens
        return {along: _result(node, sources) for along, sources in kept.items()} | self._across(node, crossed)

    def _reshaped(self, node: Node, along: Along) -> Along:
        moved = reshaped(node, along, self._length)
        if moved is None or mentions(moved.outer * moved.inner, self._length):
            raise _Affected
        return moved

    def _across(self, node: Node, crossed: Sequence[tuple[Along, Tokens]]) -> Axes:
        """Check an operator that reads across tokens, and return the crossed axis if it keeps it."""
        if not crossed:
            return {}
        if any(along != Along(along.axis) for along, _ in crossed):
            raise _Affected
        along, tokens = crossed[0]
        if node.kind in ("ReduceSum", "MatMul") and len(crossed) == (2 if node.kind == "MatMul" else 1):
            if any(_is_zero(tokens.padded) for _, tokens in crossed):
                return {}
        elif len(crossed) == 1:
            if node.kind == "Softmax" and tokens.sunk:
                self.attends = True
                return {along: Tokens(np.zeros((), node.output.dtype))}
            if node.kind == "CumSum" and not node.attrs["reverse"]:
                return {along: Tokens()}
            if (node.kind == "ReduceMax" and tokens.sunk) or _reads_first_token(node, along.axis):
                return {}
        raise _Affected


def _reads_first_token(node: Node, axis: int) -> bool:
    if node.kind == "Gather":
        return not node.input(1).array.any()
    return node.kind == "Slice" and slice_ranges(node)[axis][:2] == (0, 1)


def _result(node: Node, sources: _Sources) -> Tokens:
    """What is known along an axis that the node keeps."""
    if node.kind in _KEEP_ELEMENTS:
        return sources.get(0, Tokens())
    definition = find(node)
    if definition is None or definition.axes is not elementwise_axes:
        return Tokens()
    constants = {position: _uniform(value) for position, value in enumerate(node.inputs) if value}
    padded = _element(node, constants | {i: t.padded for i, t in sources.items() if t.padded is not None})
    attended = _element(node, constants | {i: t.attended for i, t in sources.items() if t.attended is not None})
    return Tokens(padded, attended, _sinks(node, sources, padded, attended))


def _element(node: Node, operands: Mapping[int, np.ndarray | None]) -> np.ndarray | None:
    """Return an elementwise node's result where its inputs are `operands`, of which None may be any finite value."""
    definition = find(node)
    if definition is not None and all(operand is not None for operand in operands.values()):
        inputs = [operands.get(position) for position in range(len(node.inputs))]
        with contextlib.suppress(TrunklineError):
            return evaluate(node, definition, inputs, definition.keywords(node))[0]
    if node.kind in ("Mul", "And") and any(map(_is_zero, operands.values())):
        return np.zeros((), node.output.dtype)
    if node.kind == "Where" and operands[0] is not None:
        return operands[1 if operands[0] else 2]
    return None


def _sinks(node: Node, sources: _Sources, padded: np.ndarray | None, attended: np.ndarray | None) -> bool:
    if node.output.dtype.kind in "bO":
        return False
    if padded is not None and attended is not None:
        return float(padded) <= float(attended) + SUNK
    if node.kind == "Where":
        # Scores where the mask is 1, and a very low constant elsewhere.
        condition = sources.get(0, Tokens())
        if condition.attended is None or condition.padded is None or condition.attended == condition.padded:
            return False
        return padded is not None and float(padded) <= SUNK
    if node.kind == "Sub":
        lift = sources.get(1, Tokens())
        return lift.padded is not None and _is_zero(lift.attended) and -float(lift.padded) <= SUNK
    keeps_order = node.kind == "Add" or (node.kind == "Cast" and node.output.dtype.kind == "f")
    lifted = any(not tokens.sunk and tokens.padded is not None and tokens.padded > 0 for tokens in sources.values())
    sunk = {position for position, tokens in sources.items() if tokens.sunk}
    others = [value for position, value in enumerate(node.inputs) if value and position not in sunk]
    return keeps_order and bool(sunk) and not lifted and not _may_hide_keys(others)


def _may_hide_keys(values: Sequence[Value]) -> bool:
    """Whether these hold a second mask, such as a window. It may sink all that a query attends to, and then the
    padding is no lower than the rest."""
    pending, seen = list(values), set(values)
    for value in pending:
        if value.weight:
            if value.dtype.kind not in "biuO" and (np.abs(value.array) >= -SUNK / 2).any():
                return True
        elif value.node.kind not in _MAKE_SCORES and value.type.is_tensor and value.dtype.kind not in "biu":
            pending += [operand for operand in value.node.operands if operand not in seen]
            seen.update(value.node.operands)
    return False


def _uniform(value: Value) -> np.ndarray | None:
    """Return the one element that a value repeats, if that is plain to see."""
    while repeat := value.made_by("Expand"):
        value = repeat.input(0)
    return value.array.reshape(()) if value.weight and value.size == 1 else None


def _is_zero(element: np.ndarray | None) -> bool:
    return element is not None and bool(element == 0)
