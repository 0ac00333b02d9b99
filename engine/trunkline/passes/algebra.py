"""Identities that hold exactly, for every input."""

from trunkline.graph import Node, Value
from trunkline.ops.builder import Builder
from trunkline.passes.rewrite import Rules

RULES = Rules()
_NEUTRAL = {"Mul": 1, "Div": 1, "And": True, "Or": False}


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


@RULES.on("If")
def constant_branch(g: Builder, node: Node) -> list[Value] | None:
    if (condition := scalar_of(node.input(0))) is None:
        return None
    branch = node.attrs["then_branch" if condition else "else_branch"]
    became = g.inline(branch, node.operands[1:])
    return [became[value] for value in branch.outputs][: len(node.types)]
