"""Attention that never stores its scores: a block of queries keeps a running softmax while blocks of keys pass."""

from collections.abc import Callable
from typing import NamedTuple

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div, product
from trunkline.providers.cuda.kernel import F32, I32, Index, Kernel, Target, all_of, power_of_two, type_name
from trunkline.providers.cuda.kernels.product import Arithmetic
from trunkline.providers.strided import View

LARGEST_HEAD = 256
_NEVER = "float('-inf')"


class Operands(NamedTuple):
    """All are [batch, head, position, feature], but for `bias` and `factor`, whose last axis is the key."""

    query: View
    key: View
    value: View
    out: View
    arithmetic: Arithmetic
    scale: float
    bias: View | None = None
    factor: View | None = None
    zero_nan: bool = False

    @property
    def block(self) -> int:
        """How many keys fit beside the queries in the shared memory of any supported device."""
        row_bytes = max(int(self.key.shape[3]), int(self.value.shape[3])) * self.arithmetic.dtype.itemsize
        return 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16


class _Softmax:
    """The running state of one block of queries."""

    def __init__(self, k: Kernel, o: Operands, head: list[Index], rows: Index, height: int) -> None:
        self.k, self.o, self.head, self.rows = k, o, head, rows
        self.query = k.tile(o.query, [*head, rows, self._features(o.query, 1)], o.arithmetic.dtype)
        self.peak = k.let(f"tl.full([{height}], {_NEVER}, tl.float32)")
        self.mass = k.let(f"tl.full([{height}], 0, tl.float32)")
        self.total = k.let(f"tl.full([{height}, {self._width(o.value)}], 0, tl.float32)")

    def absorb(self, start: str, end: str, seen: Callable[[Index], str | None] = lambda keys: None) -> None:
        """Takes in the block of keys from `start`, but for those from `end` on and those that are not `seen`."""
        k, o, dtype = self.k, self.o, self.o.arithmetic.dtype
        across, down = (_positions(k, start, o.block, end, along) for along in (1, 0))
        key = k.tile(o.key, [*self.head, across, self._features(o.key, 0)], dtype)
        scores = f"{o.arithmetic.dot(self.query, key)} * {o.scale!r}"
        for operator, view in (("*", o.factor), ("+", o.bias)):
            if view:
                scores += f" {operator} {k.load(view, [*self.head, self.rows, across._replace(axes=[3])])}"
        scores = k.let(f"tl.where({all_of(across.mask, seen(across))}, {scores}, {_NEVER})")
        peak = k.let(f"tl.maximum({self.peak}, tl.max({scores}, 1))")
        shift = k.let(f"tl.where({peak} == {_NEVER}, 0.0, {peak})")
        weights, fading = k.let(f"tl.exp({scores} - {shift}[:, None])"), k.let(f"tl.exp({self.peak} - {shift})")
        value = k.tile(o.value, [*self.head, down, self._features(o.value, 1)], dtype)
        narrowed = f"tl.cast({weights}, {type_name(dtype)})"
        k.line(
            f"{self.total} = {o.arithmetic.dot(narrowed, value, f'{self.total} * {fading}[:, None]')}",
            f"{self.mass} = {self.mass} * {fading} + tl.sum({weights}, 1)",
            f"{self.peak} = {peak}",
        )

    def store(self, *, only: str | None = None, zero_unless: str | None = None) -> None:
        result = f"{self.total} / {self.mass}[:, None]"
        if kept := all_of(f"({self.mass}[:, None] > 0)" if self.o.zero_nan else None, zero_unless):
            result = f"tl.where({kept}, {result}, 0.0)"
        rows = self.rows._replace(mask=all_of(self.rows.mask, only))
        self.k.store(self.o.out, [*self.head, rows, self._features(self.o.out, 1)], result)

    def _width(self, view: View) -> int:
        return max(power_of_two(int(view.shape[3])), 16)

    def _features(self, view: View, along: int) -> Index:
        return self.k.span("0", self._width(view), view.shape[3], [3], along)


