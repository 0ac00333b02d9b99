"""Finds GELU and layer normalisation by what they compute, not by how an exporter spelled them.

A candidate is smooth arithmetic on one tensor and constants. Such a function is settled by its values on a spread of
probes, so the candidate is run on some and compared with the real thing.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import erf

from trunkline.graph import Graph, Node, Value
from trunkline.ops.evaluate import evaluate
from trunkline.ops.reductions import reduced_axes
from trunkline.ops.registry import find
from trunkline.passes.algebra import scalar_of

_SMOOTH = frozenset({"Add", "Div", "Erf", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub", "Tanh"})
_MEANS = frozenset({"ReduceMean", "ReduceSum"})
_LONGEST = 24
_GRID = np.concatenate([np.linspace(-8, 8, 257), [-1e4, -100, -20, 20, 100, 1e4]]).astype(np.float32)
_GELUS = {
    "erf": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


class Gelu(NamedTuple):
    x: Value
    y: Value
    form: str
    """`erf` or `tanh`."""


class Norm(NamedTuple):
    """Over the last axis."""

    x: Value
    y: Value
    scale: np.ndarray
    bias: np.ndarray
    epsilon: float


def recognise(graph: Graph) -> list[Gelu | Norm]:
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.operands:
            readers[value].append(node)
    found: list[Gelu | Norm | None] = []
    for x in readers:
        # Both read their input at least twice.
        if not x.weight and x.type.is_tensor and x.dtype == np.float32 and x.rank and len(readers[x]) > 1:
            found += _gelu(x, _function_of(x, readers, 1)), _norm(x, _function_of(x, readers, x.shape[-1]))
    return [each for each in found if each]


def _function_of(x: Value, readers: dict[Value, list[Node]], width: object) -> list[Node]:
    """The nodes that compute from `x` alone, with constants of one value or, along the last axis, of `width`."""

    def fits(node: Node) -> bool:
        if not node.output.type.is_tensor or node.output.rank != x.rank or node.output.dtype != x.dtype:
            return False
        if node.kind in _MEANS:
            return width != 1 and node.input(0) in inside and _over_last_axis(node)
        constants = [value for value in node.operands if value not in inside]
        return node.kind in _SMOOTH and all(
            value.weight and (value.size == 1 or value.size == value.shape[-1] == width) for value in constants
        )

    values, inside = [x], {x}
    for value in values:
        for node in readers.get(value, ()):
            if len(values) <= _LONGEST and node.output not in inside and fits(node):
                values.append(node.output)
                inside.add(node.output)
    return [value.node for value in values[1:]]


def _over_last_axis(node: Node) -> bool:
    stated = all(value.weight for value in node.operands[1:])
    return stated and tuple(reduced_axes(node)) == (node.output.rank - 1,)


def _results(x: Value, nodes: list[Node], rows: np.ndarray) -> Iterator[tuple[Value, np.ndarray]]:
    """What each node of the shape of `x` makes of these rows, the last node first."""
    known = {x: rows.reshape(rows.shape if x.rank == 1 else (*[1] * (x.rank - 2), *rows.shape))}
    for node in nodes:
        definition = find(node)
        assert definition is not None
        inputs = [value.array if value.weight else known[value] for value in node.operands]
        if node.kind in _MEANS:
            known[node.output] = (np.mean if node.op == "ReduceMean" else np.sum)(inputs[0], axis=-1, keepdims=True)
        else:
            (known[node.output],) = evaluate(node, definition, inputs, definition.keywords(node))
    outputs = (node.output for node in reversed(nodes) if node.output.shape == x.shape)
    return ((value, known[value].reshape(rows.shape)) for value in outputs if known[value].size == rows.size)


def _gelu(x: Value, nodes: list[Node]) -> Gelu | None:
    if not any(node.kind in ("Erf", "Tanh") for node in nodes):
        return None
    for y, values in _results(x, nodes, _GRID[None]):
        for form, gelu in _GELUS.items():
            if np.allclose(values, gelu(_GRID.astype(np.float64)), rtol=2e-6, atol=2e-6):
                return Gelu(x, y, form)
    return None


def _norm(x: Value, nodes: list[Node]) -> Norm | None:
    width, epsilon = x.shape[-1], _epsilon(nodes)
    if epsilon is None or not isinstance(width, int) or width < 2:
        return None
    # Rows of every size, down to those where epsilon decides.
    sizes = np.array([[100], [1], [1], [1e-2], [math.sqrt(epsilon)], [math.sqrt(epsilon) / 4]])
    rows = ((np.random.default_rng(0).standard_normal((len(sizes), width)) + 0.5) * sizes).astype(np.float32)
    centred = rows - rows.mean(axis=1, keepdims=True, dtype=np.float64)
    standard = centred / np.sqrt(np.mean(centred**2, axis=1, keepdims=True) + epsilon)
    vectors = [v.array.ravel() for node in nodes for v in node.operands if v.weight and v.size == width]
    scales, biases = [*vectors, np.ones(width, np.float32)], [*vectors, np.zeros(width, np.float32)]
    for y, values in _results(x, nodes, rows):
        for scale, bias in ((scale, bias) for scale in scales for bias in biases):
            if (np.abs(values - standard * scale - bias) <= 1e-5 * (np.abs(scale) + np.abs(bias))).all():
                return Norm(x, y, scale, bias, epsilon)
    return None


def _epsilon(nodes: list[Node]) -> float | None:
    """The number added to the variance, before its root is taken."""
    sums = (node.input(0).made_by("Add") for node in nodes if node.kind in ("Sqrt", "Pow"))
    numbers = (scalar_of(value) for total in sums if total for value in total.operands)
    return next((number for number in numbers if number and number > 0), None)
