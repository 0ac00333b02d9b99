"""The provider and step interfaces."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from trunkline.graph import Graph, Node, Value
from trunkline.graph.facts import Facts
from trunkline.providers.run import Run
from trunkline.weights import Weight

Sizes: TypeAlias = Mapping[str, int]
"""The symbols' values in one run."""


class Step(ABC):
    """A compiled piece of a plan. Many runs may use it at once, so all that changes belongs to the run."""

    inputs: Sequence[Value]
    """The values that it reads, which may be fewer than its part of the graph names."""
    outputs: Sequence[Value]
    nodes: Sequence[Node]
    provider: str = "NumPy"
    weights: Sequence[Weight] = ()
    """Packed and device copies that it holds."""
    makes_new_arrays: bool = False
    """Whether no output can be a view of an input or of a constant."""

    @abstractmethod
    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        """The inputs have the types that the graph gives them, and the outputs must too."""


class Provider(ABC):
    name: ClassVar[str]

    def __init__(self, options: Mapping[str, str]) -> None:
        self.options = dict(options)

    @abstractmethod
    def claims(self, node: Node) -> bool:
        """Only asked of nodes whose inputs and outputs are all tensors with known types."""

    @abstractmethod
    def compile(self, part: Graph, known: Facts) -> Step | None:
        """One step for claimed nodes that can run together, or None if NumPy would serve as well."""
