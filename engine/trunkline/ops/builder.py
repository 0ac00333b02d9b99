"""Builds graphs. Every node that goes in is lowered, typed, folded if constant, merged with its twin and rewritten."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trunkline.errors import Fail, InvalidArgument, InvalidGraph, TrunklineError
from trunkline.graph import UNKNOWN, Dim, Expr, Graph, Node, Type, Unknown, Value, facts, ir
from trunkline.graph.dims import is_symbol, symbols_in
from trunkline.graph.facts import Facts
from trunkline.graph.tensors import element_type_of
from trunkline.ops import standard
from trunkline.ops.evaluate import evaluate
from trunkline.ops.registry import INTERNAL, Definition, find
from trunkline.weights import Weight, intern

Operand: TypeAlias = Value | np.ndarray | np.generic | float | int | Sequence[Dim] | None
Rule: TypeAlias = Callable[["Builder", Node], Value | list[Value] | None]
"""Returns what replaces the node's outputs, or None to keep it. It may raise `Decline` or `Unknown`."""

_LARGEST_CONTENT = 64
_FREELY_FOLDED_BYTES = 1 << 20
_FOLDING_GROWTH = 16


class Decline(Exception):
    """A rewrite nearly matched. The text tells users what stood in the way."""


class _Bug(Fail):
    pass


