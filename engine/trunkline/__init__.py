"""Trunkline's engine. `import trunkline as rt` stands in for `import onnxruntime as rt`."""

from trunkline import errors
from trunkline.graph.model import ModelMetadata
from trunkline.ops.randomness import set_seed
from trunkline.providers.cpu import default_thread_count
from trunkline.session.binding import IOBinding
from trunkline.session.compose import Step, compose
from trunkline.session.custom import TensorType, custom_operator
from trunkline.session.environment import get_device, set_default_logger_severity
from trunkline.session.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from trunkline.session.profiling import KernelTime
from trunkline.session.providers import get_all_providers, get_available_providers
from trunkline.session.session import InferenceSession, NodeArg
from trunkline.session.values import OrtValue
from trunkline.version import __version__

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "KernelTime",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "Step",
    "TensorType",
    "__version__",
    "compose",
    "custom_operator",
    "default_thread_count",
    "errors",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_seed",
]
