"""Trunkline's engine. `import trunkline as rt` stands in for `import onnxruntime as rt`."""

from trunkline.graph.model import ModelMetadata
from trunkline.ops.randomness import set_seed
from trunkline.providers.cpu import default_thread_count
from trunkline.session.compose import Step, compose
from trunkline.session.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from trunkline.session.providers import get_all_providers, get_available_providers
from trunkline.session.session import InferenceSession, NodeArg
from trunkline.session.values import OrtValue
from trunkline.version import __version__

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "Step",
    "__version__",
    "compose",
    "default_thread_count",
    "get_all_providers",
    "get_available_providers",
    "set_seed",
]
