"""Steps that need no provider."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from trunkline.errors import InvalidArgument
from trunkline.graph import Graph, Node
from trunkline.graph.dims import evaluator
from trunkline.graph.ir import subgraphs
from trunkline.ops.evaluate import evaluate
from trunkline.ops.registry import Definition
from trunkline.providers import Run, Sizes, Step

Runner: TypeAlias = Callable[[Sequence[Any], Run], list[Any]]
"""Runs a graph on these inputs."""


class NumpyStep(Step):
    """Calls one operator's function."""

    def __init__(self, node: Node, definition: Definition, runner_for: Callable[[Graph], Runner]) -> None:
        self.nodes, self.inputs, self.outputs = [node], node.operands, node.outputs
        self._node, self._definition = node, definition
        self._keywords = definition.keywords(node)
        self._absent = [position for position, value in enumerate(node.inputs) if value is None]
        self._bodies = {name: runner_for(body) for name, body in subgraphs(node).items()}

    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        if not (self._absent or self._bodies):
            return evaluate(self._node, self._definition, inputs, self._keywords)
        inputs, keywords = list(inputs), self._keywords
        for position in self._absent:
            inputs.insert(position, None)
        if self._bodies:
            declared = len(inputs) - self._node.captures
            inputs, captured = inputs[:declared], inputs[declared:]
            bodies = {name: partial(_call_body, body, captured, run) for name, body in self._bodies.items()}
            keywords = {**keywords, **bodies}
        return evaluate(self._node, self._definition, inputs, keywords)


def _call_body(body: Runner, captured: list[Any], run: Run, *inputs: Any) -> list[Any]:
    if run.signal.flag:
        run.signal.obey()
    return body([*inputs, *captured], run)


class SizesStep(Step):
    """Makes a tensor from the run's sizes."""

    makes_new_arrays = True

    def __init__(self, node: Node) -> None:
        self.nodes, self.inputs, self.outputs = [node], [], node.outputs
        self._dims, self._shape, self._dtype = evaluator(node.attrs["dims"]), node.attrs["shape"], node.attrs["dtype"]

    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        return (np.array(self._dims(sizes)).astype(self._dtype, copy=False).reshape(self._shape),)


class LabelStep(NumpyStep):
    """A Gather from a constant list of strings. It ends many classifiers, and would cost more than the rest of one."""

    makes_new_arrays = True

    @staticmethod
    def suits(node: Node) -> bool:
        if node.kind != "Gather" or not node.output.type.is_tensor:
            return False
        labels, positions = node.operands
        is_list = labels.weight is not None and labels.dtype == object and labels.rank == 1
        return is_list and positions.rank > 0 and positions.dtype.kind == "i"

    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        try:
            return (inputs[0].take(inputs[1]),)
        except IndexError:
            return super().__call__(inputs, sizes, run)  # which names the index


class ReshapeStep(Step):
    """Takes the new shape from the run's sizes, so the operand that states it need not be made."""

    def __init__(self, node: Node) -> None:
        self.nodes, self.inputs, self.outputs = [node], [node.input(0)], node.outputs
        self._shape = evaluator(node.output.shape)

    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        try:
            return (inputs[0].reshape(self._shape(sizes)),)
        except ValueError as error:  # too many axes, or an empty tensor's other sizes overflow
            raise InvalidArgument(f"{self.nodes[0]}: {error}") from None


class LateStep(Step):
    """A node whose lowering needs the actual shapes of its inputs."""

    def __init__(self, node: Node, runner_for: Callable[[Graph], Runner]) -> None:
        self.nodes, self.outputs = [node], node.outputs
        self.inputs = list(dict.fromkeys(value for value in node.operands if not value.weight))
        self._runner = runner_for(Graph(self.inputs, self.outputs))

    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        return self._runner(inputs, run)
