"""A plan: an immutable list of steps for one specialised graph."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from trunkline import errors
from trunkline.analysis.axes import RESHAPES
from trunkline.graph import Graph, Node, Unknown, Value
from trunkline.graph.facts import Facts
from trunkline.ops.registry import find
from trunkline.ops.sizes import SIZES
from trunkline.passes.pipeline import Specialised
from trunkline.plan.borders import with_borders
from trunkline.plan.checks import Check
from trunkline.plan.partition import partition, split
from trunkline.plan.settings import Settings
from trunkline.plan.steps import LabelStep, LateStep, NumpyStep, ReshapeStep, Runner, SizesStep
from trunkline.providers import Run, Step


class GuessFailed(Exception):
    """A size that the data decided is not what the plan was made for."""


class _Entry(NamedTuple):
    step: Step
    read: Callable[[list[Any]], Sequence[Any]]
    written: slice
    check: Check | None
    last_read: list[int]


class Plan:
    """Covers the nodes whose inputs have known types. The others form `rest`, planned once those inputs exist."""

    def __init__(self, specialised: Specialised, settings: Settings, runner_for: Callable[..., Runner]) -> None:
        self.specialised = specialised
        graph, known = specialised.graph, specialised.facts
        self.rest: Graph | None = None
        if untyped := [node for node in graph.nodes if not all(value.type.is_known for value in node.operands)]:
            graph, self.rest = split(graph, untyped)

        bound: set[str] = set()
        guards = set(known.guards)
        self.accepts = Check(graph.inputs, bound, guards).passes
        with known.in_force():
            steps = list(_steps(graph, known, settings, runner_for))
        if any(provider.has_own_memory for provider in settings.providers):
            steps = with_borders(steps, graph.outputs)
        checks = {step: Check(step.outputs, bound, guards) for step in steps if not step.makes_new_arrays}
        checks = {step: check for step, check in checks.items() if check.expected}
        self.steps = _needed(steps, graph.outputs, {step for step, check in checks.items() if check.reads})
        self._lay_out(graph, checks)

    def _lay_out(self, graph: Graph, checks: dict[Step, Check]) -> None:
        """Gives every value a slot in the run's list: inputs first, and each step's outputs side by side."""
        made = [value for step in self.steps for value in step.outputs]
        values = [*graph.inputs, *made, *(value for step in self.steps for value in step.inputs), *graph.outputs]
        slots = {value: slot for slot, value in enumerate(dict.fromkeys(values))}
        self._initial = [value.array if value.weight else None for value in slots][len(graph.inputs) :]
        last_step = {value: step for step in self.steps for value in (*step.inputs, *step.outputs)}
        self._entries = [
            _Entry(
                step,
                _reader([slots[value] for value in step.inputs]),
                slice(slots[step.outputs[0]], slots[step.outputs[-1]] + 1),
                checks.get(step),
                [slots[v] for v in (*step.inputs, *step.outputs) if last_step[v] is step and v not in graph.outputs],
            )
            for step in self.steps
        ]
        self._results = _reader([slots[value] for value in graph.outputs])
        self.guesses_data = any(check.reads for check in checks.values())
        new = {value for step in self.steps if step.makes_new_arrays for value in step.outputs}
        self.shared_outputs = [
            position
            for position, value in enumerate(graph.outputs)
            if value not in new or value in graph.outputs[:position]
        ]
        """The positions of those that may be an input, a constant or another output, or a view of one."""
        only = self._entries[0] if len(self._entries) == 1 else None
        if (
            only
            and not only.check
            and [[*only.step.inputs], [*only.step.outputs]] == [[*graph.inputs], [*graph.outputs]]
        ):
            self.run = only.step  # type: ignore[method-assign]  # a call saved is 5% of a tiny model

    def run(self, inputs: Sequence[Any], sizes: dict[str, int], run: Run) -> Sequence[Any]:
        values = [*inputs, *self._initial]
        if self.guesses_data:
            sizes = dict(sizes)
        for step, read, written, check, last_read in self._entries:
            if run.signal.flag:
                run.signal.obey()
            results = (step if run.timings is None else step.timed)(read(values), sizes, run)
            if check and not check.passes(results, sizes):
                raise GuessFailed(f"{step.nodes[0]} gave outputs of an unexpected type or shape")
            values[written] = results
            for slot in last_read:
                values[slot] = None
        return self._results(values)

    run_step_by_step = run


def _reader(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _steps(graph: Graph, known: Facts, settings: Settings, runner_for: Callable[..., Runner]) -> Iterator[Step]:
    for provider, part in partition(graph, settings.providers, settings.by_priority):
        try:
            step = provider and provider.compile(part, known)
        except (Unknown, OverflowError):  # its sizes are too long to write down
            step = None
        if step:
            yield step
        else:
            yield from (_plain_step(node, runner_for) for node in part.nodes)


def _plain_step(node: Node, runner_for: Callable[..., Runner]) -> Step:
    definition = find(node)
    if node.kind == SIZES:
        return SizesStep(node)
    if node.kind in RESHAPES and node.output.type.is_tensor and not node.found_symbols:
        return ReshapeStep(node)
    if definition and not definition.lowers:
        return (LabelStep if LabelStep.suits(node) else NumpyStep)(node, definition, runner_for)
    if all(isinstance(dim, int) for value in node.operands for dim in value.type.dims or ()):
        raise errors.NotImplemented(
            f"{node} is not supported with these types, or with parameters that are not constant"
        )
    return LateStep(node, lambda graph: runner_for(graph, exact=True))


def _needed(steps: list[Step], outputs: Sequence[Value], binding_sizes: set[Step]) -> list[Step]:
    """Drops steps that nobody reads, such as the shape operand of a Reshape that a provider took."""
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if step in binding_sizes or not wanted.isdisjoint(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]