class Builder:
    def __init__(
        self,
        known: Facts,
        rules: Mapping[str, Sequence[Rule]] | None = None,
        *,
        unfolded: Collection[str] = (),
        data_decides_sizes: bool = True,
    ) -> None:
        """Without `data_decides_sizes`, an output with a size of its own is left untyped instead of given a symbol."""
        self.facts = known
        self.declined: list[str] = []
        self._rules = rules or {}
        self._unfolded = unfolded
        self._data_decides_sizes = data_decides_sizes
        self._twins: dict[Hashable, list[Value]] = {}
        self._constants: dict[str, Value] = {}
        self._uses: Counter[Value] = Counter()
        self._symbol_sources: dict[str, Value] = {}
        self._admitted: dict[tuple[Dim, ...], tuple[Dim, ...]] = {}
        self._context = Node("")

    def op(self, op: str, *inputs: Operand, domain: str = "", **attrs: Any) -> Value:
        """One node of the newest opset. A float input takes the other inputs' dtype; ints and lists become int64."""
        return self.multi(op, 1, *inputs, domain=domain, **attrs)[0]

    def multi(self, op: str, outputs: int, *inputs: Operand, domain: str = "", **attrs: Any) -> list[Value]:
        values = [self._operand(operand, inputs) for operand in inputs]
        while values and values[-1] is None:
            values.pop()
        name, priority = self._context.name, self._context.priority
        with self.facts.in_force():
            return self._add(Node(op, tuple(values), attrs, (UNKNOWN,) * outputs, domain, name=name, priority=priority))

    def constant(self, values: ArrayLike | Weight, dtype: DTypeLike | None = None) -> Value:
        weight = values if isinstance(values, Weight) else intern(np.asarray(values, dtype))
        return self._constants.get(weight.key) or self._constants.setdefault(weight.key, ir.constant(weight))

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        return value if value.dtype == dtype else self.op("Cast", value, to=element_type_of(np.dtype(dtype)))

    def sizes(self, content: np.ndarray | Sequence[Dim], dtype: DTypeLike = np.int64) -> Value:
        """A tensor of sizes, which the run computes from its shapes without touching any data."""
        content = np.array(content, object)
        if not (symbols := symbols_in(content.flat)):
            return self.constant(content, dtype)
        if not self.facts.speculate:
            raise Unknown  # this graph's symbols will not outlive it
        sources = [self._symbol_sources[name] for name in sorted(symbols & self._symbol_sources.keys())]
        shape, dims = content.shape, tuple(content.flat)
        return self.op("Sizes", *dict.fromkeys(sources), domain=INTERNAL, dims=dims, shape=shape, dtype=np.dtype(dtype))

    def witnesses(self) -> list[Value]:
        """The values that show the sizes which the data decides and about which something was guessed."""
        guessed = self.facts.guessed_about()
        return [value for name, value in self._symbol_sources.items() if name in guessed]

    def used_once(self, value: Value) -> bool:
        """Whether absorbing `value` into its user saves computing it. A matter of speed: it stays if others need it."""
        return self._uses[value] <= 1

    def inline(self, graph: Graph, inputs: Sequence[Value], *, keep_types: bool = False) -> dict[Value, Value]:
        """Copies `graph` in, reading `inputs`. Returns what each of its values became."""
        became = dict(zip(graph.inputs, inputs, strict=True))
        became.update(
            (value, self.constant(value.weight)) for value in graph.uses if value.weight and value not in became
        )
        outer, uses = self._context, graph.uses
        with self.standing_for(outer):
            for node in graph.nodes:
                self._context = node if node.name or not outer.name else outer
                inputs_now = tuple([value and became[value] for value in node.inputs])
                results = self._add(node.reading(inputs_now, self._context.name), keep_types)
                for old, new in zip(node.outputs, results):
                    became[old] = new
                    # A node that dissolves into its own input no longer reads it.
                    self._uses[new] = self._uses.get(new, 0) + uses.get(old, 0) - (new in inputs_now)
        return became

    @contextmanager
    def standing_for(self, node: Node) -> Iterator[None]:
        """What is built here takes the node's name, for errors and profiles, and its priority."""
        outer = self._context
        self._context = node if node.name or not outer.name else outer
        try:
            with self.facts.in_force():
                yield
        finally:
            self._context = outer

    def _operand(self, operand: Operand, inputs: Sequence[Operand]) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(operand)
        if isinstance(operand, float):
            dtypes = (value.dtype for value in inputs if isinstance(value, Value) and value.dtype != bool)
            return self.constant(operand, next(dtypes, np.float32))
        return self.sizes(np.array(operand, object))

    def _add(self, node: Node, typed: bool = False) -> list[Value]:
        definition = find(node)
        if definition is not None:
            node.attrs = definition.defaults | dict(node.attrs)
        pure = definition is None or (definition.pure and not ir.subgraphs(node))
        key = (node.kind, id(definition), node.inputs, len(node.types), _frozen(node.attrs)) if pure else node
        if key not in self._twins:
            try:
                self._twins[key] = self._simplest(node, definition, typed)
            except (TypeError, AttributeError, _Bug) as error:
                # What a malformed node leads to, but so does a mistake in the engine, which must not pass for one.
                if flaw := standard.flaw_of(node):
                    raise InvalidArgument(f"{node}: {flaw}") from error
                if isinstance(error, _Bug):
                    raise
                raise _Bug(f"internal error at {node}: {error!r}") from error
            except (ValueError, LookupError, ArithmeticError) as error:
                if isinstance(error, TrunklineError):
                    raise
                raise InvalidArgument(f"{node}: {error}") from error
        return self._twins[key]

    def _simplest(self, node: Node, definition: Definition | None, typed: bool) -> list[Value]:
        if definition and node.version is not None and not typed:
            definition.check_call(node)
        if definition is None or definition.lowers:
            return (not typed and self._lower(node, definition)) or node.outputs
        if not typed:
            node.types = self._infer(node, definition)
        if known := self._fold(node, definition) or self._from_shapes(node, definition):
            return known
        self._note_symbols(node)
        return self._rewrite(node) or node.outputs

    def _lower(self, node: Node, definition: Definition | None) -> list[Value] | None:
        try:
            if definition is None:
                body = standard.function_body(node)
                became = self.inline(body, node.operands)
                return [became[value] for value in body.outputs]
            result = definition.function(self, *node.inputs, **definition.keywords(node))
        except Unknown:
            node.types = (UNKNOWN,) * len(node.types)
            return None
        values = [result] if isinstance(result, Value) else list(result[: len(node.types)])
        if len(values) < len(node.types):
            raise InvalidGraph(f"{node} names {len(node.types)} outputs, but the operator has {len(values)}")
        return values

    def _infer(self, node: Node, definition: Definition) -> tuple[Type, ...]:
        typed = all(value.type.is_known for value in node.operands)
        for rule in filter(None, (definition.shape, standard.infer) if typed else ()):
            try:
                result = rule(node)
                types = ([result] if isinstance(result, Type) else list(result)) + [UNKNOWN] * len(node.types)
                return tuple(self._admit(type, node) for type in types[: len(node.types)])
            except Unknown:
                continue
        return (UNKNOWN,) * len(node.types)

    def _admit(self, type: Type, node: Node) -> Type:
        if type.dims is None:
            return type
        if (dims := self._admitted.get(given := tuple(type.dims))) is None:
            dims = tuple(dim if isinstance(dim, Expr) else int(dim) for dim in given)
            if not self._data_decides_sizes and not symbols_in(dims) <= node.given_symbols:
                return Type(type.dtype, None)
            for dim in dims:
                facts.require_at_least(dim, 0, f"an output would have shape {list(dims)}")
            if self.facts.speculate:  # kernels rely on this: only a literal 0 makes a tensor empty
                # A run checks each symbol as it reads it. A size that cannot be positive, such as 1 - n, is 0.
                dims = tuple(dim if is_symbol(dim) or facts.guess_at_least(dim, 1) else 0 for dim in dims)
            self._admitted[given] = dims
        return Type(type.dtype, dims, type.content if node.kind == f"{INTERNAL}.Sizes" else None)

    def _note_symbols(self, node: Node) -> None:
        """Remembers which value first shows each size that the data decides."""
        seen = node.given_symbols
        for slot, type in enumerate(node.types):
            for dim in () if type.symbols <= seen else type.dims or ():
                if is_symbol(dim) and str(dim) not in seen:
                    self._symbol_sources.setdefault(str(dim), Value(node, slot))

    def _fold(self, node: Node, definition: Definition) -> list[Value] | None:
        weights = [value.node.weight for value in node.operands]
        if not (weights and all(weights) and definition.pure) or node.op in self._unfolded or ir.subgraphs(node):
            return None
        if all(type.is_tensor and not symbols_in(type.dims or ()) for type in node.types):
            made = sum(int(value.size) * value.dtype.itemsize for value in node.outputs)
            if made > _FREELY_FOLDED_BYTES + _FOLDING_GROWTH * sum(weight.nbytes for weight in weights if weight):
                return None
        results = evaluate(
            node, definition, [value and value.array for value in node.inputs], definition.keywords(node)
        )
        return [self.constant(r) for r in results] if all(isinstance(r, np.ndarray) for r in results) else None

    def _from_shapes(self, node: Node, definition: Definition) -> list[Value] | None:
        output = node.output
        try:
            if definition.content is None or output.dtype.kind not in "ib" or output.size > _LARGEST_CONTENT:
                return None
            if any(value.weight and value.size > _LARGEST_CONTENT for value in node.operands):
                return None
            content = np.asarray(definition.content(node), object).reshape([int(dim) for dim in output.shape])
            node.types = (Type(output.dtype, output.shape, content),)
            return [self.sizes(content, output.dtype)]
        except (Unknown, OverflowError):
            return None

    def _rewrite(self, node: Node) -> list[Value] | None:
        for rule in self._rules.get(node.kind, ()):
            try:
                if (result := rule(self, node)) is not None:
                    return [result] if isinstance(result, Value) else result
            except Decline as reason:
                self.declined.append(f"{node}: {reason}")
            except Unknown:
                pass
        return None


def _frozen(attrs: Mapping[str, Any]) -> Hashable:
    """By `repr`, since `==` would not tell 0.0 from -0.0."""
    if not attrs:
        return ()
    return tuple(
        (
            name,
            intern(value).key if isinstance(value, np.ndarray) else value if isinstance(value, Graph) else repr(value),
        )
        for name, value in sorted(attrs.items())
    )
