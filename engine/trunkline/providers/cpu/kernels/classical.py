"""Small scalar kernels that keep a classical model in one native segment."""

import numpy as np

from trunkline.graph.dims import product
from trunkline.ops.ml import svm
from trunkline.ops.ml.table import Table, unknown_category
from trunkline.providers.cpu.jit import I64, Pointer, Val
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.strided import View

_LEAST = np.iinfo(np.int64).min


def find(k: Kernel, x: View, table: Table, out: View) -> None:
    """A binary search without branches. `x` has rank 1."""
    each, k.tiles = k.tiling(blocks, 2, product(x.shape), 8 * table.size.bit_length())
    values, stride, results = k.pointer(x), k.stride(x.strides[0]), k.pointer(out)
    keys, positions, count = k.constants(table.sorted_keys), k.constants(table.positions), k.size(len(table.positions))
    # A failure's code may not be 0, so it is the value with its sign bit flipped.
    k.explain = lambda code, _: unknown_category(code ^ _LEAST)
    with k.loop(*k.share(k.tile, each, x.shape[0])) as index:
        value, low, left = values[index * stride], k.variable(0), k.variable(count)
        with k.while_(lambda: left.value > 1):
            half = left.value >> 1
            low.value += (value <= keys[low.value + half - 1]).select(0, half)
            left.value -= half
        key = keys[low.value]
        known = key.equals(value) | (key.differs(key) & value.differs(value))
        if table.strict:
            with k.when(~known):
                k.leave(value.to(I64).at_least(_LEAST + 1) ^ _LEAST)
        results[index] = known.select(positions[low.value], k.size(table.size).to(out.dtype))


def couple_pairs(k: Kernel, pairwise: View, out: View) -> None:
    """The iteration of `ops.ml.svm.couple_pairs`, one row at a time. Both views are row-major."""
    classes, dtype = int(out.shape[1]), out.dtype
    each, k.tiles = k.tiling(blocks, 2, out.shape[0], 30 * classes**2)
    q, qp = k.scratch(dtype, classes**2), k.scratch(dtype, classes)
    with k.loop(*k.share(k.tile, each, out.shape[0])) as row:
        p = k.pointer(out) + row * classes
        _coupling_matrix(k, k.pointer(pairwise) + row * int(pairwise.shape[1]), classes, q)
        with k.loop(0, classes) as i:
            p[i] = 1 / classes
        rounds = k.variable(svm.MOST_ROUNDS)
        with k.while_(lambda: rounds.value > 0):
            with k.loop(0, classes) as i:
                qp[i] = _dot(k, q + i * classes, p, classes)
            level, error = _dot(k, p, qp, classes), k.variable(0.0, dtype)
            with k.loop(0, classes) as i:
                error.value = error.value.at_least(abs(qp[i] - level))
            rounds.value = (error.value >= svm.TOLERANCE / classes).select(rounds.value - 1, -1)
            with k.when(rounds.value >= 0), k.loop(0, classes) as i:
                change = (_dot(k, p, qp, classes) - qp[i]) / q[i * (classes + 1)]
                p[i] += change
                with k.loop(0, classes) as j:
                    p[j], qp[j] = p[j] / (1 + change), (qp[j] + change * q[i * classes + j]) / (1 + change)


def _coupling_matrix(k: Kernel, pairwise: Pointer, classes: int, q: Pointer) -> None:
    with k.loop(0, classes) as i:
        q[i * (classes + 1)] = 0.0
    pair = k.variable(0)
    with k.loop(0, classes) as i, k.loop(i + 1, classes) as j:
        wins = pairwise[pair.value].at_least(svm.LEAST_PROBABILITY).at_most(1 - svm.LEAST_PROBABILITY)
        q[i * classes + j] = q[j * classes + i] = -wins * (1 - wins)
        q[i * (classes + 1)] += (1 - wins) * (1 - wins)
        q[j * (classes + 1)] += wins * wins
        pair.value += 1


def _dot(k: Kernel, a: Pointer, b: Pointer, length: int) -> Val:
    total = k.variable(0.0, a.dtype)
    with k.loop(0, length) as i:
        total.value += a[i] * b[i]
    return total.value
