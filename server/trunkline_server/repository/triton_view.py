"""A served model's settings in force, as the JSON that Triton gives for a model's configuration."""

from typing import Any

from trunkline_server.repository.config import InputConfig, ModelConfig, OutputConfig, QueueConfig, TensorConfig
from trunkline_server.repository.signature import Specs
from trunkline_server.request import TensorSpec

UNLIMITED_BATCH = 2**31 - 1
"""Clients take a `max_batch_size` of 0 to mean that there is no batch axis."""


def triton_view(
    name: str, platform: str, config: ModelConfig, inputs: Specs, outputs: Specs, has_batch_axis: bool, batched: bool
) -> dict[str, Any]:
    skip = int(has_batch_axis)
    view = {
        "name": name,
        "platform": platform,
        "backend": "" if config.steps else "onnxruntime",
        "version_policy": _version_policy(config),
        "max_batch_size": (config.max_batch_size or UNLIMITED_BATCH) if has_batch_axis else 0,
        "input": [_input(spec, config.inputs.get(spec.name, InputConfig()), skip) for spec in inputs.values()],
        "output": [_output(spec, config.outputs.get(spec.name, OutputConfig()), skip) for spec in outputs.values()],
        "instance_group": [],
        "default_model_filename": "" if config.steps else config.file or "model.onnx",
        "metric_tags": config.metric_tags,
        "parameters": {},
        "model_warmup": [],
    }
    if config.steps:
        steps = [
            {"model_name": step.model, "model_version": -1 if step.version is None else step.version}
            | {"input_map": step.inputs, "output_map": step.outputs or {}}
            for step in config.steps
        ]
        return view | {"ensemble_scheduling": {"step": steps}}
    return view | ({"dynamic_batching": _dynamic_batching(config)} if batched else {})


def _version_policy(config: ModelConfig) -> dict[str, Any]:
    if config.versions is None:
        return {"latest": {"num_versions": config.latest_versions}}
    return {"all": {}} if config.versions == "all" else {"specific": {"versions": list(config.versions)}}


def _tensor(spec: TensorSpec, declared: TensorConfig, skip: int) -> dict[str, Any]:
    view = {
        "name": spec.name,
        "data_type": "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}",
        "dims": [-1] if spec.shape is None else list(spec.shape[skip:]),
        "is_shape_tensor": False,
    }
    return view if declared.reshape is None else view | {"reshape": {"shape": list(declared.reshape[skip:])}}


def _input(spec: TensorSpec, declared: InputConfig, skip: int) -> dict[str, Any]:
    more = {"format": f"FORMAT_{declared.format}", "optional": spec.optional, "allow_ragged_batch": False}
    return _tensor(spec, declared, skip) | more


def _output(spec: TensorSpec, declared: OutputConfig, skip: int) -> dict[str, Any]:
    return _tensor(spec, declared, skip) | {"label_filename": declared.labels_file}


def _dynamic_batching(config: ModelConfig) -> dict[str, Any]:
    return {
        "preferred_batch_size": [],
        "max_queue_delay_microseconds": 0,
        "preserve_ordering": False,
        "priority_levels": config.priority_levels,
        "default_priority_level": config.priority,
        "default_queue_policy": _queue(config.queue),
        "priority_queue_policy": {str(level): _queue(queue) for level, queue in config.queue_by_priority.items()},
    }


def _queue(queue: QueueConfig) -> dict[str, Any]:
    return {
        "timeout_action": queue.on_timeout.upper(),
        "default_timeout_microseconds": round(queue.timeout_secs * 1e6),
        "allow_timeout_override": queue.allow_timeout_override,
        "max_queue_size": queue.max_size,
    }
