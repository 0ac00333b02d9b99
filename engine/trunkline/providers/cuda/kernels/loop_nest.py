"""Any fused expression of elementwise operators and reductions, over strided views."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from trunkline.graph.dims import ceil_div, estimate, product
from trunkline.providers.cuda.kernel import Index, Kernel, Target, is_float, number, power_of_two, working
from trunkline.providers.cuda.kernels.elements import evaluate, finish
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

TILE = 1024
_LONGEST_ROW_IN_REGISTERS = 8192
_COMBINE = {"ReduceSum": "add", "ReduceProd": "multiply", "ReduceMax": "maximum", "ReduceMin": "minimum"}


def loop_nest(target: Target, result: Term, out: View, reduced: Collection[int]) -> Kernel:
    if reduced:
        return _Rows(target, result, out, reduced).kernel()
    count = product(out.shape)
    k = Kernel("elementwise", target, ceil_div(count, TILE))
    finish(k, result, "", out, [k.span(f"program * {TILE}", TILE, count, out.order)])
    return k


def identity(reduction: str, dtype: np.dtype) -> str:
    if reduction in ("ReduceSum", "ReduceProd"):
        return number(reduction == "ReduceProd", dtype)
    least, most = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return number(least if reduction == "ReduceMax" else most, dtype)


class _Rows:
    """A program takes a few rows. Short rows are read once; long ones are read again for each reduction."""

    def __init__(self, target: Target, result: Term, out: View, reduced: Collection[int]) -> None:
        self.result, self.out = result, out
        widest = max((out, *result.loads.values()), key=lambda view: sum(stride != 0 for stride in view.strides))
        kept = [axis for axis in widest.order if axis not in reduced]
        self.axes = [axis for axis in widest.order if axis in reduced]
        count, self.length = (product(out.shape[axis] for axis in axes) for axes in (kept, self.axes))
        rows_are_adjacent = widest.order[-1] in kept
        longest = 64 if rows_are_adjacent else _LONGEST_ROW_IN_REGISTERS
        self.whole = isinstance(self.length, int) and self.length <= longest
        stride = 64 if rows_are_adjacent else 4 * TILE if estimate(self.length, 64) >= 4 * TILE else 256
        self.width = power_of_two(int(self.length)) if self.whole else stride
        self.height = max(TILE // self.width, 1)
        self.k = Kernel("rows", target, ceil_div(count, self.height), warps=8 if self.width > 2 * TILE else 4)
        self.rows = self.k.span(f"program * {self.height}", self.height, count, kept, along=0)
        self.columns = self.k.span("0", self.width, self.length, self.axes, along=1) if self.whole else None
        self.known: dict[Term, str] = {}

    def kernel(self) -> Kernel:
        for term in self.result.walk():
            if term.op in _COMBINE:
                self.known[term] = self._reduce(term)
        if all(self.out.strides[axis] == 0 for axis in self.axes):
            self.k.store(self.out, [self.rows], self._value(self.result, [self.rows]))
        else:
            with self._sweep() as columns:
                self.k.store(self.out, [self.rows, columns], self._value(self.result, [self.rows, columns]))
        return self.k

    def _reduce(self, term: Term) -> str:
        k, combine = self.k, _COMBINE[term.op]
        nothing = k.let(f"tl.broadcast_to({identity(term.op, working(term.dtype))}, [{self.height}, {self.width}])")
        total = k.let(nothing)
        with self._sweep() as columns:
            value = self._value(term.args[0], [self.rows, columns])
            value = f"tl.where({columns.mask}, {value}, {nothing})" if columns.mask else value
            k.line(f"{total} = {combine}({total}, {value})")
        return k.let(f"tl.reduce({total}, 1, {combine})[:, None]")

    @contextmanager
    def _sweep(self) -> Iterator[Index]:
        if self.columns:
            yield self.columns
        else:
            with self.k.block(f"for start in range(0, {self.k.size(self.length)}, {self.width})"):
                yield self.k.span("start", self.width, self.length, self.axes, along=1)

    def _value(self, term: Term, indices: list[Index]) -> str:
        def load(operand: Term) -> str:
            assert operand.view
            return self.k.load(operand.view, indices)

        values = evaluate(self.k, term, self.known, load, coarse=self.out.dtype != self.result.dtype)
        if self.whole:
            self.known.update(values)
        return values[term]
