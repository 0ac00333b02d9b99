"""OrtValue."""

import numpy as np

from trunkline.graph.model import element_name
from trunkline.graph.tensors import element_type_of


class OrtValue:
    """A tensor. On the CPU it shares its array's memory."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: np.ndarray, /) -> "OrtValue":
        return cls(np.asarray(numpy_obj))

    def numpy(self) -> np.ndarray:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return element_type_of(self._array.dtype)

    def data_type(self) -> str:
        return f"tensor({element_name(self.element_type())})"
