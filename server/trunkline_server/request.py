"""What every protocol decodes to and encodes from, and the protocol's datatypes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from trunkline_server.errors import InvalidRequest

Tensors: TypeAlias = dict[str, np.ndarray]
"""Arrays by name. BYTES tensors are object arrays of `str`. Inputs may be read-only views of the request's body."""

DTYPES: Mapping[str, np.dtype] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
}
DATATYPES: Mapping[np.dtype, str] = {dtype: name for name, dtype in DTYPES.items()}

_ONNX_ELEMENTS = {"float16": "FP16", "bfloat16": "BF16", "float": "FP32", "double": "FP64", "string": "BYTES"}
DATATYPE_OF_ONNX_TYPE: Mapping[str, str] = {
    **{f"tensor({name.lower()})": name for name in DTYPES if "INT" in name or name == "BOOL"},
    **{f"tensor({element})": name for element, name in _ONNX_ELEMENTS.items()},
}
"""From the `type` of a session's input or output, such as "tensor(float)"."""


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A model's input or output as clients see it."""

    name: str
    datatype: str
    shape: tuple[int, ...] | None
    """With the batch axis; -1 is a free dimension; None is an unknown rank."""
    optional: bool = False
    labels: tuple[str, ...] = ()
    """Names of the classes along an output's last axis."""


@dataclass(slots=True)
class InferRequest:
    model: str
    version: str
    """Empty for the newest ready version."""
    inputs: Tensors
    outputs: tuple[str, ...] = ()
    """Empty for all outputs."""
    id: str = ""
    priority: int = 0
    """1 is the most urgent; 0 is the model's default."""
    timeout_us: int = 0
    """The longest wait in the queue; 0 is the model's default."""
    deadline: float | None = None
    """When the caller stops waiting, by `time.monotonic`."""
    top_classes: dict[str, int] = field(default_factory=dict)
    """For outputs asked for as a classification, how many classes to list."""

    def read_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Take the scheduling parameters that the protocol defines; other keys are free-form and ignored."""
        self.priority = whole_number(parameters, "priority")
        self.timeout_us = whole_number(parameters, "timeout")


@dataclass(slots=True)
class InferResponse:
    model: str
    version: str
    outputs: Tensors
    id: str = ""


def whole_number(parameters: Mapping[str, Any], key: str) -> int:
    """Return a parameter that must be a non-negative integer, or 0 if it is absent."""
    value = parameters.get(key, 0)
    if type(value) not in (int, float) or value % 1 or not 0 <= value < 2**64:
        raise InvalidRequest(f"parameter '{key}' must be a non-negative integer, not {value!r:.40}")
    return int(value)
