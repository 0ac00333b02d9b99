"""Reads ONNX tensors (embedded, external or sparse) into the registry."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from trunkline.errors import InvalidArgument, InvalidGraph, NoSuchFile
from trunkline.graph.wire import Span
from trunkline.weights import Weight, intern, intern_from

_LARGEST_SPARSE_BYTES = 2**32


def dtype_of(element_type: int) -> np.dtype:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise ValueError(f"{element_type} is not an ONNX element type") from None


def element_type_of(dtype: np.dtype) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


class TensorReader:
    """External data is looked up beside `model_path`, and must lie within `root` once links are followed."""

    def __init__(
        self, model_path: Path | None = None, root: Path | None = None, supplied: Mapping[str, np.ndarray] | None = None
    ) -> None:
        self._model_path = model_path
        self._root = root
        self._supplied = supplied or {}

    def initializers(self, graph: onnx.GraphProto, spans: Mapping[int, Span]) -> dict[str, Weight]:
        """A supplied tensor stands in for the one of its name, which is never read."""
        weights = {}
        for position, tensor in enumerate(graph.initializer):
            weights[tensor.name] = self._stand_in(tensor, tuple(tensor.dims)) or self.dense(tensor, spans.get(position))
        for sparse in graph.sparse_initializer:
            weights[sparse.values.name] = self._stand_in(sparse.values, tuple(sparse.dims)) or self.sparse(sparse)
        return weights

    def _stand_in(self, tensor: onnx.TensorProto, shape: tuple[int, ...]) -> Weight | None:
        if (array := self._supplied.get(tensor.name)) is None:
            return None
        dtype = dtype_of(tensor.data_type)
        if (array.dtype, array.shape) != (dtype, shape):
            raise InvalidArgument(
                f"initializer {tensor.name!r} is {dtype.name}{list(shape)} in the model, "
                f"but the value supplied is {array.dtype.name}{list(array.shape)}"
            )
        return intern(array)

    def dense(self, tensor: onnx.TensorProto, span: Span | None = None) -> Weight:
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a dimension is negative")
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor)
            return _from_span(tensor, span) if span else intern(numpy_helper.to_array(tensor))
        except (ValueError, TypeError, KeyError) as error:
            raise InvalidGraph(f"tensor {tensor.name!r} is damaged: {error}") from None

    def sparse(self, tensor: onnx.SparseTensorProto) -> Weight:
        values, indices, shape = self.dense(tensor.values).array, self.dense(tensor.indices).array, tuple(tensor.dims)
        try:
            if math.prod(shape) * values.itemsize > _LARGEST_SPARSE_BYTES:
                raise ValueError(f"its dense form would pass {_LARGEST_SPARSE_BYTES} bytes")
            dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            if values.size and (values.ndim != 1 or indices.shape[:1] != values.shape):
                raise ValueError(f"it has {values.size} values but indices of shape {list(indices.shape)}")
            if values.size:
                coordinates = tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, shape)
                dense.reshape(-1)[np.ravel_multi_index(coordinates, shape)] = values
        except (ValueError, TypeError) as error:
            raise InvalidGraph(f"sparse tensor {tensor.values.name!r} is damaged: {error}") from None
        return intern(dense)

    def _external(self, tensor: onnx.TensorProto) -> Weight:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        try:
            with self._resolve(location).open("rb") as file:
                available = os.fstat(file.fileno()).st_size - offset
                length = int(entries.get("length", 0)) or min(available, _natural_bytes(tensor))
                if offset < 0 or not 0 <= length <= available:
                    raise ValueError(f"external data file {location!r} is too short")
                return _from_span(tensor, Span(file, offset, length))
        except OSError as error:
            raise NoSuchFile(f"cannot read external data file {location!r}: {error.strerror}") from None

    def _resolve(self, location: str) -> Path:
        if self._model_path is None:
            raise InvalidGraph("a model with external data must be loaded from its path, not from bytes")
        folder = self._model_path.parent
        path = Path(os.path.realpath(folder / location))  # `resolve` raises on a circle of links
        # In a Hugging Face cache the model is itself a link into `blobs/`, and so is its data.
        linked_beside_model = not os.path.isabs(location) and ".." not in Path(location).parts
        inside = path.is_relative_to((self._root or folder).resolve())
        if not (inside or (linked_beside_model and path.parent == self._model_path.resolve().parent)):
            raise InvalidGraph(f"external data file {location!r} is outside the model's folder")
        if not path.is_file():
            raise NoSuchFile(f"external data file {location!r} does not exist")
        return path


def _natural_bytes(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * dtype_of(tensor.data_type).itemsize


def _from_span(tensor: onnx.TensorProto, span: Span) -> Weight:
    dtype = dtype_of(tensor.data_type)
    if dtype == object:
        raise ValueError("strings cannot be raw data")
    if span.length != _natural_bytes(tensor) or dtype.kind not in "fiu":
        # Narrow types are packed several to a byte; onnx knows how, and reports a wrong length.
        span.file.seek(span.offset)
        packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=span.file.read(span.length))
        return intern(numpy_helper.to_array(packed))
    return intern_from(span.file, span.offset, dtype, tuple(tensor.dims))
