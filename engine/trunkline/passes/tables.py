"""A quantised activation is a function of one byte, so however long its chain of operators is, it has 256 answers."""

import numpy as np

from trunkline.errors import InvalidArgument
from trunkline.graph import Graph, Node, Value
from trunkline.ops.builder import Builder
from trunkline.ops.registry import INTERNAL
from trunkline.ops.tables import LOOKUP
from trunkline.passes.fusion import ELEMENTWISE, TRANSCENDENTAL
from trunkline.passes.rewrite import Rules

RULES = Rules()
_PER_ELEMENT = ELEMENTWISE | {"QuantizeLinear", "DequantizeLinear"}
_COSTLY = TRANSCENDENTAL | {"QuantizeLinear", LOOKUP}
_DEEPEST_SEARCH = 16


@RULES.on("QuantizeLinear")
def tabulate(g: Builder, node: Node) -> Value | None:
    source = _only_byte(node.output, _DEEPEST_SEARCH, {})
    if source is None or not _is_byte(node.output) or source.shape != node.output.shape:
        return None
    chain = Graph([source], [node.output])
    if not any(each.kind in _COSTLY for each in chain.nodes if each is not node):
        return None  # one change of scale is quicker in vectors
    folder = Builder(g.facts)
    every_byte = folder.constant(np.arange(256, dtype=np.uint8).view(source.dtype))
    try:
        answers = folder.inline(chain, [every_byte])[node.output]
    except InvalidArgument:  # a divisor of 0, say, which the data may never hold
        return None
    return g.op("Lookup", source, domain=INTERNAL, table=answers.array.tobytes(), dtype=answers.dtype)


def _only_byte(value: Value, depth: int, found: dict[Value, Value | None]) -> Value | None:
    """The earliest 8-bit tensor whose element, with some constants, decides an element of `value`."""
    if value not in found:
        sources: set[Value | None] = set()
        if depth and value.node.kind in _PER_ELEMENT:
            varying = (each for each in value.node.operands if not _is_number(each))
            sources = {_only_byte(each, depth - 1, found) for each in varying}
        source = sources.pop() if len(sources) == 1 else None
        found[value] = source or (value if _is_byte(value) else None)
    return found[value]


def _is_number(value: Value) -> bool:
    parts = value.node.operands if value.made_by("DequantizeLinear") else [value]
    return value.size == 1 and all(part.weight for part in parts)


def _is_byte(value: Value) -> bool:
    return value.dtype in (np.uint8, np.int8)
