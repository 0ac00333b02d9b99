"""Holding a request against a model's inputs and outputs."""

from collections.abc import Mapping

import numpy as np

from trunkline_server.api.tensors import shown
from trunkline_server.errors import InvalidRequest
from trunkline_server.repository import ServedModel
from trunkline_server.request import DATATYPES, InferRequest, TensorSpec


def conform(request: InferRequest, model: ServedModel) -> None:
    """Raise unless the model can take the request. A shape that is only spelled differently is put right."""
    inputs, specs = request.inputs, model.inputs
    for name, array in inputs.items():
        spec = specs.get(name)
        if spec is None:
            raise _unknown("input", name, model.name, specs)
        if DATATYPES[array.dtype] != spec.datatype:
            raise InvalidRequest(
                f"input '{name}' has datatype {DATATYPES[array.dtype]}, but model '{model.name}' takes {spec.datatype}"
            )
        if spec.shape is not None and not _fits(array.shape, spec.shape):
            inputs[name] = _without_trailing_one(array, spec.shape, name, model.name)
    if len(inputs) < len(specs):
        missing = [name for name, spec in specs.items() if name not in inputs and not spec.optional]
        if missing:
            raise InvalidRequest(f"the request lacks inputs that model '{model.name}' needs: {', '.join(missing)}")
    for name in request.outputs:
        if name not in model.outputs:
            raise _unknown("output", name, model.name, model.outputs)
    if request.outputs and len(set(request.outputs)) < len(request.outputs):
        raise InvalidRequest("the request names an output more than once")


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    if len(shape) != len(wanted):
        return False
    for size, wanted_size in zip(shape, wanted):  # noqa: SIM110 - a generator would double this function's time
        if size != wanted_size and wanted_size != -1:
            return False
    return True


def _without_trailing_one(array: np.ndarray, wanted: tuple[int, ...], name: str, model: str) -> np.ndarray:
    # MLServer's codecs send a vector as a column, and Triton's clients send a scalar with shape [1].
    if len(wanted) <= 1 and _fits(array.shape, (*wanted, 1)):
        return array.reshape(array.shape[:-1])
    raise InvalidRequest(f"input '{name}' has shape {list(array.shape)}, but model '{model}' takes {list(wanted)}")


def _unknown(kind: str, name: str, model: str, specs: Mapping[str, TensorSpec]) -> InvalidRequest:
    return InvalidRequest(f"model '{model}' has no {kind} {shown(name)}; its {kind}s are: {', '.join(specs)}")
