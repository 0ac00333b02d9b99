"""The kernel for any mix of elementwise operators and reductions: norms, softmax, pooling, copies.

A row is all the elements that differ only along the reduced axes. Vectors run either along a row, or, where rows are
short or are not contiguous, across several rows at once.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np

from trunkline.graph.dims import product
from trunkline.providers.cpu.jit import Pointer, Val
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.elements import LONG_FUNCTIONS, OPERATIONS, cost, evaluate, fold
from trunkline.providers.strided import Axis, View, merged
from trunkline.providers.terms import Term

_COMBINE = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
_CHAINS = 4
"""Vectors reduced, or taken through a long function, side by side, to hide the latency of each."""
_UNROLLED_SIZE = 3

Pointers = list[Pointer]
"""The current element of the output and then of each operand."""


def loop_nest(k: Kernel, result: Term, out: View, reduced: Collection[int] = ()) -> None:
    views = [out, *result.loads.values()]
    leading = max(views, key=lambda view: sum(stride != 0 for stride in view.strides))
    order = [axis for axis in leading.order if out.shape[axis] != 1]
    kept = merged((axis for axis in order if axis not in reduced), views)
    along = merged((axis for axis in order if axis in reduced), views)
    along_rows = bool(along) and (not kept or (order[-1] in reduced and not _shorter(along[-1], k.target.lanes)))
    if not along_rows and len(kept) > 1 and _shorter(kept[-1], 4) and not _shorter(kept[-2], 4):
        kept[-2:] = kept[-1], kept[-2]
    across = kept.pop() if kept and not along_rows else Axis(1, (0,) * len(views))
    widest = k.target.lanes * (_CHAINS if along or any(term.op in LONG_FUNCTIONS for term in result.walk()) else 1)

    row_cost = cost(result) * product(axis.size for axis in along)
    outer = product(axis.size for axis in kept)
    chunk, chunks, each, k.tiles = k.tiling(_tiling, 4, outer, across.size, row_cost, widest)
    lane_strides = (along[-1] if along_rows else across).strides
    row = _Row(k, result, along, along_rows, [2 if stride == 2 else k.stride(stride) for stride in lane_strides])
    origins = [k.pointer(view) for view in views]
    start, stop = k.share(k.tile, each, outer * chunks)
    with k.grid(start, stop, [*(k.size(axis.size) for axis in kept), k.size(chunks)]) as (
        _,
        (*coordinates, chunk_index),
    ):
        pointers = origins
        for axis, coordinate in zip(kept, coordinates):
            pointers = _moved(pointers, coordinate, [k.stride(stride) for stride in axis.strides])
        if across.size == 1:
            row.compute(pointers, 1)
        else:
            for index, lanes in k.spans(*k.share(chunk_index, chunk, across.size), across.size, widest):
                row.compute(_moved(pointers, index, row.lane_strides), lanes)


def _tiling(threads: int, outer: int, across: int, row_cost: int, widest: int) -> tuple[int, int, int, int]:
    """(length of a chunk of the vector axis, chunks, chunks in a tile, tiles). `row_cost` is for about 8 rows."""
    rows, _ = blocks(threads, outer * across, -(-row_cost // 8))
    chunk = -(-across // (-(-across // rows) * widest)) * widest
    chunks = -(-across // chunk)
    each = max(rows // min(chunk, across), 1)
    return chunk, chunks, each, -(-outer * chunks // each)


class _Row:
    def __init__(
        self, k: Kernel, result: Term, along: list[Axis], along_rows: bool, lane_strides: list[Val | int]
    ) -> None:
        self.k, self.result, self.along, self.along_rows, self.lane_strides = k, result, along, along_rows, lane_strides
        self.positions = {term: position for position, term in enumerate(result.loads, 1)}
        self.varying: set[Term] = set()
        """The terms that differ along a row."""
        for term in result.walk():
            moves = term.view and any(axis.strides[self.positions[term]] != 0 for axis in along)
            if moves or (term.op not in _COMBINE and not self.varying.isdisjoint(term.args)):
                self.varying.add(term)
        self.fills_row = any(axis.strides[0] != 0 for axis in along)
        # The last reduction may leave one costly value in the output, for the final pass to read back.
        reductions = [term for term in result.walk() if term.op in _COMBINE]
        shared = list(reductions[-1].args[0].walk(reductions)) if reductions and self.fills_row else []
        costly = [term for term in shared if term.op in LONG_FUNCTIONS and term in self.varying]
        self.kept = {reductions[-1]: costly[-1]} if costly and costly[-1].dtype == result.dtype else {}

    def compute(self, pointers: Pointers, lanes: int) -> None:
        known: dict[Term, Val] = {}
        for term in self.result.walk():
            if term.op in _COMBINE:
                known[term] = self._reduce(term, known, pointers, lanes)
            elif term not in self.varying:
                known = self._evaluate(term, known, pointers, lanes)
        for at, width in self._elements(pointers, lanes, self.along) if self.fills_row else [(pointers, lanes)]:
            read_back = {term: at[0].load(width, self.lane_strides[0]) for term in self.kept.values()}
            self._store(at, self._evaluate(self.result, known | read_back, at, width)[self.result], width)

    def _reduce(self, term: Term, known: dict[Term, Val], pointers: Pointers, lanes: int) -> Val:
        combine: Callable[[Val, Val], Val] = OPERATIONS[_COMBINE[term.op]]
        (operand,), neutral = term.args, _neutral(term)
        size = self.along[-1].size if self.along_rows else 0
        wide = (
            lanes
            if not self.along_rows
            else min(_CHAINS * self.k.target.lanes, size if isinstance(size, int) else 2**31)
        )
        totals = {width: self.k.variable(neutral, term.dtype, width) for width in {lanes, wide}}
        for at, width in self._elements(pointers, lanes, self.along):
            values = self._evaluate(operand, known, at, width)
            if term in self.kept:
                self._store(at, values[self.kept[term]], width)
            if width not in totals:
                totals[1].value = combine(totals[1].value, fold(values[operand].splat(width), combine))
            elif term.op == "ReduceSum" and operand.op == "Mul" and operand not in known:
                totals[width].value = values[operand.args[0]].fma(values[operand.args[1]], totals[width].value)
            else:
                totals[width].value = combine(totals[width].value, values[operand])
        return totals[lanes].value if wide == lanes else combine(fold(totals[wide].value, combine), totals[1].value)

    def _elements(self, pointers: Pointers, lanes: int, axes: Sequence[Axis]) -> Iterator[tuple[Pointers, int]]:
        """Emits the caller's loop body for all of the row."""
        k = self.k
        if not axes:
            yield pointers, lanes
        elif len(axes) == 1 and self.along_rows:
            for index, width in k.spans(0, k.size(axes[0].size), axes[0].size, _CHAINS * k.target.lanes):
                yield _moved(pointers, index, self.lane_strides), width
        else:
            inner = partial(self._elements, lanes=lanes, axes=axes[1:])
            strides = [k.stride(stride) for stride in axes[0].strides]
            if len(axes) <= 2 and not self.along_rows and _shorter(axes[0], _UNROLLED_SIZE + 1):
                for position in range(axes[0].size):
                    yield from inner(_moved(pointers, k.const(position), strides))
            else:
                with k.loop(0, k.size(axes[0].size)) as index:
                    yield from inner(_moved(pointers, index, strides))

    def _evaluate(self, result: Term, known: dict[Term, Val], at: Pointers, lanes: int) -> dict[Term, Val]:
        needed = ((term, self.positions[term]) for term in result.walk(known) if term.view)
        loaded = {term: at[position].load(lanes, self.lane_strides[position]) for term, position in needed}
        return evaluate(self.k, result, known | loaded)

    def _store(self, at: Pointers, value: Val, lanes: int) -> None:
        at[0].store(value.splat(lanes), self.lane_strides[0])


def _moved(pointers: Pointers, index: Val, strides: Sequence[Val | int]) -> Pointers:
    return [p + index * stride if isinstance(stride, Val) or stride else p for p, stride in zip(pointers, strides)]


def _shorter(axis: Axis, length: int) -> bool:
    return isinstance(axis.size, int) and axis.size < length


def _neutral(term: Term) -> float:
    if term.op in ("ReduceSum", "ReduceProd"):
        return int(term.op == "ReduceProd")
    least, greatest = (
        (-np.inf, np.inf) if term.dtype.kind == "f" else (np.iinfo(term.dtype).min, np.iinfo(term.dtype).max)
    )
    return least if term.op == "ReduceMax" else greatest
