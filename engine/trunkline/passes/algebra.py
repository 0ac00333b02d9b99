"""Identities that hold exactly, for every input."""

import math

from trunkline.graph import Node, Value, facts
from trunkline.ops.builder import Builder
from trunkline.ops.pooling import spatial_axes
from trunkline.ops.windows import window_of
from trunkline.passes.rewrite import Rules

RULES = Rules()
_NEUTRAL = {"Mul": 1, "Div": 1, "And": True, "Or": False}
_VAST_WINDOW = 1 << 18


def scalar_of(value: Value) -> float | None:
    """The number that a one-element constant holds."""
    return value.array.item() if value.weight and value.size == 1 else None


@RULES.on("Cast")
def cast_to_same_type(g: Builder, node: Node) -> Value | None:
    return node.input(0) if node.input(0).dtype == node.output.dtype else None


@RULES.on(*_NEUTRAL)
def neutral_operand(g: Builder, node: Node) -> Value | None:
    a, b = node.operands
    for kept, other in [(a, b)] if node.op == "Div" else [(a, b), (b, a)]:
        if scalar_of(other) == _NEUTRAL[node.op] and kept.shape == node.output.shape:
            return kept
    return None


@RULES.on("Where")
def constant_condition(g: Builder, node: Node) -> Value | None:
    condition = scalar_of(node.input(0))
    chosen = node.input(1 if condition else 2)
    return chosen if condition is not None and chosen.shape == node.output.shape else None


@RULES.on("AveragePool", "MaxPool")
def window_over_everything(g: Builder, node: Node) -> Value | None:
    """Some networks pool globally with `ceil_mode` and a window far too large to pad the input to."""
    x, window = node.input(0), window_of(node)
    if len(node.types) > 1 or window.extents != window.kernel or {*window.pads_before, *window.pads_after} != {0}:
        return None
    covers = facts.guess_at_least if math.prod(window.kernel) >= _VAST_WINDOW else facts.proven_at_least
    if not all(map(covers, window.kernel, x.shape[2:])) or not all(
        facts.proven_at_least(size, 1) for size in x.shape[2:]
    ):
        return None
    return g.op("ReduceMax" if node.op == "MaxPool" else "ReduceMean", x, spatial_axes(x))


@RULES.on("If")
def constant_branch(g: Builder, node: Node) -> list[Value] | None:
    if (condition := scalar_of(node.input(0))) is None:
        return None
    branch = node.attrs["then_branch" if condition else "else_branch"]
    became = g.inline(branch, node.operands[1:])
    return [became[value] for value in branch.outputs][: len(node.types)]
