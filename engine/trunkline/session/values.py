"""OrtValue."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from trunkline.errors import InvalidArgument
from trunkline.graph.model import element_name
from trunkline.graph.tensors import dtype_of, element_type_of
from trunkline.session.devices import Device, Host, device, device_of_dlpack

ElementType: TypeAlias = int | DTypeLike
"""A NumPy type, or ONNX's number for one."""


class OrtValue:
    """A tensor in some device's memory, or a sequence, a map or an empty optional that a run gave.

    On the CPU it shares its array's memory.
    """

    def __init__(self, data: Any, where: Device | None = None) -> None:
        self.data = data
        self.device = where or device()

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        where = device(device_type, device_id)
        return cls(where.adopt(as_tensor(np.asarray(numpy_obj))), where)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> "OrtValue":
        """Reads the same bytes as another type of the same size, such as bfloat16 from uint16."""
        dtype = as_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize or object in (dtype, data.dtype):
            raise InvalidArgument(f"an array of {data.dtype.name} cannot be read as {dtype.name}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        where = device(device_type, device_id)
        return cls(where.empty(as_shape(shape), as_dtype(element_type)), where)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        """Shares the memory of any tensor that has `__dlpack__`, such as PyTorch's."""
        if not hasattr(data, "__dlpack_device__"):
            raise InvalidArgument("from_dlpack takes the tensor itself, not a capsule made from it")
        where = device_of_dlpack(*data.__dlpack_device__())
        array = where.from_dlpack(data)
        if not array.flags.c_contiguous:
            raise InvalidArgument("a tensor must be contiguous to share its memory")
        return cls(array, where)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def on_host(self) -> Any:
        """The value as `InferenceSession.run` would return it."""
        return self.device.to_host(self.data) if self.is_tensor() else self.data

    def numpy(self) -> np.ndarray:
        return self.device.to_host(self._tensor)

    def update_inplace(self, data: "np.ndarray | OrtValue") -> None:
        """Overwrites the elements, which stay at the same address."""
        source = data if isinstance(data, OrtValue) else OrtValue.ortvalue_from_numpy(data)
        target, array = self._tensor, source._tensor
        if (array.dtype, array.shape) != (target.dtype, target.shape):
            raise InvalidArgument(f"a {_describe(array)} does not fit a buffer of {_describe(target)}")
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise InvalidArgument("the buffer is read-only")
        target[...] = source.to(self.device).data
        self.device.wait()

    def to(self, where: Device) -> "OrtValue":
        if not self.is_tensor():
            return self
        return OrtValue(where.adopt(self.numpy() if isinstance(where, Host) else self.data), where)

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def element_type(self) -> int:
        return element_type_of(self._tensor.dtype)

    def data_type(self) -> str:
        return _notation(self.data)

    def device_name(self) -> str:
        return self.device.name

    def data_ptr(self) -> int:
        return self.device.address(self._tensor)

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def has_value(self) -> bool:
        return self.data is not None

    def is_tensor(self) -> bool:
        return hasattr(self.data, "dtype")

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.data, list) and all(hasattr(item, "dtype") for item in self.data)

    @property
    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise InvalidArgument(f"the value is not a tensor but {self.data_type()}")
        return self.data


def as_tensor(array: np.ndarray) -> np.ndarray:
    """In the engine's form: strings as `str` objects, numbers in this machine's byte order."""
    if array.dtype.kind == "S":
        return np.asarray(np.strings.decode(array, errors="replace")).astype(object)
    if array.dtype.kind in "UT":
        return array.astype(object)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_dtype(element_type: ElementType) -> np.dtype:
    try:
        dtype = dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)
        return dtype_of(element_type_of(dtype))
    except (ValueError, TypeError, KeyError):
        raise InvalidArgument(f"{element_type!r} is not an ONNX element type") from None


def as_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise InvalidArgument(f"{list(shape)} is not a shape")
    return tuple(map(int, shape))


def _describe(array: Any) -> str:
    return f"{array.dtype.name}{list(array.shape)}"


def _notation(value: Any) -> str:
    if isinstance(value, list):
        return f"seq({_notation(value[0] if value else None)})"
    if isinstance(value, dict) and value:
        key, item = next(iter(value.items()))
        item_type = {float: "float", int: "int64"}.get(type(item), "string")
        return f"map({'string' if isinstance(key, str) else 'int64'},tensor({item_type}))"
    return f"tensor({element_name(element_type_of(value.dtype))})" if hasattr(value, "dtype") else "undefined"
