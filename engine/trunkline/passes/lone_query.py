"""Attention for one query needs no keys or values: their projections can move to the query and to the result.

    q (x Wk + bk)' = (q Wk') x' + a number that the softmax ignores        sum p (x Wv + bv) = (sum p x) Wv + bv

So a classifier's last layer, of which only one row is read, multiplies no other token by any weight.
"""

from typing import NamedTuple

import numpy as np

from trunkline.graph import Graph, Node, Value
from trunkline.ops.builder import Builder
from trunkline.ops.fused import ATTENTION
from trunkline.ops.registry import INTERNAL
from trunkline.passes.rewrite import substitute
from trunkline.passes.views import reshape

_NARROWEST_HEAD = 32
"""Every head now reads whole tokens, so the work on each token falls only by the width of a head."""


class _Projection(NamedTuple):
    tokens: Value
    matrix: Value
    offset: Value | None


def move_projections(graph: Graph, g: Builder) -> Graph:
    replacements = {}
    for node in filter(_has_lone_query, graph.nodes):
        keys, values = (_projection(graph, value) for value in node.operands[1:3])
        if keys and values and keys.tokens == values.tokens:
            with g.standing_for(node):
                replacements[node.output] = _attend_to_tokens(g, node, keys, values)
    return substitute(graph, replacements) if replacements else graph


def _has_lone_query(node: Node) -> bool:
    if node.kind != ATTENTION or node.output.dtype != np.float32 or node.optional(4):
        return False
    query, key, value = node.operands[:3]
    (_, heads, queries, width), bias = query.shape, node.optional(3)
    is_wide = isinstance(heads, int) and isinstance(width, int) and width >= _NARROWEST_HEAD
    is_regular = query.shape[:2] == key.shape[:2] == value.shape[:2] and (bias is None or bias.shape[1] == 1)
    return queries == 1 and key.shape[2] not in (0, 1) and is_wide and is_regular


def _projection(graph: Graph, heads: Value) -> _Projection | None:
    """Takes apart Transpose(Reshape(tokens @ matrix + offset)), if nothing else needs any of it."""
    transpose = heads.made_by("Transpose")
    if not transpose or tuple(transpose.attrs["perm"]) != (0, 2, 1, 3) or not transpose.input(0).made_by("Reshape"):
        return None
    split = transpose.input(0)
    projected = product = split.node.input(0)
    offset = None
    if add := projected.made_by("Add"):
        offset, product = sorted(add.operands, key=lambda value: value.weight is None)
    if not product.made_by("MatMul") or any(graph.uses[value] > 1 for value in (heads, split, projected, product)):
        return None
    tokens, matrix = product.node.operands
    fits = matrix.weight and matrix.rank == 2 and tokens.shape[:-1] == projected.shape[:-1] == split.shape[:2]
    is_plain = offset is None or (offset.weight and offset.shape == matrix.shape[1:])
    return _Projection(tokens, matrix, offset) if fits and is_plain else None


def _attend_to_tokens(g: Builder, node: Node, keys: _Projection, values: _Projection) -> Value:
    """The heads become the queries of a single head, whose keys and values are the tokens themselves."""
    (batch, heads, _, width), (_, length, features) = node.input(0).shape, keys.tokens.shape

    def by_head(rows: Value, matrix: Value, perm: tuple[int, ...]) -> Value:
        split = reshape(g, matrix, (features, heads, int(matrix.shape[1]) // int(heads)))
        matrices = g.op("Transpose", split, perm=perm)
        return g.op("Transpose", g.op("MatMul", g.op("Transpose", rows, perm=(1, 0, 2)), matrices), perm=(1, 0, 2))

    queries = by_head(reshape(g, node.input(0), (batch, heads, width)), keys.matrix, (1, 2, 0))
    tokens, bias = reshape(g, keys.tokens, (batch, 1, length, features)), node.optional(3)
    operands = reshape(g, queries, (batch, 1, heads, features)), tokens, tokens, bias
    mixed = g.op("Attention", *operands, domain=INTERNAL, scale=node.attrs["scale"], zero_nan=False)
    result = by_head(reshape(g, mixed, (batch, heads, features)), values.matrix, (1, 0, 2))
    result = reshape(g, result, node.output.shape)
    if values.offset:
        result = g.op("Add", result, reshape(g, values.offset, (1, *node.output.shape[1:])))
    if not node.attrs["zero_nan"]:
        return result
    # Weights that are set to zero do not sum to 1, so the offset must go too. A NaN weight shows in every feature.
    first_feature = reshape(g, g.op("Slice", mixed, [0], [1], [3]), (batch, heads, 1, 1))
    return g.op("Where", g.op("IsNaN", first_feature), 0.0, result)
