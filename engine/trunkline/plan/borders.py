"""Copies between a device's memory and the host's, made only where a value crosses."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trunkline.graph import Value
from trunkline.providers import Run, Sizes, Step
from trunkline.providers.interface import is_on_device


def with_borders(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """A device's step uploads what it is given, and downloads all but what only its own device will read."""
    readers: dict[Value, set[str | None]] = defaultdict(set, {value: {None} for value in outputs})
    for step in steps:
        for value in step.inputs:
            readers[value].add(step.device)
    for step in steps:
        if step.device:
            step.stays_on_device = {value for value in step.outputs if readers[value] == {step.device}}
    return [step if step.device else _OnHost(step) for step in steps]


class _OnHost(Step):
    """Fetches the inputs that the caller, or a run that keeps its outputs on a device, has left there."""

    def __init__(self, step: Step) -> None:
        self.inputs, self.outputs, self.nodes, self.weights = step.inputs, step.outputs, step.nodes, step.weights
        self.provider, self.makes_new_arrays, self._step = step.provider, step.makes_new_arrays, step

    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        fetched = [value.get() if is_on_device(value) else value for value in inputs]
        run = replace(run, keeps_on_device=False) if run.keeps_on_device else run
        return (self._step if run.timings is None else self._step.timed)(fetched, sizes, run)

    timed = __call__
