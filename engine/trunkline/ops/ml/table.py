"""A prepared search among a model's constant keys."""

from itertools import repeat

import numpy as np

from trunkline.weights import intern


class Table:
    """An attribute of internal operators. Its `repr` names its content, so equal tables merge."""

    def __init__(self, keys: np.ndarray) -> None:
        self.size, self._name = keys.size, intern(keys).key
        self._by_string: dict[str, int] | None = None
        if keys.dtype == object:
            self._by_string = dict(zip(keys.ravel()[::-1].tolist(), range(keys.size - 1, -1, -1)))
        else:
            self._sorted, self._places = np.unique(keys, return_index=True)

    def __repr__(self) -> str:
        return f"Table({self._name})"

    def find(self, x: np.ndarray) -> np.ndarray:
        """Where each element first occurs among the keys, or `size` if it does not. NaN finds NaN."""
        if (x.dtype == object) != (self._by_string is not None):
            raise ValueError(f"its keys cannot be compared with {'string' if x.dtype == object else x.dtype} input")
        if self._by_string is not None:
            found = map(self._by_string.get, x.ravel().tolist(), repeat(self.size))
            return np.fromiter(found, np.int64, x.size).reshape(x.shape)
        if not self.size:
            return np.zeros(x.shape, np.int64)
        nearest = np.minimum(self._sorted.searchsorted(x), len(self._sorted) - 1)
        keys = self._sorted[nearest]
        return np.where((keys == x) | ((keys != keys) & (x != x)), self._places[nearest], self.size)
