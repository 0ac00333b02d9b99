"""Session and run options."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from trunkline import errors
from trunkline.errors import InvalidArgument
from trunkline.providers import Signal
from trunkline.providers.run import Timing
from trunkline.session.values import OrtValue, as_shape

NODE_PRIORITIES = "trunkline.node_priorities"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    """Refused when set."""
    # Accepted for ONNX Runtime's sake. They tune machinery that this engine does not have, and never change a result.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_per_session_threads: bool = True
    config: dict[str, str] = field(default_factory=dict)
    initializers: dict[str, np.ndarray] = field(default_factory=dict)
    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Use this value for the model's initializer `name`, if it has one. It is read when a session is made."""
        if name in self.initializers:
            raise RuntimeError(f"an initializer named {name!r} has already been added")
        if not isinstance(ort_value, OrtValue):
            raise InvalidArgument(f"initializer {name!r} must be an OrtValue; see OrtValue.ortvalue_from_numpy")
        self.initializers[name] = ort_value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """The external data files of these tensors are never opened."""
        if len(names) != len(values):
            raise InvalidArgument(f"{len(names)} names are given for {len(values)} values")
        for name, value in zip(names, values):
            self.add_initializer(name, value)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        (self.sizes_by_name[name],) = as_shape([size])

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        if not denotation:
            raise InvalidArgument("the denotation is empty")
        (self.sizes_by_denotation[denotation.lower()],) = as_shape([size])

    def set_node_priority(self, node_name: str, priority: int) -> None:
        """Under `ExecutionOrder.PRIORITY_BASED`, the ready node with the least number runs first. The default is 0."""
        earlier = json.loads(self.config.get(NODE_PRIORITIES, "{}"))
        self.config[NODE_PRIORITIES] = json.dumps(earlier | {node_name: priority})

    def register_custom_ops_library(self, path: str) -> None:
        raise errors.NotImplemented("ONNX Runtime's operator libraries cannot be loaded; see trunkline.custom_operator")

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self.config:
            raise RuntimeError(f"the session options have no entry {key!r}")
        return self.config[key]


class RunOptions:
    """One object may steer several runs, from any thread."""

    def __init__(self) -> None:
        self.signal = Signal()
        self.threads = 0
        """At most this many threads work on the run; 0 leaves it to the session."""
        self.priority = 0
        """On a GPU, the kernels of a run with a higher number go first."""
        self.keeps_on_device = False
        """Set by a binding that wants outputs in a device's memory."""
        self.logid = ""
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.only_execute_path_to_fetches = True
        self.config: dict[str, str] = {}
        self.timings: list[Timing] | None = None
        """Set by `InferenceSession.profile`."""

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.config[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self.config:
            raise RuntimeError(f"the run options have no entry {key!r}")
        return self.config[key]

    @property
    def terminate(self) -> bool:
        return self.signal.terminated

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self.signal.set(terminated=bool(value))

    def pause(self) -> None:
        """Stop at the next tile and free the pool's threads, keeping all that is computed so far."""
        self.signal.set(paused=True)

    def resume(self) -> None:
        self.signal.set(paused=False)
