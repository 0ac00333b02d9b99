"""Fused expressions: what one element of a kernel's result is, in terms of elements of its operands."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node, Value
from trunkline.graph.dims import product
from trunkline.passes.fusion import Group
from trunkline.providers.strided import View


@dataclass(frozen=True, eq=False)
class Term:
    """`op` is an ONNX operator, `Load` (of `view`), `Number`, `Size` (a `Dim` as `dtype`) or `Anchor`.

    `Anchor` is the element that the product or convolution before an epilogue has just made. A `Lookup` has its
    table as `number`.
    """

    op: str
    dtype: np.dtype
    args: tuple["Term", ...] = ()
    view: View | None = None
    number: Any = None

    @staticmethod
    def load(view: View) -> "Term":
        return Term("Load", view.dtype, view=view)

    @staticmethod
    def of(op: str, *args: "Term") -> "Term":
        return Term(op, args[-1].dtype, args)

    def walk(self, stop_at: Collection["Term"] = ()) -> Iterator["Term"]:
        """This term and those below it, each once, operands first."""
        return self._walk({*stop_at})

    def _walk(self, seen: set["Term"]) -> Iterator["Term"]:
        if self not in seen:
            seen.add(self)
            for arg in self.args:
                yield from arg._walk(seen)
            yield self

    def with_leaves(self, replacement: Callable[["Term"], "Term"]) -> "Term":
        new: dict[Term, Term] = {}
        for term in self.walk():
            new[term] = replace(term, args=tuple(new[arg] for arg in term.args)) if term.args else replacement(term)
        return new[self]

    @property
    def loads(self) -> dict["Term", View]:
        return {term: term.view for term in self.walk() if term.view}


def mean(total: Term, count: Dim) -> Term:
    return Term.of("Div", total, Term("Size", total.dtype, number=count))


def expression(group: Group, view_of: Callable[[Value], View], anchor: Term | None = None) -> Term:
    """The group's result. `view_of` gives each operand as the kernel will index it."""
    terms: dict[Value, Term] = {}
    if group.anchor:
        terms[group.anchor.output] = anchor or Term("Anchor", group.anchor.output.dtype)

    # Every layer of a quantised model has its own scales. Compiled in, they would give each its own kernels.
    calibrated = any(map(_crosses_levels, group.nodes))

    def term(value: Value) -> Term:
        if value not in terms:
            scalar = value.weight and value.size == 1 and not (calibrated and value.array.item() != 0)
            terms[value] = (
                Term("Number", value.dtype, number=value.array.item()) if scalar else Term.load(view_of(value))
            )
        return terms[value]

    for node in group.nodes:
        reduces = node.op.startswith("Reduce")
        args = tuple(map(term, node.operands[:1] if reduces else node.operands))
        if node.op == "ReduceMean":
            count = product(group.domain[axis] for axis in group.reduced or ())
            terms[node.output] = mean(Term.of("ReduceSum", *args), count)
        else:
            terms[node.output] = Term(node.op, node.output.dtype, args, number=node.attrs.get("table"))
    return terms[group.output]


def _crosses_levels(node: Node) -> bool:
    return node.op == "Round" or (node.op == "Cast" and node.input(0).dtype in (np.int8, np.uint8))
