"""Holds real values to the types and guards that a plan was made under. Generated code relies on both."""

from collections.abc import Sequence
from typing import Any

from trunkline.graph import Expr, Value
from trunkline.graph.dims import evaluator, is_symbol, symbols_in


class Check:
    """Reads the symbols that `values` show first, then tests the values' shapes and every guard that can now be told.

    `bound` and `guards` are updated, so that each symbol is read once and each guard is tested once.
    """

    def __init__(self, values: Sequence[Value], bound: set[str], guards: set[Expr]) -> None:
        tensors = {position: value for position, value in enumerate(values) if value.type.is_tensor}
        self.reads: list[tuple[str, int, int]] = []
        for position, value in tensors.items():
            for axis, dim in enumerate(value.shape):
                if is_symbol(dim) and str(dim) not in bound:
                    bound.add(str(dim))
                    self.reads.append((str(dim), position, axis))
        due = [guard for guard in guards if symbols_in([guard]) <= bound] if self.reads else []
        guards.difference_update(due)
        self.expected = [(position, value.dtype, evaluator(value.shape)) for position, value in tensors.items()]
        self._guards = evaluator(due) if due else None

    def passes(self, arrays: Sequence[Any], sizes: dict[str, int]) -> bool:
        """Adds the symbols that it reads to `sizes`."""
        try:
            for name, position, axis in self.reads:
                sizes[name] = size = arrays[position].shape[axis]
                if size == 0:
                    return False
            for position, dtype, shape in self.expected:
                if arrays[position].dtype != dtype or arrays[position].shape != shape(sizes):
                    return False
            return not self._guards or min(self._guards(sizes)) >= 0
        except (AttributeError, LookupError, ZeroDivisionError):  # not a tensor, too few axes, or a size without value
            return False
