"""Finds softmax(Q K' ...) V, whatever scales and masks lie between the product and the softmax."""

from typing import NamedTuple

from trunkline.graph import Node, Value
from trunkline.ops.builder import Builder, Decline
from trunkline.ops.registry import INTERNAL
from trunkline.passes.algebra import scalar_of
from trunkline.passes.rewrite import Rules
from trunkline.passes.views import reshape, unexpanded

RULES = Rules()
SWALLOWS_ANY_SCORE = -1e30
_LONGEST_CHAIN = 8


class _Scores(NamedTuple):
    """product * scale * factor + bias"""

    product: Node
    scale: float = 1.0
    factor: Value | None = None
    bias: Value | None = None


@RULES.on("MatMul")
def fuse_attention(g: Builder, node: Node) -> Value | None:
    weights, value = node.operands
    softmax = _without_nan(weights)
    if not softmax.made_by("Softmax") or not (scores := _scores(g, softmax.node.input(0), _LONGEST_CHAIN)):
        return None
    query, key = scores.product.operands
    if softmax.node.attrs["axis"] % softmax.rank != softmax.rank - 1:
        raise Decline("attention is not fused, since its softmax is not over the keys")
    if not g.used_once(weights):
        raise Decline("attention is not fused, since its weights are needed elsewhere too")
    if min(query.rank, key.rank, value.rank) < 2 or node.output.rank > 4:
        raise Decline("attention is not fused, since it is not of rank 2 to 4")
    if scores.product.output.shape[-2:] != softmax.shape[-2:]:
        raise Decline("attention is not fused, since a mask enlarges its scores")
    rank = node.output.rank

    def of_rank_4(x: Value | None) -> Value | None:
        if x is None:
            return None
        shape = (1,) * (rank - x.rank) + x.shape
        return reshape(g, x, (*shape[:-2], *(1,) * (4 - rank), *shape[-2:]))

    (query, query_scale), (key, key_scale) = _unscaled(query), _unscaled(key)
    key = g.op("Transpose", key, perm=(*range(key.rank - 2), key.rank - 1, key.rank - 2))
    operands = map(of_rank_4, (query, key, value, scores.bias, scores.factor))
    scale = float(scores.scale * query_scale * key_scale)
    fused = g.op("Attention", *operands, domain=INTERNAL, scale=scale, zero_nan=softmax != weights)
    return reshape(g, fused, node.output.shape)


def _without_nan(weights: Value) -> Value:
    """Looks through Where(IsNaN(x), 0, x)."""
    if where := weights.made_by("Where"):
        test, fill, kept = where.operands
        if test.made_by("IsNaN") and test.node.input(0) == kept and scalar_of(fill) == 0 and kept.rank == weights.rank:
            return kept
    return weights


def _unscaled(x: Value) -> tuple[Value, float]:
    if x.made_by("Mul", "Div"):
        a, b = x.node.operands
        for kept, other in [(a, b)] if x.node.op == "Div" else [(a, b), (b, a)]:
            if (number := scalar_of(other)) and kept.shape == x.shape and abs(number) < 1e30:
                return kept, 1 / number if x.node.op == "Div" else number
    return x, 1.0


def _scores(g: Builder, x: Value, depth: int) -> _Scores | None:
    """Masks are combined in the graph's own order, so a row with every key masked comes out as it would unfused."""
    if x.made_by("MatMul"):
        return _Scores(x.node)
    if depth == 0 or not x.made_by("Add", "Sub", "Mul", "Div", "Where"):
        return None
    node = x.node
    for position in {"Where": (1, 2), "Sub": (0,), "Div": (0,)}.get(node.op, (0, 1)):
        if node.input(position).shape[:-2] == x.shape[:-2] and (inner := _scores(g, node.input(position), depth - 1)):
            other = unexpanded(node.input((3 if node.op == "Where" else 1) - position))
            return _selected(g, inner, node, position, other) if node.op == "Where" else _combined(g, inner, x, other)
    return None


def _combined(g: Builder, inner: _Scores, x: Value, other: Value) -> _Scores:
    op = x.node.op
    if op in ("Add", "Sub"):
        if other.weight and not other.array.any():
            return inner
        first = other if op == "Add" else g.op("Neg", other)
        return inner._replace(bias=g.op(op, inner.bias, other) if inner.bias else first)
    inner = inner._replace(bias=inner.bias and g.op(op, inner.bias, other))
    kept, scale = _unscaled(x)
    if kept != x:
        return inner._replace(scale=inner.scale * scale)
    return inner._replace(factor=g.op(op, inner.factor or 1.0, other))


def _selected(g: Builder, inner: _Scores, node: Node, position: int, fill: Value) -> _Scores:
    def where(kept: Value | None, default: float, masked: Value) -> Value:
        kept = kept or g.constant(default, fill.dtype)
        return g.op("Where", unexpanded(node.input(0)), *((kept, masked) if position == 1 else (masked, kept)))

    inner = inner._replace(bias=where(inner.bias, 0, fill))
    if (scalar_of(fill) or 0) <= SWALLOWS_ANY_SCORE:
        return inner
    return inner._replace(factor=where(inner.factor, 1, g.constant(0, fill.dtype)))
