"""InferenceSession."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trunkline.bounded import Bounded
from trunkline.errors import InvalidArgument
from trunkline.graph import Graph
from trunkline.graph.facts import Facts
from trunkline.graph.ir import placeholder
from trunkline.graph.model import Model, ModelMetadata, Port, load
from trunkline.ops.builder import Builder
from trunkline.passes.pipeline import canonicalise, signature_of
from trunkline.plan import Program, Settings
from trunkline.providers import Run
from trunkline.providers.cpu import default_thread_count
from trunkline.session import feeds
from trunkline.session import providers as provider_registry
from trunkline.session.batching import Batching, BatchingProof
from trunkline.session.options import ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from trunkline.session.providers import ProviderRequest
from trunkline.session.support import require_operators

_MOST_OUTPUT_SETS = 16


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


class _Variant(NamedTuple):
    """The program for one choice of outputs and of overridden initializers."""

    program: Program
    ports: tuple[Port, ...]
    names: tuple[str, ...]


class InferenceSession:
    """A loaded model. It may be run from many threads at once."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | Model,
        sess_options: SessionOptions | None = None,
        providers: Sequence[ProviderRequest] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        self._providers = provider_registry.start(providers, provider_options)
        self._settings = Settings(
            providers=self._providers if options.config.get("trunkline.generated_kernels") != "0" else (),
            optimise=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
            by_priority=options.execution_order == ExecutionOrder.PRIORITY_BASED,
        )
        self._default_run = Run(max(options.intra_op_num_threads, 0) or default_thread_count())
        self.model = _canonical(path_or_bytes, options, self._settings.optimise)
        """Every plan is made from this, never from the file again."""
        self._variants: Bounded[tuple[tuple[str, ...], frozenset[str]], _Variant] = Bounded(_MOST_OUTPUT_SETS)
        self._output_names = tuple(port.name for port in self.model.outputs)
        self._default = self._variant(self._output_names, frozenset())
        self._default.program.prepare()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them. The name of any value inside the graph is valid too."""
        variant = self._default
        if output_names or len(input_feed) != len(variant.names):
            key = (tuple(output_names or self._output_names), frozenset(self.model.defaults.keys() & input_feed))
            variant = (
                variant
                if key == (self._output_names, frozenset())
                else self._variants.get(key) or self._variants.put(key, self._variant(*key))
            )
        program, ports, names = variant
        try:
            # Shapes and types that were valid before need no second look.
            inputs = [input_feed[name] for name in names]
            choice = program.choices[tuple([(array.dtype, array.shape) for array in inputs])]
            if len(input_feed) != len(names):
                raise KeyError
        except (KeyError, AttributeError, TypeError):
            inputs = feeds.ordered(input_feed, ports)
            choice = program.choose(inputs)
        run = self._default_run
        if run_options is not None:
            run = Run(min(run_options.threads or run.threads, run.threads), run_options.signal)
        outputs = program.run(inputs, run, choice)
        if choice.plan.outputs_are_new and not choice.rest and not choice.plan.guesses_data:
            return outputs
        return _unshared(outputs, inputs)

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._default.ports]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self.model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self.model.inputs if port.name in self.model.defaults]

    def get_modelmeta(self) -> ModelMetadata:
        return self.model.metadata

    def get_providers(self) -> list[str]:
        return [provider.name for provider in self._providers]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider.name: provider.options for provider in self._providers}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def batching(self, output_names: Sequence[str] | None = None) -> Batching:
        """Whether requests for these outputs may be merged along their first axis, and if not, why."""
        return self._batching_proof.batching(output_names)

    @cached_property
    def _batching_proof(self) -> BatchingProof:
        return BatchingProof(self._default.program.graph, self._default.ports, self._output_names)

    def weight_usage(self) -> dict[str, int]:
        """The bytes of each buffer that this session keeps in memory. Equal keys in two sessions are one buffer."""
        weights = {*self._canonical_weights}
        for variant in (self._default, *list(self._variants.values())):
            for plan in variant.program.plans():
                weights |= plan.specialised.graph.weights()
                weights.update(weight for step in plan.steps for weight in step.weights)
        return {key: nbytes for weight in weights for key, nbytes in weight.resident().items()}

    @cached_property
    def _canonical_weights(self) -> set[Any]:
        return self.model.graph.weights() | set(self.model.defaults.values())

    def graph_of(self, output_names: Sequence[str]) -> Graph:
        """The part of the canonical graph that computes these outputs or inner values."""
        model = self.model
        declared = dict(zip(self._output_names, model.graph.outputs))
        if unknown := [name for name in output_names if name not in declared and name not in model.graph.names]:
            raise InvalidArgument(f"the model has no output {unknown[0]!r}; its outputs are {list(declared)}")
        return Graph(model.graph.inputs, [declared.get(name) or model.graph.names[name] for name in output_names])

    def _variant(self, output_names: tuple[str, ...], overridden: frozenset[str]) -> _Variant:
        model, graph = self.model, self.graph_of(output_names)
        fixed = {name: weight for name, weight in model.defaults.items() if name not in overridden}
        ports = tuple(port for port in model.inputs if port.name not in fixed)
        if fixed:
            builder = Builder(Facts(speculate=False))
            inputs = {port.name: placeholder(port.name) for port in ports}
            bound = [inputs.get(port.name) or builder.constant(fixed[port.name]) for port in model.inputs]
            became = builder.inline(graph, bound, keep_types=True)
            graph = Graph(list(inputs.values()), [became[value] for value in graph.outputs])
        return _Variant(Program(graph, self._settings, signature_of(ports)), ports, tuple(port.name for port in ports))


def _canonical(source: str | os.PathLike[str] | bytes | Model, options: SessionOptions, optimise: bool) -> Model:
    if isinstance(source, Model):
        model = source
    else:
        keys = "trunkline.external_data_root", "session.model_external_initializers_file_folder_path"
        root, folder = (Path(options.config[key]) if options.config.get(key) else None for key in keys)
        model = load(source, options.initializers, root, folder)
        require_operators(model.graph)
    # An input declared without dimensions may be given some, so the canonical graph must not count on its rank.
    signature = signature_of([replace(port, dims=port.dims or None) for port in model.inputs])
    return replace(model, graph=canonicalise(model.graph, signature, optimise=optimise))


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.dims or ()))


def _unshared(outputs: list[Any], inputs: Sequence[Any]) -> list[Any]:
    """Callers own what they get: never a view of an input, of a weight or of another output."""
    taken = {id(value) for value in inputs}

    def own(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            return [array.copy() for array in value]
        if isinstance(value, np.ndarray):
            flags = value.flags
            if id(value) in taken or not (flags.owndata and flags.writeable and flags.c_contiguous):
                return value.copy()
            taken.add(id(value))
        return value

    return [own(value) for value in outputs]
