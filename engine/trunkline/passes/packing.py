"""Token packing: an encoder skips the masked tokens that no output depends on.

Between the embeddings and the outputs, [batch, length] becomes [1, tokens]. Which tokens stay is decided in each run,
from the additive mask itself, and the mask is packed along with them. So left padding, holes, masks that are not 0 or 1
and rows with no token at all give the answers that they would unpacked.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from trunkline.graph import Dim, Graph, Node, Value
from trunkline.graph.ir import ancestors
from trunkline.ops.builder import Builder
from trunkline.ops.fused import ATTENTION
from trunkline.ops.registry import INTERNAL
from trunkline.passes.dead_rows import row_taken
from trunkline.passes.narrowing import narrowed, source_axes
from trunkline.passes.rewrite import substitute
from trunkline.passes.views import moving, reshape

_NEGLIGIBLE = 9000.0
"""A key whose bias is this far below its row's greatest has weight 0. The mildest mask in use is -10000."""

Reads = list[int | None]
"""For each input of a node, the token axis if the kept tokens are all that the node needs of it."""


def pack_tokens(graph: Graph, g: Builder) -> Graph:
    biases = Counter(bias for node in graph.nodes if (bias := _key_bias(node)))
    if not biases:
        return graph
    region = _Region(graph, biases.most_common(1)[0][0])
    upstream = ancestors([region.bias, *region.masks])
    if not any(node.kind == ATTENTION for node in region.nodes) or not region.nodes.keys().isdisjoint(upstream):
        return graph
    packer = _Packer(g, region)
    for node, (axis, reads) in reversed(region.nodes.items()):
        with g.standing_for(node):
            packer.add(node, axis, reads)
    replacements = {}
    for node, reads in region.exits.items():
        for value, read in zip(node.inputs, reads):
            if value in packer.packed and value and read is not None:
                row = row_taken(node)
                replacements[node.output if row else value] = packer.unpacked(value, read, row and row.position)
    return substitute(graph, replacements)


def _key_bias(node: Node) -> Value | None:
    """The mask of an attention that hides the same keys from every query and head."""
    if node.kind != ATTENTION or node.optional(4) or not (bias := node.optional(3)):
        return None
    batch, _, length, _ = node.input(1).shape
    same_batch = all(value.shape[0] == batch for value in node.operands)
    return bias if same_batch and length != 1 and bias.shape == (batch, 1, 1, length) else None


class _Region:
    """The nodes that can run on the kept tokens alone, found from the outputs backwards."""

    def __init__(self, graph: Graph, bias: Value) -> None:
        self.bias, self.batch, self.length = bias, bias.shape[0], bias.shape[3]
        self.nodes: dict[Node, tuple[int, Reads]] = {}
        self.exits: dict[Node, Reads] = {}
        self.positions: list[Dim] = []
        self.masks: dict[Value, Callable[[Builder], Value]] = {}
        """The tensors by which exits ignore tokens, each with how to tell the tokens that it lets through."""
        wanted: dict[Value, set[int | None]] = defaultdict(set, {value: {None} for value in graph.outputs})
        for node in reversed(graph.nodes):
            axis = next(iter(wanted[node.output])) if len(wanted[node.output]) == 1 else None
            if axis is not None and (reads := self._inner_reads(node, axis)):
                self.nodes[node] = axis, reads
            elif reads := self._exit_reads(node):
                self.exits[node] = reads
            for position, value in enumerate(node.inputs):
                if value:
                    wanted[value].add(reads[position] if reads else None)

    def _has_tokens(self, value: Value, axis: int) -> bool:
        dims = value.type.dims or ()
        return 0 < axis < len(dims) and (dims[0], dims[axis]) == (self.batch, self.length)

    def _inner_reads(self, node: Node, axis: int) -> Reads | None:
        if node.kind == ATTENTION:
            same_heads = len({value.shape[1] for value in node.operands[:3]}) == 1
            return [2, 2, 2, None] if axis == 2 and same_heads and _key_bias(node) == self.bias else None
        reads = source_axes(node, axis)
        if reads is None:
            return None
        batch_axes = source_axes(node, 0) or [None] * len(reads)
        for value, read, batch_axis in zip(node.inputs, reads, batch_axes):
            follows_batch = batch_axis == 0 or self.batch == 1
            if not (batch_axis is None if read is None else value and follows_batch and self._has_tokens(value, read)):
                return None  # such as position embeddings, which are the same for every row
        return reads

    def _exit_reads(self, node: Node) -> Reads | None:
        if _key_bias(node) == self.bias:
            return [None, 2, 2, None]
        if (row := row_taken(node)) and self._has_tokens(node.input(0), row.axis):
            self.positions.append(row.position)
            return [row.axis, *[None] * (len(node.inputs) - 1)]
        # Pooling: (the mask's position, the tokens' position, whether a zero in the mask hides a token).
        forms = {"Mul": [(0, 1, True), (1, 0, True)], "Where": [(0, 1, True), (0, 2, False)], "MatMul": [(0, 1, True)]}
        for mask_at, tokens_at, zero_hides in forms.get(node.kind, ()):
            mask, tokens = node.input(mask_at), node.input(tokens_at)
            shape = (self.batch, 1, self.length) if node.kind == "MatMul" else (self.batch, self.length, 1)
            if (
                mask.type.dims == shape
                and self._has_tokens(tokens, 1)
                and tokens.rank == 3
                and moving(tokens.shape[2:])
            ):
                earlier = self.masks.get(mask)
                self.masks[mask] = partial(_lets_through, mask, zero_hides, earlier)
                return [1 if position == tokens_at else None for position in range(len(node.inputs))]
        return None


