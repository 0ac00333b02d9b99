"""An immutable dataflow graph. Edges point only from users to producers, so dropping a graph frees its weights."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from trunkline.graph.dims import Dim, Unknown, product, symbols_in
from trunkline.weights import Weight

_serials = count()


@lru_cache(maxsize=1024)
def _symbols_of(dims: tuple[Dim, ...]) -> frozenset[str]:
    return frozenset(symbols_in(dims))


@dataclass(frozen=True, slots=True, eq=False)
class Type:
    """What is known of a value. Strings have dtype `object`."""

    dtype: np.dtype | None
    dims: tuple[Dim, ...] | None
    content: np.ndarray | None = None
    """For a small integer tensor computed from shapes: its elements, as an object array of `Dim`."""
    symbols: frozenset[str] = field(init=False, repr=False)
    """Those in `dims` and in `content`."""

    def __post_init__(self) -> None:
        dims = self.dims or ()
        object.__setattr__(self, "symbols", _symbols_of((*dims, *(() if self.content is None else self.content.flat))))

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not None and self.dims is not None

    @property
    def is_known(self) -> bool:
        return self.is_tensor or self is OPAQUE


UNKNOWN = Type(None, None)
OPAQUE = Type(None, None)
"""A sequence, a map or an empty optional: known not to be a tensor."""


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One operator applied. Graph inputs and constants are nodes too, with no place in `Graph.nodes`."""

    op: str
    inputs: tuple["Value | None", ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    types: tuple[Type, ...] = (UNKNOWN,)
    domain: str = ""
    version: int | None = None
    """The opset that the file imports; None for the newest."""
    name: str = ""
    captures: int = 0
    """How many of the last inputs are outer values that the subgraphs read, as their own last inputs."""
    priority: int = 0
    weight: Weight | None = None
    serial: int = field(default_factory=_serials.__next__, init=False)
    kind: str = field(init=False)
    """`Add`, or `com.microsoft.Gelu`: what rules and providers match on."""

    def __post_init__(self) -> None:
        self.kind = f"{self.domain}.{self.op}" if self.domain else self.op

    def reading(self, inputs: tuple["Value | None", ...], name: str | None = None) -> "Node":
        """A copy with other inputs. Every pass makes one of each node, and `dataclasses.replace` is slow."""
        name = self.name if name is None else name
        return Node(
            self.op, inputs, self.attrs, self.types, self.domain, self.version, name, self.captures, self.priority
        )

    @property
    def outputs(self) -> list["Value"]:
        return [self.output] if len(self.types) == 1 else [Value(self, slot) for slot in range(len(self.types))]

    @property
    def output(self) -> "Value":
        return tuple.__new__(Value, (self, 0))  # three times as fast as `Value(self, 0)`

    @property
    def operands(self) -> list["Value"]:
        """The inputs that are present."""
        return [*filter(None, self.inputs)]

    @property
    def given_symbols(self) -> frozenset[str]:
        """The sizes that a run knows once it has the operands."""
        return frozenset[str]().union(*[value.type.symbols for value in self.operands])

    @property
    def found_symbols(self) -> set[str]:
        """The outputs' other sizes, which only running the node may tell."""
        return symbols_in(dim for value in self.outputs for dim in value.shape) - self.given_symbols

    def input(self, position: int) -> "Value":
        value = self.optional(position)
        if value is None:
            raise ValueError(f"input {position} is missing")
        return value

    def optional(self, position: int) -> "Value | None":
        return self.inputs[position] if position < len(self.inputs) else None

    def __repr__(self) -> str:
        return f"{self.op} node {self.name!r}" if self.name else f"{self.op} node"


class Value(NamedTuple):
    """One output of a node. Asking for what is not known raises `Unknown`, so rules need no checks of their own."""

    node: Node
    slot: int = 0

    @property
    def type(self) -> Type:
        return self.node.types[self.slot]

    @property
    def dtype(self) -> np.dtype:
        if (dtype := self.type.dtype) is None:
            raise Unknown
        return dtype

    @property
    def shape(self) -> tuple[Dim, ...]:
        if (dims := self.type.dims) is None:
            raise Unknown
        return dims

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def weight(self) -> Weight | None:
        return self.node.weight

    @property
    def array(self) -> np.ndarray:
        """The values of a constant."""
        if self.node.weight is None:
            raise Unknown
        return self.node.weight.array

    @property
    def content(self) -> np.ndarray:
        """The elements of a constant, or of a tensor computed from shapes, as an object array."""
        return self.array.astype(object) if self.type.content is None else self.type.content

    def made_by(self, *kinds: str) -> Node | None:
        return self.node if self.node.kind in kinds else None


def placeholder(name: str, type: Type = UNKNOWN) -> Value:
    return Node("Input", types=(type,), name=name).output


def constant(weight: Weight) -> Value:
    return Node("Constant", types=(Type(weight.dtype, weight.shape),), weight=weight).output


@dataclass(frozen=True, eq=False)
class Graph:
    """Whatever `outputs` need, back to `inputs`. Inputs may be any values, so a part of a graph is a graph."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    names: Mapping[str, Value] = field(default_factory=dict)
    witnesses: Sequence[Value] = ()
    """Computed even if nothing reads them, since their sizes tell a run whether the graph's guesses hold."""

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.outputs, *self.witnesses], set(self.inputs))

    @cached_property
    def uses(self) -> Counter[Value]:
        """How often each value is read; being an output or a witness counts."""
        return Counter([*(value for node in self.nodes for value in node.operands), *self.outputs, *self.witnesses])

    def weights(self) -> set[Weight]:
        own = {value.weight for value in self.uses if value.weight}
        return own.union(*(body.weights() for node in self.nodes for body in subgraphs(node).values()))


def subgraphs(node: Node) -> dict[str, Graph]:
    return {name: attr for name, attr in node.attrs.items() if isinstance(attr, Graph)} if node.attrs else {}


def ancestors(values: Iterable[Value], boundary: Collection[Value] = ()) -> list[Node]:
    """The operator nodes that `values` depend on, producers first: a node is always made after its inputs."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.node
        if node not in found and not node.weight and value not in boundary and node.kind != "Input":
            found.add(node)
            pending += node.operands
    return sorted(found, key=attrgetter("serial"))
