"""Finishes the sums of a product while they are still in the cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trunkline.providers.cpu.jit import Pointer, Val
from trunkline.providers.cpu.jit.values import joined
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels.elements import cost, evaluate
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

_SHORT_COST = 12
_CHAINS = 6


class Finished(NamedTuple):
    """One row's sums for a panel, and where that row starts in the output or in an operand."""

    sums: Pointer
    start_in: Callable[[View], Pointer]


@dataclass(frozen=True)
class Epilogue:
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
                (row_of(view) + first_column).prefetch_all(width, to_write=view is self.out)

    def store(self, rows: Sequence[Finished], first_column: Val, width: int) -> None:
        """Some rows of one panel, which may reach past the last column."""
        k, columns = self.k, self.out.shape[self.column_axis]
        starts = [{view: row.start_in(view) for view in self.views} for row in rows]
        whole = isinstance(columns, int) and columns % width == 0
        stop = None if whole else (first_column + width).at_most(k.size(columns))
        for column, lanes in [(first_column, width)] if stop is None else k.spans(first_column, stop, columns, width):
            self.store_vectors([(row.sums + (column - first_column)).load(lanes) for row in rows], starts, column)

    def store_vectors(self, sums: Sequence[Val], starts: Sequence[Mapping[View, Pointer]], column: Val) -> None:
        """The rows go as one long vector, since a function such as GELU is otherwise bound by its latency."""
        lanes, anchor = sums[0].lanes, joined(sums)
        steps = {view: self.k.stride(view.strides[self.column_axis]) for view in self.views}
        at = {view: [start[view] + column * step for start in starts] for view, step in steps.items()}
        known = {term: anchor for term in self.result.walk() if term.op == "Anchor"}
        for term, view in self.result.loads.items():
            known[term] = joined([place.load(lanes, steps[view]).splat(lanes) for place in at[view]])
        result = evaluate(self.k, self.result, known)[self.result].splat(anchor.lanes)
        for place, piece in zip(at[self.out], result.pieces(lanes)):
            place.store(piece, steps[self.out])

    def rows_at_once(self, width: int) -> int:
        return max(_CHAINS * self.k.target.lanes // width, 1) if cost(self.result) > _SHORT_COST else 1
