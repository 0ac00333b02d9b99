"""Einsum, as transposes, sums and matrix products, taken left to right."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from trunkline.graph import Dim, Node, Type, Unknown, Value, facts
from trunkline.ops.builder import Builder
from trunkline.ops.registry import INTERNAL, lowering, op
from trunkline.ops.widening import widen

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class Term(NamedTuple):
    """A value and a label for each axis: a letter, or for an ellipsis the axis's place from its end."""

    value: Value
    labels: list[str]


def _labels(term: str, rank: int | None, broadcast: int = 0) -> list[str]:
    if (match := _TERM.fullmatch(term)) is None:
        raise ValueError(f"{term!r} is not a term of an equation")
    before, ellipsis, after = match.groups()
    hidden = broadcast if rank is None else rank - len(before) - len(after)
    if rank is not None and (hidden < 0 or (hidden and not ellipsis)):
        raise ValueError(f"term {term!r} does not fit an input of rank {rank}")
    return [*before, *(map(str, range(-hidden, 0)) if ellipsis else ()), *after]


def _parse(equation: str, inputs: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(inputs):
        raise ValueError(f"the equation has {len(terms)} terms for {len(inputs)} inputs")
    labels = [_labels(term, value.rank) for term, value in zip(terms, inputs)]
    counts = Counter(label for term in labels for label in term)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = _labels(right, None, sum(not label.isalpha() for label in counts))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ValueError(f"output {right!r} repeats a label or has one that no input has")
    return labels, output


def _diagonal_type(node: Node) -> Type:
    x, axes = node.input(0), node.attrs["axes"]
    size = facts.require_equal(x.shape[axes[0]], x.shape[axes[1]], "axes with one label differ in size")
    return Type(x.dtype, (*(dim for axis, dim in enumerate(x.shape) if axis not in axes), size))


@op("Diagonal", domain=INTERNAL, shape=_diagonal_type)
def diagonal(x: np.ndarray, *, axes: tuple[int, int]) -> np.ndarray:
    return np.diagonal(x, 0, *axes).copy()


def _without_repeats(b: Builder, term: Term) -> Term:
    for label in term.labels:
        if len(axes := [axis for axis, other in enumerate(term.labels) if other == label][:2]) == 2:
            rest = [other for axis, other in enumerate(term.labels) if axis not in axes]
            value = b.op("Diagonal", term.value, domain=INTERNAL, axes=tuple(axes))
            return _without_repeats(b, Term(value, [*rest, label]))
    return term


def _summed_down_to(b: Builder, term: Term, needed: Collection[str]) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    kept = [label for label in term.labels if label in needed]
    return Term(b.op("ReduceSum", term.value, axes, keepdims=0), kept) if axes else term


def _ordered(b: Builder, term: Term, labels: Sequence[str]) -> Value:
    perm = tuple(term.labels.index(label) for label in labels)
    return term.value if perm == tuple(range(len(perm))) else b.op("Transpose", term.value, perm=perm)


def _sizes(b: Builder, term: Term, labels: Sequence[str]) -> Value:
    return b.op("Gather", b.op("Shape", term.value), np.array([term.labels.index(x) for x in labels], np.int64))


def _as_matrices(b: Builder, term: Term, batch: list[str], rows: list[str], columns: list[str]) -> Value:
    value = _ordered(b, term, batch + rows + columns)
    if len(rows) == len(columns) == 1:
        return value
    merged = (b.op("ReduceProd", _sizes(b, term, group)) for group in (rows, columns))
    return b.op("Reshape", value, b.op("Concat", _sizes(b, term, batch), *merged, axis=0), allowzero=1)


def _broadcasts(a: Dim, b: Dim) -> bool:
    if a != b and 1 in (a, b):
        return True
    if isinstance(a - b, int) or (facts.guess_at_least(a, b) and facts.guess_at_least(b, a)):
        return False
    raise Unknown


def _contracted(b: Builder, left: Term, right: Term, needed: set[str]) -> Term:
    # An axis of size 1 broadcasts, so the other operand can be summed along it alone.
    sizes = [dict(zip(term.labels, term.value.shape)) for term in (left, right)]
    shared = {
        x for x in left.labels if x in right.labels and (x in needed or not _broadcasts(sizes[0][x], sizes[1][x]))
    }
    left, right = (_summed_down_to(b, term, needed | shared) for term in (left, right))
    batch = [label for label in left.labels if label in right.labels and label in needed]
    inner = [label for label in left.labels if label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    y = b.op("MatMul", _as_matrices(b, left, batch, rows, inner), _as_matrices(b, right, batch, inner, columns))
    if not len(rows) == len(columns) == 1:
        parts = (b.op("Shape", y, end=len(batch)), _sizes(b, left, rows), _sizes(b, right, columns))
        y = b.op("Reshape", y, b.op("Concat", *parts, axis=0), allowzero=1)
    return Term(y, batch + rows + columns)


@lowering("Einsum", since=12)
def einsum(b: Builder, *inputs: Value, equation: str) -> Value:
    labels, output = _parse(equation, inputs)
    result, *rest = (_without_repeats(b, Term(widen(b, value), term)) for value, term in zip(inputs, labels))
    for position, term in enumerate(rest):
        result = _contracted(b, result, term, set(output).union(*labels[position + 2 :]))
    return b.cast(_ordered(b, _summed_down_to(b, result, output), output), inputs[0].dtype)
