"""Gives values of the engine's graph names in a draft, writing nodes for those that the file never computed."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from trunkline.graph import Dim, Graph, Value
from trunkline.graph.dims import Expr
from trunkline.ops.builder import Decline
from trunkline.ops.reshaping import permutation
from trunkline.ops.sizes import SIZES
from trunkline.tools.draft import Draft, Patch

# Those whose inputs and attributes are the same from opset 11 on.
_PLAIN = frozenset({"Add", "And", "Div", "Equal", "Gather", "Greater", "Less", "MatMul", "Max", "Min", "Mul", "Neg"})
_PLAIN |= {"Not", "Or", "Range", "Slice", "Sub", "Where", "Cast", "Concat", "Expand"}
LEAST_OPSET = 11


class Speller:
    """Replaces nodes of a draft. Go through the file in order: what was written for one node serves the later ones."""

    def __init__(self, draft: Draft, graph: Graph) -> None:
        self.draft = draft
        self._places = {name: place for place, node in enumerate(draft.nodes) for name in node.output}
        self._names: dict[Value, str] = {}
        known = {*self._places, *draft.arrays, *(value.node.name for value in graph.inputs)}
        for name in sorted(graph.names.keys() & known, key=lambda name: (self._places.get(name, -1), name)):
            self._names.setdefault(graph.names[name], name)
        self._carriers = {
            dim: (self._names[value], axis)
            for value in reversed(self._names)
            for axis, dim in enumerate(value.type.dims or ())
        }
        self._written: dict[object, str] = {}
        self._replacements: dict[int, list[NodeProto]] = {}
        self._pending: dict[object, str] = {}
        self._place = 0
        self.patch = Patch(draft)

    def is_named(self, value: Value) -> bool:
        return value in self._names

    def place_of(self, value: Value) -> int:
        return self._places.get(self._names.get(value, ""), -1)

    def begin(self, replaced: Value) -> None:
        self._place, self.patch, self._pending = self.place_of(replaced), Patch(self.draft), {}
        if self._place < 0 or self._place in self._replacements:
            raise Decline("it is inside a function or a larger operator")
        if len(self.draft.nodes[self._place].output) > 1:
            raise Decline("its operator has other outputs too")

    def finish(self) -> None:
        self._replacements[self._place] = self.patch.giving(self.draft.nodes[self._place].output[0])
        self._written |= self._pending

    def apply(self) -> None:
        nodes = self.draft.nodes
        self.draft.nodes = [new for place, old in enumerate(nodes) for new in self._replacements.get(place, [old])]
        self.draft.prune()

    def once(self, op: str, *inputs: str | Sequence[int] | int, **attrs: object) -> str:
        """A node that several layers may need."""
        key = (op, repr(inputs), repr(attrs))
        if key not in self._written and key not in self._pending:
            operands = (each if isinstance(each, str) else np.array(each, np.int64) for each in inputs)
            self._pending[key] = self.patch.op(op, *operands, **attrs)
        return self._written.get(key) or self._pending[key]

    def number(self, number: float) -> str:
        key = ("number", number)
        return self._written.get(key) or self._written.setdefault(key, self.draft.constant(np.float32(number)))

    def name(self, value: Value) -> str:
        if self.is_named(value) and self.place_of(value) < self._place:
            return self._names[value]
        node = value.node
        if value.weight:
            return self._written.get(value) or self._written.setdefault(value, self.draft.constant(value.array))
        if node.kind == SIZES and value.dtype == np.int64:
            sizes = self.sizes(list(value.content.flat))
            is_flat = value.rank == 1 and isinstance(sizes, str)
            return str(sizes) if is_flat else self.once("Reshape", sizes, [int(size) for size in value.shape])
        if node.kind == "Reshape":
            return self.once("Reshape", self.name(node.input(0)), self.sizes(value.shape))
        if node.kind == "Transpose":
            return self.once("Transpose", self.name(node.input(0)), perm=list(permutation(node)))
        if node.kind in _PLAIN and self.draft.opset >= LEAST_OPSET:
            attrs = {name: node.attrs[name] for name in ("axis", "to") if name in node.attrs}
            return self.once(node.op, *(self.name(each) if each else "" for each in node.inputs), **attrs)
        raise Decline(f"it needs the result of a {node.op} that the file does not name")

    def sizes(self, dims: Sequence[Dim]) -> str | list[int]:
        if all(isinstance(dim, int) for dim in dims):
            return [int(dim) for dim in dims]
        return self.once("Concat", *map(self._size, dims), axis=0)

    def _size(self, dim: Dim) -> str | list[int]:
        if isinstance(dim, int):
            return [dim]
        if dim in self._carriers and self._places.get(self._carriers[dim][0], -1) < self._place:
            name, axis = self._carriers[dim]
            return self.once("Gather", self.once("Shape", name), [axis])
        if list(dim.terms.values()) == [1] and len(next(iter(dim.terms))) == 1:
            raise Decline("it needs a size that no earlier tensor has")
        total: str | list[int] = [0]
        for monomial, factor in dim.terms.items():
            term: str | list[int] = [factor]
            for atom in monomial:
                term = self.once("Mul", term, self._size(Expr({(atom,): 1})))
            total = self.once("Add", total, term)
        return total
