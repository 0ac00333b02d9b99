"""Kernels that only move elements."""

from trunkline.graph.dims import ceil_div, product
from trunkline.providers.cuda.kernel import I64, Index, Kernel, Target, all_of
from trunkline.providers.cuda.kernels.loop_nest import TILE
from trunkline.providers.strided import View


def gather(target: Target, data: View, indices: View, axis: int, out: View, fault: View) -> Kernel:
    """An index out of range reads nothing and is stored in `fault`. It is never 0, since the axis is not empty."""
    count, after = product(out.shape), axis + indices.rank
    k = Kernel("gather", target, ceil_div(count, TILE))
    elements = k.span(f"program * {TILE}", TILE, count, range(out.rank))
    box = [product(part) for part in (out.shape[:axis], indices.shape, out.shape[after:])]
    outer, pick, inner = map(k.let, k.digits(elements.name, box))
    size = k.size(data.shape[axis])
    index = k.tile(indices, [Index(pick, range(indices.rank))], I64)
    valid = k.let(f"({index} < {size}) & ({index} >= -{size})")
    k.line(f"tl.store({k.pointer(fault)} + {pick} * 0, {index}, {valid} == 0)")
    row = k.let(f"tl.cast(tl.where({index} < 0, {index} + {size}, {index}), tl.int32)")
    places = [Index(outer, range(axis)), Index(row, [axis], all_of(elements.mask, valid))]
    k.store(out, [elements], k.tile(data, [*places, Index(inner, range(axis + 1, data.rank))], data.dtype))
    return k


def widen_last_axis(target: Target, x: View, out: View) -> Kernel:
    """Copies `x` into `out`, whose last axis is longer, with zeros in the rest."""
    count, last = product(out.shape), out.rank - 1
    k = Kernel("widen", target, ceil_div(count, TILE))
    elements = k.span(f"program * {TILE}", TILE, count, range(out.rank))
    outer, inner = map(k.let, k.digits(elements.name, [product(out.shape[:last]), out.shape[last]]))
    places = [Index(outer, range(last), elements.mask), Index(inner, [last], f"({inner} < {k.size(x.shape[last])})")]
    k.store(out, [elements], k.tile(x, places, out.dtype))
    return k
