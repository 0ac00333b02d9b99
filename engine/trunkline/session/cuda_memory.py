"""`OrtValue`s in GPU memory, as CuPy arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trunkline.errors import InvalidArgument
from trunkline.providers.cuda import CudaProvider
from trunkline.session import providers
from trunkline.session.devices import Device


class CudaMemory(Device):
    def __init__(self, name: str, index: int) -> None:
        super().__init__(name, index)
        (provider, _) = providers.start([(CudaProvider.name, {"device_id": index})], None)
        assert isinstance(provider, CudaProvider)
        import cupy

        self._cupy, self._gpu = cupy, provider.device

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Any:
        array = self._gpu.empty(shape, _numeric(dtype))
        with self._gpu.current():
            array.data.memset(0, array.nbytes)
        self.wait()
        return array

    def adopt(self, array: Any) -> Any:
        if isinstance(array, self._cupy.ndarray) and array.device.id == self.index:
            return array
        source = np.asarray(array if isinstance(array, np.ndarray) else array.get(), order="C")
        copy = self._gpu.empty(source.shape, _numeric(source.dtype))
        with self._gpu.current():
            copy.set(source)
        self.wait()
        return copy

    def at_address(self, address: int, shape: Sequence[int], dtype: np.dtype) -> Any:
        cuda = self._cupy.cuda
        with self._gpu.current():
            found = cuda.runtime.pointerGetAttributes(address)
            # A kernel that touches a bad address spoils the GPU for every session in the process.
            if not found.devicePointer or found.device != self.index:
                raise InvalidArgument(f"{address:#x} is not an address in the memory of {self._gpu.name}")
            memory = cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, None, self.index)
            return self._cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0))

    def from_dlpack(self, tensor: Any) -> Any:
        with self._gpu.current():
            return self._cupy.from_dlpack(tensor)

    def address(self, array: Any) -> int:
        return array.data.ptr

    def to_host(self, array: Any) -> np.ndarray:
        return array.get()

    def wait(self) -> None:
        with self._gpu.current():
            self._cupy.cuda.get_current_stream().synchronize()


def _numeric(dtype: np.dtype) -> np.dtype:
    if dtype == object:
        raise InvalidArgument("strings cannot be kept on a GPU")
    return dtype
