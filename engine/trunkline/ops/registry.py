"""Operator definitions, and the decorators that declare them.

An operator is either computed (`@op`: a function over arrays) or lowered (`@lowering`: written in terms of other
operators). Inputs are positional, with None for an absent one; attributes are keyword-only, with the spec's defaults.
Old versions are lowered to the newest form, so that passes and providers see one spelling of each operator.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from trunkline.graph import Node, Type

INTERNAL = "trunkline"
"""The domain of operators that only lowerings and passes make. A model file cannot name it."""

Body: TypeAlias = Callable[..., list[Any]]
"""A subgraph attribute at run time: call it with the subgraph's declared inputs."""

ShapeRule: TypeAlias = Callable[[Node], Type | Sequence[Type]]
"""The outputs' types. It must check, through `graph.facts`, all that a kernel relies on, and may raise `Unknown`."""

ContentRule: TypeAlias = Callable[[Node], np.ndarray]
"""The output's elements as `Dim`s, from `value.content` and `value.shape`. Only asked for small integer outputs."""

AxisMap: TypeAlias = tuple[int | None, ...]
AxisRule: TypeAlias = Callable[[Node], Sequence[AxisMap | None]]
"""For each input, the axis of the outputs that each of its axes becomes.

Axis `i` maps to `j` if position `p` along `j` reads only position `p` along `i` (or position 0, where a literal 1 is
broadcast), by arithmetic that does not depend on `p` or on the axis's length. Otherwise it maps to None: it mixes.
An absent input, or one that only states shapes or axes, has None for its whole map.
"""

F = TypeVar("F", bound=Callable[..., Any])
_NEWEST = 2**31


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    since: int
    until: int
    lowers: bool = False
    shape: ShapeRule | None = None
    content: ContentRule | None = None
    axes: AxisRule | None = None
    pure: bool = True

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        keywords = (p for p in self.signature.parameters.values() if p.kind is p.KEYWORD_ONLY)
        return {p.name: p.default for p in keywords if p.default is not p.empty}

    @cached_property
    def quietly(self) -> Callable[..., Any]:
        """The function without NumPy's warnings, since overflow and NaN are results like any other."""
        return np.errstate(all="ignore")(self.function)

    def check_call(self, node: Node) -> None:
        """Refuses inputs and attributes that the function would not take, since a kernel may never call it."""
        inputs = [None] * (self.lowers + len(node.inputs) - node.captures)
        try:
            arguments = self.signature.bind(*inputs, **self.keywords(node)).arguments
        except TypeError as error:
            raise ValueError(error) from None
        for name, value in arguments.items():
            if name in node.attrs and self.signature.parameters[name].annotation is int and not isinstance(value, int):
                raise ValueError(f"attribute {name!r} must be an integer")

    def keywords(self, node: Node) -> Mapping[str, Any]:
        """The attributes, and `outputs` (how many the node has) if the function asks for it."""
        return {**node.attrs, "outputs": len(node.types)} if "outputs" in self.signature.parameters else node.attrs


_definitions: dict[tuple[str, str], list[Definition]] = {}


def op(
    name: str,
    *,
    domain: str = "",
    since: int = 1,
    until: int = _NEWEST,
    shape: ShapeRule | None = None,
    content: ContentRule | None = None,
    axes: AxisRule | None = None,
    pure: bool = True,
) -> Callable[[F], F]:
    """Declare an operator for opsets `since` to `until`, both included.

    The function returns one value, or a tuple of at least as many as the node has. It never writes to its inputs, and
    raises ValueError or IndexError on bad ones. Sequences are lists, maps are dicts and an empty optional is None.
    Without `shape`, ONNX's own inference gives the types. Without `axes`, every axis mixes.
    """
    return _declare(domain, name, lambda f: Definition(f, since, until, False, shape, content, axes, pure))


def lowering(
    name: str, *, domain: str = "", since: int = 1, until: int = _NEWEST, pure: bool = True
) -> Callable[[F], F]:
    """Declare an operator by a function of a `Builder` and the input `Value`s, which returns a value or a list.

    It may read dtypes, ranks and, through `int(dim)`, constant sizes; if one is unknown, it is called again once the
    run's shapes are known. Sizes that may vary belong in the graph (`Shape`, or 0 and -1 in `Reshape`).
    """
    return _declare(domain, name, lambda f: Definition(f, since, until, lowers=True, pure=pure))


def _declare(domain: str, name: str, define: Callable[[Any], Definition]) -> Callable[[F], F]:
    def register(function: F) -> F:
        new, versions = define(function), _definitions.setdefault((domain, name), [])
        if any(old.since <= new.until and new.since <= old.until for old in versions):
            raise ValueError(f"operator {name} of domain {domain!r} is already defined for these opsets")
        versions.append(new)
        return function

    return register


def find(node: Node) -> Definition | None:
    version = _NEWEST if node.version is None else node.version
    for definition in _definitions.get((node.domain, node.op), ()):
        if definition.since <= version <= definition.until:
            return definition
    return None
