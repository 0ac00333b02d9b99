"""A graph that runs on any valid inputs, by keeping a few plans of falling generality."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trunkline.bounded import Bounded
from trunkline.errors import Fail, InvalidArgument
from trunkline.forking import no_fork
from trunkline.graph import Graph
from trunkline.graph.ir import subgraphs
from trunkline.passes.pipeline import Pattern, Signature, fuse, specialise
from trunkline.plan.partition import split
from trunkline.plan.plan import GuessFailed, Plan
from trunkline.plan.settings import Settings
from trunkline.plan.steps import Runner
from trunkline.providers import Run

_MOST_PLANS = 16
_MOST_SHAPES = 1024
_BRANCHES_AT_ONCE = 8
_ANYTHING = Pattern(None, None)


class _Stage(NamedTuple):
    plan: Plan
    rest: "Program | None"


class Choice(NamedTuple):
    """The plan for one set of input shapes."""

    plan: Plan
    rest: "Program | None"
    sizes: dict[str, int]
    exact: bool
    guesses_data: bool = True


class Program:
    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        declared: Signature = (),
        *,
        exact: bool = False,
        then: "Program | None" = None,
    ) -> None:
        """`then` is run on the outputs."""
        self.graph, self._then = graph, then
        self._settings, self._exact = settings, exact
        self._declared = declared or (_ANYTHING,) * len(graph.inputs)
        self._stages: Bounded[tuple[Signature, bool], _Stage | None] = Bounded(_MOST_PLANS)
        self.choices: Bounded[Hashable, Choice] = Bounded(_MOST_SHAPES)
        self._planning = threading.RLock()

    def prepare(self) -> Plan | None:
        """Compiles the plan for the declared shapes, if they say enough to make one."""
        if not all(pattern and pattern.dims is not None for pattern in self._declared):
            return None
        stage = self._stage(self._declared, exact=False)
        return stage and stage.plan

    def plans(self) -> Iterator[Plan]:
        programs = [self]
        for program in programs:
            for plan, rest in filter(None, list(program._stages.values())):
                yield plan
                if rest and rest not in programs:
                    programs.append(rest)

    def run(self, inputs: Sequence[Any], run: Run, choice: Choice | None = None) -> list[Any]:
        """The outputs may be views of inputs or constants: see the plan's `shared_outputs`."""
        program: Program | None = self
        while program:
            choice = choice or program.choose(inputs)
            try:
                plan = choice.plan
                inputs = (plan.run if run.timings is None else plan.run_step_by_step)(inputs, choice.sizes, run)
                program, choice = choice.rest, None
            except GuessFailed as error:
                if choice.exact:  # type: ignore[union-attr]
                    raise Fail(str(error)) from None
                choice = program._after_failure(inputs, choice)  # type: ignore[union-attr, arg-type]
        return list(inputs)

    def choose(self, inputs: Sequence[Any]) -> Choice:
        key = tuple([(value.dtype, value.shape) if _is_tensor(value) else None for value in inputs])
        return self.choices.get(key) or self.choices.put(key, self._first_fit(inputs, self._exact))

    def _after_failure(self, inputs: Sequence[Any], failed: Choice) -> Choice:
        """An empty selection is common, so it first gets a plan that waits for the data but serves other shapes too."""
        if failed.guesses_data:
            for pattern_for in (_as_declared, _ones_fixed):
                sizes: dict[str, int] = {}
                with suppress(InvalidArgument):
                    stage = self._stage(tuple(map(partial(_pattern, pattern_for), self._declared, inputs)), exact=True)
                    if stage and stage.plan.accepts(inputs, sizes):
                        return Choice(*stage, sizes, exact=False, guesses_data=False)
        return self._first_fit(inputs, exact=True)

    def _first_fit(self, inputs: Sequence[Any], exact: bool) -> Choice:
        if len(inputs) != len(self._declared):
            raise InvalidArgument(f"a subgraph takes {len(self._declared)} inputs, but is given {len(inputs)}")
        for pattern_for in () if exact else (_as_declared, _ones_fixed):
            sizes: dict[str, int] = {}
            stage = self._stage(tuple(map(partial(_pattern, pattern_for), self._declared, inputs)), exact=False)
            if stage and stage.plan.accepts(inputs, sizes):
                return Choice(*stage, sizes, exact=False)
        stage = self._stage(tuple(map(partial(_pattern, _all_fixed), self._declared, inputs)), exact=True)
        assert stage is not None
        return Choice(*stage, {}, exact=True)

    def _stage(self, signature: Signature, exact: bool) -> _Stage | None:
        """None if the guesses contradict one another, which only exact shapes can turn into a verdict."""
        key = (signature, exact)
        try:
            return self._stages[key]
        except KeyError:
            pass
        with no_fork(), self._planning:
            if key in self._stages:
                return self._stages[key]
            if self._stages.full:
                self.choices.clear()  # or they would keep the evicted plans
            try:
                return self._stages.put(key, self._plan(signature, exact))
            except InvalidArgument:
                if exact:
                    raise
                return self._stages.put(key, None)

    def _plan(self, signature: Signature, exact: bool) -> _Stage:
        settings = self._settings

        def runner_for(graph: Graph, exact: bool = False) -> Runner:
            return Program(graph, settings, exact=exact).run

        specialised = specialise(self.graph, signature, optimise=settings.optimise, exact=exact)
        fused = fuse(
            specialised,
            optimise=settings.optimise,
            pack=settings.pack_tokens and not exact,
            quantised=any(first.multiplies_quantised for first in settings.providers[:1]),
            wide_heads=any(first.attends_with_wide_heads for first in settings.providers[:1]),
        )
        plan = Plan(fused, settings, runner_for)
        if plan.rest is None:
            return _Stage(plan, self._then)
        constant_sizes = tuple(
            Pattern(value.dtype, tuple(dim if isinstance(dim, int) else str(dim) for dim in value.shape))
            if value.type.is_tensor
            else _ANYTHING
            for value in plan.rest.inputs
        )
        return _Stage(plan, _in_instalments(plan.rest, settings, constant_sizes, self._then))


def _in_instalments(graph: Graph, settings: Settings, declared: Signature, then: Program | None) -> Program:
    """Each branch or loop has all that follows it planned again, so a long chain of them is cut into short ones."""
    breaks = [position for position, node in enumerate(graph.nodes) if subgraphs(node)]
    for position in reversed(breaks[_BRANCHES_AT_ONCE::_BRANCHES_AT_ONCE]):
        graph, last = split(graph, graph.nodes[position:])
        then = Program(last, settings, then=then)
    return Program(graph, settings, declared, then=then)


def _is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "dtype", None), np.dtype)


def _pattern(dims_for: Any, declared: Pattern | None, value: Any) -> Pattern | None:
    return Pattern(value.dtype, dims_for(declared and declared.dims, value.shape)) if _is_tensor(value) else None


def _as_declared(declared: tuple[Any, ...] | None, shape: tuple[int, ...]) -> tuple[Any, ...]:
    return _ones_fixed(None, shape) if declared is None or len(declared) != len(shape) else declared


def _ones_fixed(declared: tuple[Any, ...] | None, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Sizes 0 and 1 are the ones that change an operator's meaning."""
    fixed = (
        [isinstance(dim, int) for dim in declared] if declared and len(declared) == len(shape) else [False] * len(shape)
    )
    return tuple(size if size < 2 or keep else None for size, keep in zip(shape, fixed))


def _all_fixed(declared: tuple[Any, ...] | None, shape: tuple[int, ...]) -> tuple[Any, ...]:
    return shape
