"""The two forms of a graph: canonical, which holds for any input, and specialised, which holds under guards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from trunkline.errors import InvalidArgument, InvalidGraph
from trunkline.graph import OPAQUE, UNKNOWN, Dim, Graph, Type
from trunkline.graph.facts import Facts
from trunkline.graph.model import Port
from trunkline.ops.builder import Builder
from trunkline.passes import algebra, assignments, attention, distances, indices, qdq, tables, views
from trunkline.passes.categories import merge_string_searches
from trunkline.passes.dead_rows import remove_dead_rows
from trunkline.passes.lone_query import move_projections
from trunkline.passes.packing import pack_tokens
from trunkline.passes.rewrite import Rules, rewrite

# Quantised weights stay small until the rules that want them as integers have run.
_FOLDED_LAST = {"DequantizeLinear"}
_SIMPLIFY = algebra.RULES + views.RULES + indices.RULES + assignments.RULES


class Pattern(NamedTuple):
    """The tensors that an input may be. A string is a size shared by name; None is any size."""

    dtype: np.dtype | None
    dims: tuple[int | str | None, ...] | None


Signature: TypeAlias = tuple[Pattern | None, ...]
"""None stands for an input that is not a tensor."""


@dataclass(frozen=True)
class Specialised:
    graph: Graph
    facts: Facts
    declined: list[str] = field(default_factory=list)
    """Why rewrites that nearly matched did not."""


def signature_of(ports: Sequence[Port]) -> Signature:
    return tuple(Pattern(port.dtype, port.dims) for port in ports)


def canonicalise(graph: Graph, signature: Signature, *, optimise: bool = True) -> Graph:
    """Lowered, folded and free of repeats. Nothing in it depends on a guess or on a symbol."""
    known = Facts(speculate=False)
    builder = Builder(
        known, algebra.RULES + distances.RULES + qdq.WEIGHT_RULES if optimise else None, unfolded=_FOLDED_LAST
    )
    try:
        return rewrite(graph, builder, _input_types(signature, known, share_names=False))
    except InvalidArgument as error:
        raise InvalidGraph(str(error)) from error


def specialise(graph: Graph, signature: Signature, *, optimise: bool = True, exact: bool = False) -> Specialised:
    """Typed with symbolic sizes, with shape arithmetic resolved and views simplified, but not yet fused."""
    while True:
        known = Facts(speculate=True)
        types = _input_types(signature, known)
        rules = _SIMPLIFY if optimise else None
        builder = Builder(known, rules, unfolded=_FOLDED_LAST, data_decides_sizes=not exact)
        result = rewrite(graph, builder, types)
        unified = _unify(signature, types, known)
        if unified is None:
            return Specialised(result, known, builder.declined)
        signature = unified


def fuse(
    specialised: Specialised,
    *,
    optimise: bool = True,
    pack: bool = False,
    quantised: bool = True,
    wide_heads: bool = False,
) -> Specialised:
    """Replaces patterns whose algorithm changes when they are seen whole. Without `quantised`, QDQ stays in floats."""
    graph, known = specialised.graph, specialised.facts
    builder = Builder(
        known, attention.RULES + (qdq.RULES + tables.RULES if quantised else Rules()) + _SIMPLIFY, unfolded=_FOLDED_LAST
    )
    if optimise:
        graph = rewrite(graph, builder)
        with known.in_force():
            graph = remove_dead_rows(graph, builder)
            graph = move_projections(graph, builder) if wide_heads else graph
            graph = pack_tokens(graph, builder) if pack else graph
            graph = merge_string_searches(graph, builder)
    last = Builder(known, qdq.LAST_RULES if optimise and quantised else None)
    return Specialised(rewrite(graph, last), known, specialised.declined + builder.declined)


def _input_types(signature: Signature, known: Facts, share_names: bool = True) -> list[Type]:
    named: dict[str, Dim] = {}

    def size(dim: int | str | None) -> Dim:
        if isinstance(dim, int):
            return dim
        return named.setdefault(dim, known.fresh()) if dim and share_names else known.fresh()

    def type_of(pattern: Pattern | None) -> Type:
        if pattern is None:
            return OPAQUE
        if pattern.dtype is None:
            return UNKNOWN
        return Type(pattern.dtype, None if pattern.dims is None else tuple(map(size, pattern.dims)))

    return [type_of(pattern) for pattern in signature]


def _unify(signature: Signature, types: Sequence[Type], known: Facts) -> Signature | None:
    """Gives one name to input sizes that the graph needs equal, so that they compare equal. None if there are none."""
    leader: dict[Dim, Dim] = {dim: dim for type in types for dim in type.dims or () if not isinstance(dim, int)}
    merged = False
    for pair in known.equalities:
        if all(isinstance(dim, int) or dim in leader for dim in pair):
            kept, dropped = sorted((leader.get(dim, dim) for dim in pair), key=lambda dim: not isinstance(dim, int))
            if kept != dropped and not isinstance(dropped, int):
                leader, merged = {dim: kept if to == dropped else to for dim, to in leader.items()}, True
    if not merged:
        return None

    def spelled(dim: Dim) -> int | str:
        size = leader.get(dim, dim)
        return size if isinstance(size, int) else str(size)

    return tuple(
        pattern if type.dims is None else Pattern(type.dtype, tuple(map(spelled, type.dims)))
        for pattern, type in zip(signature, types)
    )
