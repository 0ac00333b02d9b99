"""Reads a session's options. One that would change behaviour works or is refused; none is ignored."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trunkline import errors
from trunkline.errors import InvalidArgument
from trunkline.plan import Settings
from trunkline.providers import Provider, Run
from trunkline.providers.cpu import default_thread_count
from trunkline.providers.run import Spinning
from trunkline.session.options import NODE_PRIORITIES, ExecutionOrder, GraphOptimizationLevel, SessionOptions

EXTERNAL_DATA_ROOT = "trunkline.external_data_root"
_OWN_ENTRIES = (EXTERNAL_DATA_ROOT, NODE_PRIORITIES, "trunkline.generated_kernels", "trunkline.pack_tokens")
_REFUSED_ENTRIES = {
    "session.intra_op_thread_affinities": ("", "all sessions share one pool of threads; pin the process instead"),
    "session.load_model_format": ("ONNX", "only ONNX files can be loaded"),
    "session.disable_cpu_ep_fallback": ("0", "the CPU runs whatever other providers do not"),
    "session.strict_shape_type_inference": ("0", "declared shapes of outputs and inner values are only hints"),
    "ep.context_enable": ("0", "compiled kernels are kept in the cache folder"),
}
"""ONNX Runtime's entries, each with the one value that this engine can honour. Its others only tune its speed."""


def check(options: SessionOptions, keywords: Mapping[str, Any]) -> None:
    if options.optimized_model_filepath:
        raise errors.NotImplemented("optimized_model_filepath is not supported: a plan is machine code, not ONNX")
    if keywords.get("read_config_from_model"):
        raise errors.NotImplemented("read_config_from_model is not supported: a model file cannot set options")
    # The optimisers that `disabled_optimizers` names are ONNX Runtime's, so none of them ever runs.
    if unknown := keywords.keys() - {"disabled_optimizers", "enable_fallback", "read_config_from_model"}:
        raise TypeError(f"InferenceSession got an unexpected keyword argument {min(unknown)!r}")
    for key, value in options.config.items():
        if key.startswith("trunkline.") and key not in _OWN_ENTRIES:
            raise InvalidArgument(f"unknown session entry {key!r}; Trunkline's own are {list(_OWN_ENTRIES)}")
        if key in _REFUSED_ENTRIES and value not in ("", _REFUSED_ENTRIES[key][0]):
            raise errors.NotImplemented(f"session entry {key}={value} is not supported: {_REFUSED_ENTRIES[key][1]}")


def plan_settings(options: SessionOptions, providers: Sequence[Provider]) -> Settings:
    return Settings(
        providers=providers if flag(options, "trunkline.generated_kernels", True) else (),
        optimise=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
        by_priority=options.execution_order == ExecutionOrder.PRIORITY_BASED,
        pack_tokens=flag(options, "trunkline.pack_tokens", True),
    )


def default_run(options: SessionOptions) -> Run:
    duration = options.config.get("session.intra_op.spin_duration_us", str(Spinning().within_run))
    if not duration.isdecimal() or len(duration) > 9:
        raise InvalidArgument(f"session.intra_op.spin_duration_us must be a number of microseconds, not {duration!r}")
    within_run = int(duration) if flag(options, "session.intra_op.allow_spinning", True) else 0
    spinning = Spinning(within_run, 0 if flag(options, "session.force_spinning_stop") else within_run)
    return Run(max(options.intra_op_num_threads, 0) or default_thread_count(), spinning=spinning)


def node_priorities(options: SessionOptions) -> dict[str, int]:
    try:
        priorities = json.loads(options.config.get(NODE_PRIORITIES, "{}"))
    except ValueError:
        priorities = None
    if not isinstance(priorities, dict) or not all(type(number) is int for number in priorities.values()):
        raise InvalidArgument(f"{NODE_PRIORITIES} must be a JSON object from node names to integers")
    return priorities


def flag(options: SessionOptions, key: str, default: bool = False) -> bool:
    value = options.config.get(key, str(int(default)))
    if value not in ("0", "1"):
        raise InvalidArgument(f'session entry {key} must be "0" or "1", not {value!r}')
    return value == "1"
