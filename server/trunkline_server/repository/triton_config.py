"""Reads Triton's model configuration into ours, and says what in it has no effect or cannot be honoured."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format, text_format

from trunkline_server import protos
from trunkline_server.repository.config import ModelConfig, validate_config
from trunkline_server.repository.errors import LoadError
from trunkline_server.repository.providers import why_no_gpu

EXPORT_HINT = "export the model to ONNX; for pre- and post-processing, use a tokenizer model or a custom operator"

_ONNX_BACKENDS = {"", "onnxruntime", "onnxruntime_onnx", "ensemble"}
_NO_TIMER = "batches form from what has queued, without a timer or preferred sizes"
_ONE_POOL = "one copy of the model serves all requests, on the server's threads"

# Ignoring one of these would change answers, so a model that sets it is refused. The value is the way out.
_REFUSED = {
    "sequence_batching": "pass the state as ordinary inputs and outputs, and let the client carry it",
    "batch_input": "remove it; requests of different lengths are packed without it",
    "batch_output": "remove it; requests of different lengths are packed without it",
    "model_operations.op_library_filename": "register the operators in Python and name them in --operator-modules",
    "model_repository_agents.agents": "decrypt or check the files before they reach the repository",
    "model_transaction_policy.decoupled": "an ONNX model gives one response to each request",
    "cc_model_filenames": "name one file with default_model_filename",
    "input.allow_ragged_batch": "remove it; requests of different lengths are packed without it",
    "input.is_shape_tensor": "it is a TensorRT feature; send the shape as an ordinary input",
    "output.is_shape_tensor": "it is a TensorRT feature; return the shape as an ordinary output",
    "input.is_non_linear_format_io": "it is a TensorRT feature; send tensors in row-major order",
    "output.is_non_linear_format_io": "it is a TensorRT feature; tensors are returned in row-major order",
}
_NO_EFFECT = {
    "dynamic_batching.preferred_batch_size": _NO_TIMER,
    "dynamic_batching.max_queue_delay_microseconds": _NO_TIMER,
    "dynamic_batching.preserve_ordering": "only a gRPC stream orders its responses",
    "instance_group.count": _ONE_POOL,
    "instance_group.passive": _ONE_POOL,
    "instance_group.host_policy": _ONE_POOL,
    "instance_group.rate_limiter": "request priorities order the work of all models",
    "instance_group.profile": "it is a TensorRT feature",
    "instance_group.secondary_devices": "it is a TensorRT feature",
    "optimization": "the engine chooses its own optimisations",
    "response_cache.enable": "responses are not cached",
    "model_metrics": "histogram buckets are fixed",
    "runtime": "the engine is built in",
    "ensemble_scheduling.max_inflight_requests": "an ensemble runs as one graph",
    "ensemble_scheduling.step.model_namespace": "model names are global",
}
_PROVIDERS = {"KIND_CPU": ["CPUExecutionProvider"], "KIND_GPU": ["CUDAExecutionProvider", "CPUExecutionProvider"]}


def from_pbtxt(text: str, name: str) -> tuple[ModelConfig, list[str]]:
    try:
        message = text_format.Parse(text, protos.message_class("inference.ModelConfig")())
    except text_format.ParseError as error:
        raise LoadError(f"config.pbtxt: {error}") from None
    return _translate(message, name, "config.pbtxt")


def from_json(text: str, name: str) -> tuple[ModelConfig, list[str]]:
    """The `config` parameter of a load request."""
    try:
        message = json_format.Parse(text, protos.message_class("inference.ModelConfig")())
    except json_format.ParseError as error:
        raise LoadError(f"config: {str(error).splitlines()[0]}") from None
    return _translate(message, name, "config")


def _translate(message: Any, name: str, origin: str) -> tuple[ModelConfig, list[str]]:
    for backend in {message.platform, message.backend} - _ONNX_BACKENDS:
        raise LoadError(f"{origin}: the '{backend}' backend is not supported; {EXPORT_HINT}")
    if message.platform == "ensemble" and not message.ensemble_scheduling.step:
        raise LoadError(f"{origin}: an ensemble needs ensemble_scheduling with at least one step")
    given = set(_fields_set(message))
    for field in sorted(given & _REFUSED.keys()):
        raise LoadError(f"{origin}: {field} is not supported; {_REFUSED[field]}")

    notes = [f"{field} has no effect: {why}" for field, why in _NO_EFFECT.items() if field in given]
    if message.name not in ("", name):
        notes.append(f"name has no effect: the model is called '{name}', after its folder")
    batch = [-1] if message.max_batch_size > 0 else []
    values = {
        "file": message.default_model_filename,
        "max_batch_size": message.max_batch_size,
        "inputs": {tensor.name: _input(tensor, batch) for tensor in message.input},
        "outputs": {tensor.name: _output(tensor, batch) for tensor in message.output},
        "serve_outputs": [tensor.name for tensor in message.output],
        "warmup": [_warmup(sample, bool(batch)) for sample in message.model_warmup] or None,
        "steps": [_step(step) for step in message.ensemble_scheduling.step],
        "metric_tags": dict(message.metric_tags),
        **_versions(message.version_policy),
        **(_batching(message.dynamic_batching) if "dynamic_batching" in given else {}),
        **_placement(message.instance_group, notes),
        **_parameters({key: value.string_value for key, value in sorted(message.parameters.items())}, notes),
    }
    return validate_config(values, origin), [f"{origin}: {note}" for note in notes]


def _fields_set(message: Any, prefix: str = "") -> Iterator[str]:
    """Dotted names of all the fields that are present, at any depth outside maps."""
    for field, value in message.ListFields():
        yield prefix + field.name
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _fields_set(item, f"{prefix}{field.name}.")


def _enum_name(message: Any, field: str) -> str:
    value = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(getattr(message, field))
    if value is None:
        raise LoadError(f"{field} cannot be {getattr(message, field)}")
    return value.name


def _tensor(tensor: Any, batch: list[int]) -> dict[str, Any]:
    datatype = _enum_name(tensor, "data_type").removeprefix("TYPE_")
    return {
        "datatype": {"INVALID": None, "STRING": "BYTES"}.get(datatype, datatype),
        "shape": [*batch, *tensor.dims] if tensor.dims else None,
        "reshape": [*batch, *tensor.reshape.shape] if tensor.HasField("reshape") else None,
    }


def _input(tensor: Any, batch: list[int]) -> dict[str, Any]:
    image_format = _enum_name(tensor, "format").removeprefix("FORMAT_")
    return _tensor(tensor, batch) | {"optional": tensor.optional, "format": image_format}


def _output(tensor: Any, batch: list[int]) -> dict[str, Any]:
    return _tensor(tensor, batch) | {"labels_file": tensor.label_filename}


def _versions(policy: Any) -> dict[str, Any]:
    match policy.WhichOneof("policy_choice"):
        case "all":
            return {"versions": "all"}
        case "specific":
            return {"versions": list(policy.specific.versions)}
    return {"latest_versions": policy.latest.num_versions or 1}


def _batching(batching: Any) -> dict[str, Any]:
    values: dict[str, Any] = {"batching": "wanted"}
    if batching.HasField("default_queue_policy"):
        values["queue"] = _queue(batching.default_queue_policy)
    if batching.priority_levels:
        values["priority_levels"] = batching.priority_levels
        values["priority"] = batching.default_priority_level
        values["queue_by_priority"] = {level: _queue(queue) for level, queue in batching.priority_queue_policy.items()}
    return values


def _queue(policy: Any) -> dict[str, Any]:
    return {
        "timeout_secs": policy.default_timeout_microseconds / 1e6,
        "allow_timeout_override": policy.allow_timeout_override,
        "on_timeout": _enum_name(policy, "timeout_action").lower(),
        "max_size": policy.max_queue_size,
    }


def _placement(groups: Any, notes: list[str]) -> dict[str, Any]:
    kinds = {_enum_name(group, "kind") for group in groups}
    gpus = sorted({gpu for group in groups for gpu in group.gpus})
    if len(gpus) > 1:
        notes.append(f"instance_group.gpus past the first has no effect: the model runs on GPU {gpus[0]}")
    kind = "KIND_GPU" if "KIND_GPU" in kinds else "KIND_CPU" if kinds == {"KIND_CPU"} else "KIND_AUTO"
    if kind == "KIND_GPU" and why_no_gpu():
        notes.append(f"instance_group.kind has no effect: {why_no_gpu()}")
        kind = "KIND_CPU"
    return {"providers": _PROVIDERS.get(kind, []), "gpu": gpus[0] if gpus else 0}


def _parameters(parameters: dict[str, str], notes: list[str]) -> dict[str, Any]:
    """ONNX Runtime's tuning, and `trunkline.*` keys for the settings that Triton has no field for."""
    ours = {"intra_op_thread_count": "threads"} | {
        f"trunkline.{key}": key for key in ("batching", "packing", "threads")
    }
    notes.extend(f"parameters.{key} has no effect" for key in parameters if key not in ours)
    return {ours[key]: value for key, value in parameters.items() if key in ours}


def _warmup(sample: Any, batched: bool) -> dict[str, Any]:
    rows = [max(sample.batch_size, 1)] if batched else []
    inputs = {
        name: {
            "shape": [*rows, *tensor.dims],
            "data": "random" if tensor.random_data else "zeros",
            "file": tensor.input_data_file and f"warmup/{tensor.input_data_file}",
        }
        for name, tensor in sample.inputs.items()
    }
    return {"count": sample.count or 1, "inputs": inputs}


def _step(step: Any) -> dict[str, Any]:
    return {
        "model": step.model_name,
        "version": step.model_version if step.model_version > 0 else None,
        "inputs": dict(step.input_map),
        "outputs": dict(step.output_map),
    }
