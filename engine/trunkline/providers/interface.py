"""The provider and step interfaces."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from trunkline.graph import Graph, Node, Value
from trunkline.graph.facts import Facts
from trunkline.providers.run import Run, Timing
from trunkline.weights import Weight

Sizes: TypeAlias = Mapping[str, int]
"""The symbols' values in one run."""


def is_on_device(value: Any) -> bool:
    """Device arrays are CuPy's, or like them."""
    return hasattr(type(value), "__cuda_array_interface__") and isinstance(value.dtype, np.dtype)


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
    device: str | None = None
    """Such as `cuda:0`, if it can read and leave values there. It must take NumPy arrays too."""
    stays_on_device: Collection[Value] = ()
    """The outputs that it need not bring to the host. The plan sets this."""

    @abstractmethod
    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        """The inputs have the types that the graph gives them, and the outputs must too."""

    def timed(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        """Stands in for the call in a profiled run. A step of several kernels may note a time for each."""
        assert run.timings is not None
        start = time.monotonic_ns()
        results = self(inputs, sizes, run)
        run.timings.append(Timing(self.nodes, self.provider, sizes, start, time.monotonic_ns()))
        return results


class Provider(ABC):
    """Other packages add one with an entry point in the group `trunkline.providers`, named as the provider is."""

    name: ClassVar[str]
    requires: ClassVar[Sequence[str]] = ()
    """The modules that must be installed."""
    multiplies_quantised: ClassVar[bool] = False
    """Whether, as a session's first provider, it wants QDQ products as integer operators rather than in floats."""
    attends_with_wide_heads: ClassVar[bool] = False
    """Whether, as a session's first provider, its attention is as efficient for a head as wide as the model."""
    extra: ClassVar[str] = ""
    """Trunkline's extra that installs them."""
    has_own_memory: ClassVar[bool] = False
    """Whether each border with the host costs a copy."""

    def __init__(self, options: Mapping[str, str]) -> None:
        """Raises if it cannot start."""
        self.options = dict(options)

    @abstractmethod
    def claims(self, node: Node) -> bool:
        """Only asked of nodes whose inputs and outputs are all tensors with known types."""

    @abstractmethod
    def compile(self, part: Graph, known: Facts) -> Step | None:
        """One step for claimed nodes that can run together, or None if NumPy would serve as well."""
