"""Composes steps over served models into one graph, in which equal layers on equal inputs run once."""

import graphlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import trunkline as rt
from trunkline_server.repository.config import ModelConfig, StepConfig
from trunkline_server.repository.errors import LoadError
from trunkline_server.repository.model import Graph, ServedModel
from trunkline_server.repository.signature import Specs, common_shape
from trunkline_server.repository.text import TextInput
from trunkline_server.request import TensorSpec


@dataclass(frozen=True)
class _Wiring:
    """A step with both maps complete: from the member's tensors to the ensemble's."""

    member: ServedModel
    inputs: dict[str, str]
    outputs: dict[str, str]


def group_label(step: StepConfig) -> str:
    return step.model if step.version is None else f"{step.model}:{step.version}"


def side_by_side(group: Sequence[StepConfig], members: Sequence[ServedModel]) -> ModelConfig:
    """An ensemble that gives every model the inputs of its own names, and returns each output as MODEL.OUTPUT."""
    steps = tuple(
        step.model_copy(update={"outputs": {name: f"{group_label(step)}.{name}" for name in member.outputs}})
        for step, member in zip(group, members)
    )
    # A group must not be a way around its members' limits.
    configs = [member.config for member in members]
    return ModelConfig(
        steps=steps,
        priority=max(config.priority for config in configs),
        threads=min((config.threads for config in configs if config.threads), default=0),
        max_batch_size=min((config.max_batch_size for config in configs if config.max_batch_size), default=0),
        batching="off" if any(config.batching == "off" for config in configs) else "auto",
        packing=all(config.packing for config in configs),
    )


def compose(config: ModelConfig, members: Sequence[ServedModel], options: Any, providers: list) -> Graph:
    wirings = _in_order([_wire(step, member) for step, member in zip(config.steps, members)])
    produced = {
        tensor: replace(wiring.member.outputs[name], name=tensor)
        for wiring in wirings
        for name, tensor in wiring.outputs.items()
    }
    inputs = _open_inputs(wirings, produced)
    consumed = {tensor for wiring in wirings for tensor in wiring.inputs.values()}
    asked = {*config.serve_outputs, *config.outputs}
    final = set() if config.serve_outputs else produced.keys() - consumed
    for name in asked - produced.keys():
        raise LoadError(f"no step produces the ensemble's output '{name}'")
    outputs = {name: spec for name, spec in produced.items() if name in asked | final}

    text_inputs: dict[tuple[str, ...], TextInput] = {}
    steps = [_engine_step(wiring, produced, text_inputs) for wiring in wirings]
    session = rt.compose(steps, outputs=list(outputs), sess_options=options, providers=providers)
    return Graph(session, inputs, outputs, tuple(text_inputs.values()))


def _wire(step: StepConfig, member: ServedModel) -> _Wiring:
    outputs = {name: name for name in member.outputs} if step.outputs is None else step.outputs
    for kind, named, known in (("input", step.inputs, member.inputs), ("output", outputs, member.outputs)):
        for name in named.keys() - known.keys():
            raise LoadError(f"step '{step.model}' has no {kind} '{name}'; it has {', '.join(map(repr, known))}")
    required = {name: name for name, spec in member.inputs.items() if not spec.optional}
    return _Wiring(member, required | step.inputs, outputs)


def _in_order(wirings: list[_Wiring]) -> list[_Wiring]:
    producers: dict[str, int] = {}
    for index, wiring in enumerate(wirings):
        for tensor in wiring.outputs.values():
            if tensor in producers:
                raise LoadError(f"two steps produce '{tensor}'; give each output its own name in the step's outputs")
            producers[tensor] = index
    needs = {i: [producers[t] for t in wiring.inputs.values() if t in producers] for i, wiring in enumerate(wirings)}
    try:
        return [wirings[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(wirings[index].member.name for index in error.args[1])
        raise LoadError(f"the steps feed each other in a circle: {cycle}") from None


def _open_inputs(wirings: list[_Wiring], produced: Specs) -> Specs:
    """The tensors that no step produces. Every tensor must suit each of its readers."""
    inputs: Specs = {}
    for wiring in wirings:
        for name, tensor in wiring.inputs.items():
            wanted = replace(wiring.member.inputs[name], name=tensor, optional=False)
            if tensor in produced:  # an output's declared shape is only a hint
                _agree(replace(produced[tensor], shape=None), wanted, wiring.member.name)
            else:
                inputs[tensor] = _agree(inputs.get(tensor, wanted), wanted, wiring.member.name)
    return inputs


def _agree(have: TensorSpec, wanted: TensorSpec, reader: str) -> TensorSpec:
    shape = wanted.shape if have.shape is None else common_shape(have.shape, wanted.shape)
    if have.datatype != wanted.datatype or (shape is None and have.shape is not None):
        raise LoadError(f"'{have.name}' is {_describe(have)}, but model '{reader}' takes {_describe(wanted)}")
    return replace(have, shape=shape)


def _describe(spec: TensorSpec) -> str:
    return spec.datatype if spec.shape is None else f"{spec.datatype} {list(spec.shape)}"


def _engine_step(wiring: _Wiring, produced: Specs, text_inputs: dict[tuple[str, ...], TextInput]) -> Any:
    """Moves the member's tokenizers to the ensemble's front, adding them to `text_inputs`."""
    member, accepted = wiring.member, wiring.member.graph.session_inputs()
    inputs = {name: tensor for name, tensor in wiring.inputs.items() if name in accepted}
    for inner in member.graph.text_inputs:
        outer = replace(inner, name=wiring.inputs[inner.name])
        if outer.name in produced:
            raise LoadError(f"tokenizer step '{member.name}' must read one of the ensemble's own inputs")
        text_inputs[tuple(outer.feeds.values())] = outer
        inputs |= {name: outer.feeds[field] for field, name in inner.feeds.items() if name in accepted}
    return rt.Step(member.session, inputs=inputs, outputs=wiring.outputs)
