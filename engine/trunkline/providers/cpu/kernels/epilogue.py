"""Finishes the sums of a product while they are still in the cache."""

from collections.abc import Callable
from dataclasses import dataclass

from trunkline.providers.cpu.jit import Pointer, Val
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels.elements import evaluate
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

_LINE_BYTES = 64


@dataclass(frozen=True)
class Epilogue:
    """Its methods take `row_of`, which gives the start of the current row in `out` or in an operand."""

    k: Kernel
    result: Term
    out: View
    column_axis: int = -1

    @property
    def views(self) -> list[View]:
        return [self.out, *self.result.loads.values()]

    def prefetch(self, row_of: Callable[[View], Pointer], first_column: Val, width: int) -> None:
        for view in self.views:
            if view.strides[self.column_axis] == 1 and sum(stride != 0 for stride in view.strides) > 1:
                for line in range(0, width, _LINE_BYTES // view.dtype.itemsize):
                    (row_of(view) + first_column + line).prefetch(to_write=view is self.out)

    def store(self, sums: Pointer, row_of: Callable[[View], Pointer], first_column: Val, width: int) -> None:
        """One row of one panel."""
        k, columns = self.k, self.out.shape[self.column_axis]
        rows = {view: (row_of(view), k.stride(view.strides[self.column_axis])) for view in self.views}
        whole = isinstance(columns, int) and columns % width == 0
        stop = None if whole else (first_column + width).at_most(k.size(columns))
        for column, lanes in [(first_column, width)] if stop is None else k.spans(first_column, stop, columns, width):
            at = {view: (row + column * step, step) for view, (row, step) in rows.items()}
            known = {term: at[view][0].load(lanes, at[view][1]) for term, view in self.result.loads.items()}
            known |= {
                term: (sums + (column - first_column)).load(lanes) for term in self.result.walk() if term.op == "Anchor"
            }
            target, step = at[self.out]
            target.store(evaluate(k, self.result, known)[self.result].splat(lanes), step)
