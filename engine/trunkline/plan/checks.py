"""Holds real values to the types and guards that a plan was made under. Generated code relies on both."""

from collections.abc import Iterable, Sequence
from typing import Any

from trunkline.graph import Dim, Expr, Value
from trunkline.graph.dims import evaluator, is_symbol, symbols_in


class Check:
    """Reads the symbols that `values` show first, then tests the values' shapes and every guard that can now be told.

    `bound` and `guards` are updated, so that each symbol is read once and each guard is tested once.
    """

    def __init__(self, values: Sequence[Value], bound: set[str], guards: set[Expr]) -> None:
        self._tensors = [
            (position, value.dtype, value.rank) for position, value in enumerate(values) if value.type.is_tensor
        ]
        self.reads: list[tuple[str, int, int]] = []
        for position, _, _ in self._tensors:
            for axis, dim in enumerate(values[position].shape):
                if is_symbol(dim) and str(dim) not in bound:
                    bound.add(str(dim))
                    self.reads.append((str(dim), position, axis))
        due = [guard for guard in guards if symbols_in([guard]) <= bound] if self.reads else []
        guards.difference_update(due)
        dims: Iterable[Dim] = (dim for position, _, _ in self._tensors for dim in values[position].shape)
        self._expected, self._guards = evaluator(list(dims)), evaluator(due)

    def passes(self, arrays: Sequence[Any], sizes: dict[str, int]) -> bool:
        """Adds the symbols that it reads to `sizes`."""
        actual: tuple[int, ...] = ()
        for position, dtype, rank in self._tensors:
            array = arrays[position]
            if getattr(array, "dtype", None) is None or array.dtype != dtype or array.ndim != rank:
                return False
            actual += array.shape
        for name, position, axis in self.reads:
            sizes[name] = size = arrays[position].shape[axis]
            if size == 0:
                return False
        try:
            return self._expected(sizes) == actual and min(self._guards(sizes), default=0) >= 0
        except (KeyError, ZeroDivisionError):
            return False