def _positions(k: Kernel, start: str, count: int, end: str, along: int) -> Index:
    name = k.let(f"({start} + tl.arange(0, {count})){('[:, None]', '[None, :]')[along]}")
    return Index(name, [2], k.let(f"{name} < {end}"))


def _start(name: str, target: Target, o: Operands, height: int) -> tuple[Kernel, list[Index], Index, str]:
    """One program for each block of queries of each head. Also returns the block's first position."""
    box = [*o.out.shape[:2], ceil_div(o.out.shape[2], height)]
    k = Kernel(name, target, product(box), stages=2)
    batch, head, block = map(k.let, k.digits("program", box))
    first = k.let(f"{block} * {height}")
    return k, [Index(batch, [0]), Index(head, [1])], _positions(k, first, height, k.size(o.out.shape[2]), 0), first


def attention(target: Target, o: Operands, height: int) -> Kernel:
    k, head, rows, _ = _start("attention", target, o, height)
    softmax, length = _Softmax(k, o, head, rows, height), k.size(o.key.shape[2])
    with k.block(f"for start in range(0, {length}, {o.block})"):
        softmax.absorb("start", length)
    softmax.store()
    return k


def packed_attention(target: Target, o: Operands, offsets: View, longest: Dim, height: int) -> Kernel:
    """Sequences lie end to end along the positions, and each attends only to itself."""
    box = [offsets.shape[0] - 1, o.out.shape[1], ceil_div(longest, height)]
    k = Kernel("packed_attention", target, product(box), stages=2)
    sequence, head, block = map(k.let, k.digits("program", box))
    first, end = (k.load(offsets, [Index(f"({sequence} + {at})", [0])], I32) for at in (0, 1))
    row = k.let(f"{first} + {block} * {height}")
    with k.block(f"if {row} < {end}"):
        softmax = _Softmax(k, o, [Index(head, [1])], _positions(k, row, height, end, 0), height)
        with k.block(f"for start in range({first}, {end}, {o.block})"):
            softmax.absorb("start", end)
        softmax.store()
    return k


def windowed_attention(target: Target, o: Operands, is_global: View, window: int | None) -> Kernel:
    """Longformer: each query sees its window and the global keys. Without a window, global queries see every key.

    `is_global` is shaped like `o.bias`. Blocks that hold nothing to see, or no one to see it, are skipped.
    """
    assert o.bias
    height = o.block
    k, head, rows, first = _start("windowed_attention", target, o, height)
    length, as_keys = k.size(o.key.shape[2]), rows._replace(axes=[3])

    def flagged(positions: Index) -> str:
        return k.let(f"{k.tile(is_global, [*head, positions._replace(axes=[3])], I32)} != 0")

    def any_of(flags: str) -> str:
        return f"(tl.max(tl.cast({flags}, tl.int32)) > 0)"

    unmasked = k.let(f"({k.load(o.bias, [*head, as_keys], F32)} < 0) == 0")
    if window is None:
        with k.block(f"if {any_of(asking := flagged(rows))}"):
            softmax = _Softmax(k, o, head, rows, height)
            with k.block(f"for start in range(0, {length}, {o.block})"):
                softmax.absorb("start", length)
            softmax.store(only=asking, zero_unless=unmasked)
        return k
    softmax = _Softmax(k, o, head, rows, height)
    with k.block(f"for start in range(0, {length}, {o.block})"):
        hubs = flagged(_positions(k, "start", o.block, length, 1))
        with k.block(f"if (tl.abs({first} - start) < {window + height}) | {any_of(hubs)}"):
            softmax.absorb("start", length, lambda keys: f"((tl.abs({rows.name} - {keys.name}) <= {window}) | {hubs})")
    softmax.store(zero_unless=unmasked)
    return k
