"""InferenceSession."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from trunkline.bounded import Bounded
from trunkline.errors import InvalidArgument
from trunkline.forking import no_fork
from trunkline.graph import Graph
from trunkline.graph.facts import Facts
from trunkline.graph.ir import placeholder
from trunkline.graph.model import ModelMetadata, Port
from trunkline.ops.builder import Builder
from trunkline.passes.pipeline import signature_of
from trunkline.plan import Program
from trunkline.plan.plan import Plan
from trunkline.plan.program import Choice
from trunkline.providers import Run, recycling
from trunkline.providers.cpu.float_mode import denormals_flushed
from trunkline.providers.cpu.pool import POOL
from trunkline.providers.interface import is_on_device
from trunkline.providers.run import Timing
from trunkline.session import background, config, feeds
from trunkline.session import providers as provider_registry
from trunkline.session.batching import Batching, BatchingProof
from trunkline.session.binding import IOBinding
from trunkline.session.devices import device_of
from trunkline.session.loading import Source, canonical_model
from trunkline.session.options import RunOptions, SessionOptions
from trunkline.session.profiling import KernelTime, Trace, kernel_times
from trunkline.session.providers import ProviderRequest
from trunkline.session.values import OrtValue

_SHRINK_ARENAS = "memory.enable_memory_arena_shrinkage"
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
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[ProviderRequest] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        config.check(options, kwargs)
        self._trace = Trace(options.profile_file_prefix) if options.enable_profiling else None
        self._profiling_started_at_ns = self._trace.started_at_ns if self._trace else 0
        self._flushes_denormals = config.flag(options, "session.set_denormal_as_zero")
        self._plain_runs = not (self._trace or self._flushes_denormals)
        self._default_run = config.default_run(options)
        self._providers = provider_registry.start(providers, provider_options)
        self._settings = config.plan_settings(options, self._providers)
        with no_fork():
            start = time.monotonic_ns()
            self.model = canonical_model(path_or_bytes, options, self._settings.optimise)
            """Every plan is made from this, never from the file again."""
            self._output_names = tuple(port.name for port in self.model.outputs)
            self._takes_strings = any(port.dtype == object for port in self.model.inputs)
            self._note("model_loading_array" if isinstance(path_or_bytes, bytes) else "model_loading_uri", start)
            self._plan_afresh()

    def _plan_afresh(self) -> None:
        start = time.monotonic_ns()
        default = self._variant(self._output_names, frozenset())
        default.program.prepare()
        self._default = default
        self._variants: Bounded[tuple[tuple[str, ...], frozenset[str]], _Variant] = Bounded(_MOST_OUTPUT_SETS)
        self._note("session_initialization", start)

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
            if len(input_feed) != len(names) or (self._takes_strings and any(map(feeds.has_stray_objects, inputs))):
                raise KeyError
        except (KeyError, AttributeError, TypeError):
            inputs = feeds.ordered(input_feed, ports)
            choice = program.choose(inputs)
        run = self._default_run
        if run_options is not None:
            threads = min(max(run_options.threads, 0) or run.threads, run.threads)
            run = Run(threads, run_options.signal, run.spinning, run_options.timings)
            run.priority, run.keeps_on_device = run_options.priority, run_options.keeps_on_device
        if self._plain_runs and not (run_options and run_options.config):
            outputs = program.run(inputs, run, choice)
        else:
            outputs = self._run_with_extras(program, inputs, run, choice, run_options)
        # Another plan than the chosen one may have made the outputs.
        shared = range(len(outputs)) if choice.rest or choice.plan.guesses_data else choice.plan.shared_outputs
        return _unshared(outputs, shared, inputs) if shared else outputs

    def _run_with_extras(
        self, program: Program, inputs: Sequence[Any], run: Run, choice: Choice, run_options: RunOptions | None
    ) -> list[Any]:
        if self._trace and run.timings is None:
            run = replace(run, timings=[])
        start = time.monotonic_ns()
        try:
            with denormals_flushed() if self._flushes_denormals else nullcontext():
                return program.run(inputs, run, choice)
        finally:
            self._note("model_run", start, run.timings or ())
            if run_options and "cpu" in run_options.config.get(_SHRINK_ARENAS, ""):
                POOL.release_idle_memory()
                recycling.release_all()

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: background.Callback,
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(outputs, user_data, error_text)`."""
        background.start(partial(self.run, output_names, dict(input_feed), run_options), callback, user_data)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Every run of a binding comes through here too."""
        reads_devices = any(provider.has_own_memory for provider in self._settings.providers)
        feed = {
            name: (value.data if reads_devices else value.on_host()) if isinstance(value, OrtValue) else value
            for name, value in input_dict_ort_values.items()
        }
        return [OrtValue(value, device_of(value)) for value in self.run(output_names, feed, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding.run(self, run_options)

    def profile(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[KernelTime]:
        """Runs once, and returns the time of each kernel in order. It needs no session option."""
        options = RunOptions()
        options.timings = []
        self.run(output_names, input_feed, options)
        return kernel_times(options.timings)

    def end_profiling(self) -> str:
        """Writes the trace that `SessionOptions.enable_profiling` began. Returns its path, or "" if there is none."""
        path = self._trace.write() if self._trace else ""
        self._trace, self._plain_runs = None, not self._flushes_denormals
        return path

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_started_at_ns

    def _note(self, name: str, start_ns: int, timings: Sequence[Timing] = ()) -> None:
        if trace := self._trace:
            trace.add(name, start_ns, timings)

    def set_providers(
        self,
        providers: Sequence[ProviderRequest] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Runs that have begun finish where they are."""
        started = provider_registry.start(providers, provider_options)
        self._settings = replace(self._settings, providers=self._settings.providers and started)
        self._providers = started
        self._plan_afresh()

    def disable_fallback(self) -> None:
        """A run that fails is never tried again on other providers."""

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

    def get_placements(self) -> list[provider_registry.Placement]:
        """Where each operator runs, in order, in the plans made so far for the model's own outputs."""
        return provider_registry.placements(step for plan in self.plans() for step in plan.steps)

    def plans(self) -> list[Plan]:
        """Those made so far for the model's own outputs."""
        return list(self._default.program.plans())

    def get_session_options(self) -> SessionOptions:
        return self._options

    def batching(self, output_names: Sequence[str] | None = None) -> Batching:
        """Whether requests for these outputs may be merged along their first axis, and if not, why."""
        with no_fork():
            return self._batching_proof.batching(output_names)

    @cached_property
    def _batching_proof(self) -> BatchingProof:
        program, ports, _ = self._default
        packs = None if self._settings.optimise and self._settings.pack_tokens else False
        if any(node.op == "PackedAttention" for plan in program.plans() for node in plan.specialised.graph.nodes):
            packs = True
        return BatchingProof(program.graph, ports, self._output_names, packs)

    @no_fork()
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

    @no_fork()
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


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.dims or ()))


def _unshared(outputs: list[Any], positions: Sequence[int], inputs: Sequence[Any]) -> list[Any]:
    """Callers own what they get: never a view of an input, of a weight or of another output."""
    for position in positions:
        value = outputs[position]
        if type(value) is list:
            if value and isinstance(value[0], np.ndarray):
                outputs[position] = [array.copy() for array in value]
        elif isinstance(value, np.ndarray) or is_on_device(value):
            is_view = isinstance(value, np.ndarray) and not (recycling.owns_its_memory(value) and value.flags.carray)
            if is_view or sum(map(is_, (*inputs, *outputs), repeat(value))) > 1:
                outputs[position] = value.copy()
    return outputs