def _lets_through(mask: Value, zero_hides: bool, earlier: Callable[[Builder], Value] | None, g: Builder) -> Value:
    through = g.cast(mask, bool) if zero_hides else g.op("Not", mask)
    return g.op("Or", through, earlier(g)) if earlier else through


class _Packer:
    def __init__(self, g: Builder, region: _Region) -> None:
        self.g, self.region = g, region
        self.packed: dict[Value, Value] = {}
        grid = (region.batch, region.length)
        bias = reshape(g, region.bias, grid)
        keep = g.op("Not", g.op("Less", bias, g.op("Sub", g.op("ReduceMax", bias, [1]), _NEGLIGIBLE)))
        for lets_through in region.masks.values():
            keep = g.op("Or", keep, reshape(g, lets_through(g), grid))
        positions = g.sizes(region.positions) if region.positions else np.empty(0, np.int64)
        self.indices, self.offsets, self.places = g.multi("PackTokens", 3, keep, positions, domain=INTERNAL)

    def add(self, node: Node, axis: int, reads: Reads) -> None:
        inputs = [
            value if read is None or not value else self._pack(value, read) for value, read in zip(node.inputs, reads)
        ]
        if node.kind == ATTENTION:
            inputs[3:] = self._pack(self.region.bias, 3), self.offsets, self.places
            self.packed[node.output] = self.g.op("PackedAttention", *inputs, domain=INTERNAL, **node.attrs)
        else:
            self.packed[node.output] = narrowed(self.g, node, inputs, {0: 1, axis: self.indices.shape[0]})

    def unpacked(self, value: Value, axis: int, position: Dim | None) -> Value:
        places = self.places if position is None else self.g.op("Slice", self.places, [position], [position + 1], [1])
        return self._gathered(self.packed[value], axis, places)

    def _pack(self, value: Value, axis: int) -> Value:
        return self.packed.get(value) or self._gathered(
            value, axis, reshape(self.g, self.indices, (1, *self.indices.shape))
        )

    def _gathered(self, value: Value, axis: int, places: Value) -> Value:
        """Axis 0 and `axis` of `value` count its tokens; in the result they are the two axes of `places`."""
        g, order = self.g, [0, axis, *(other for other in range(1, value.rank) if other != axis)]
        by_token = g.op("Transpose", value, perm=tuple(order))
        rows = reshape(g, by_token, (value.shape[0] * value.shape[axis], *by_token.shape[2:]))
        return g.op("Transpose", g.op("Gather", rows, places), perm=tuple(np.argsort(order).tolist()))
