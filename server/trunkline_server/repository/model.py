"""One loaded version of a model."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from trunkline_server.calls import CALL, Run
from trunkline_server.errors import InvalidRequest, as_server_error
from trunkline_server.repository import signature
from trunkline_server.repository.config import ModelConfig, QueueConfig
from trunkline_server.repository.signature import Specs
from trunkline_server.repository.text import TextAssets, TextInput
from trunkline_server.repository.triton_view import triton_view
from trunkline_server.request import InferRequest, Tensors
from trunkline_server.scheduler import LevelPolicy, QueuePolicy, Scheduler

_INLINE_TEXTS = 4
_INLINE_CHARACTERS = 1024


@dataclass(frozen=True)
class Graph:
    """A session with the tensors that clients see. Those differ from its own only where text is tokenized first."""

    session: Any
    inputs: Specs
    outputs: Specs
    text_inputs: tuple[TextInput, ...] = ()

    def feed(self, inputs: Tensors) -> Tensors:
        if not self.text_inputs:
            return inputs
        tensors = dict(inputs)
        for text_input in self.text_inputs:
            tensors |= text_input.tokenize(inputs[text_input.name])
        accepted = self.session_inputs()
        return {name: tensor for name, tensor in tensors.items() if name in accepted}

    def session_inputs(self) -> set[str]:
        return {arg.name for arg in (*self.session.get_inputs(), *self.session.get_overridable_initializers())}


class ServedModel:
    """Make it off the event loop, since the scheduler analyses its graph; then use it only on the loop."""

    def __init__(
        self,
        name: str,
        version: str,
        config: ModelConfig,
        graph: Graph,
        scheduler: Scheduler,
        text: TextAssets | None = None,
        warnings: tuple[str, ...] = (),
    ) -> None:
        self.name = name
        self.version = version
        self.config = config
        self.graph = graph
        self.session, self.inputs, self.outputs = graph.session, graph.inputs, graph.outputs
        self.text = text
        self.warnings = warnings
        self.platform = "ensemble" if config.steps else "onnxruntime_onnx"
        self.has_batch_axis = signature.has_batch_axis([*self.inputs.values(), *self.outputs.values()], config)
        self.lane = scheduler.register(name, version, self.session, _queue_policy(config), config.metric_tags)
        self.stats = self.lane.stats
        self._scheduler = scheduler
        self._all_outputs = tuple(self.outputs)
        self._derived: dict[tuple[Any, ...], asyncio.Future[ServedModel]] = {}
        self._retired = False

    def triton_config(self) -> dict[str, Any]:
        return triton_view(
            self.name, self.platform, self.config, self.inputs, self.outputs, self.has_batch_axis, self.lane.batched
        )

    async def infer(self, request: InferRequest) -> Tensors:
        """Answer a request whose tensors have been checked against `inputs`. Cancelling the call stops the work."""
        feed, names, call = request.inputs, request.outputs or self._all_outputs, CALL.get()
        if call:
            call.notes |= {"model": self.name, "version": self.version, "id": request.id}
            call.caller.check_inference(request.priority)
        try:
            if self.config.max_batch_size:
                self._check_batch_size(feed)
            if self.graph.text_inputs:
                feed = await self._tokenize(feed)
        except InvalidRequest:
            self.stats.count_failure()
            raise
        timeout, cap = request.timeout_us / 1e6, call.caller.most_urgent_priority if call else 1
        answer = self._scheduler.submit(self.lane, feed, names, request.priority, timeout, request.deadline, cap)
        if not call:
            return dict(zip(names, await answer))
        submitted, call.notes["priority"] = time.monotonic(), answer.priority
        results = await answer
        call.runs.append(Run(submitted, answer.started, time.monotonic()))
        return dict(zip(names, results))

    async def _tokenize(self, inputs: Tensors) -> Tensors:
        """A short text costs less than a hop to a thread, where it might also wait behind long ones."""
        texts = [inputs[text_input.name] for text_input in self.graph.text_inputs]
        few = sum(array.size for array in texts) <= _INLINE_TEXTS
        if few and sum(len(text) for array in texts for text in array.flat) <= _INLINE_CHARACTERS:
            return self.graph.feed(inputs)
        return await asyncio.to_thread(self.graph.feed, inputs)

    def _check_batch_size(self, inputs: Tensors) -> None:
        sizes = {len(tensor) for tensor in inputs.values() if tensor.ndim}
        if len(sizes) > 1:
            raise InvalidRequest(f"the inputs for '{self.name}' must have one batch size, not {sorted(sizes)}")
        if max(sizes, default=0) > (limit := self.config.max_batch_size):
            raise InvalidRequest(f"inference request batch-size must be <= {limit} for '{self.name}'")

    async def derive(self, build: Callable[..., Any], *arguments: Hashable) -> "ServedModel":
        """The model of `build(session, *arguments)`. It is built once, and counted and retired with this one."""
        key = (build, *arguments)
        if key not in self._derived:
            self._derived[key] = asyncio.ensure_future(self._build_derived(build, *arguments))
        task = self._derived[key]
        return task.result() if task.done() else await asyncio.shield(task)

    async def _build_derived(self, build: Callable[..., Any], *arguments: Hashable) -> "ServedModel":
        def make() -> ServedModel:
            session = build(self.session, *arguments)
            graph = Graph(
                session, signature.graph_inputs(session, ModelConfig()), signature.graph_outputs(session, {}, [])
            )
            return ServedModel(self.name, self.version, self.config, graph, self._scheduler, self.text)

        try:
            derived = await asyncio.to_thread(make)
        except Exception as error:
            del self._derived[build, *arguments]
            raise as_server_error(error) from None
        if self._retired:
            await derived.retire()
        return derived

    def family(self) -> list["ServedModel"]:
        """This model and those derived from it."""
        return [self, *(task.result() for task in self._derived.values() if task.done() and not task.cancelled())]

    async def retire(self) -> None:
        """Wait for accepted work. A request that found this model just before still gets its answer."""
        self._retired = True
        await asyncio.gather(*(self._scheduler.retire(model.lane) for model in self.family()))


def _queue_policy(config: ModelConfig) -> QueuePolicy:
    return QueuePolicy(
        default_priority=config.priority,
        priority_levels=config.priority_levels,
        batching="auto" if config.batching == "wanted" else config.batching,
        batching_requested=config.batching == "wanted",
        packing=config.packing,
        max_batch_rows=config.max_batch_size,
        threads=config.threads,
        default_level=_level_policy(config.queue),
        levels={priority: _level_policy(queue) for priority, queue in config.queue_by_priority.items()},
    )


def _level_policy(queue: QueueConfig) -> LevelPolicy:
    return LevelPolicy(queue.timeout_secs, queue.allow_timeout_override, queue.on_timeout == "delay", queue.max_size)
