"""Seeded inputs that a model is likely to accept, made from what it declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from trunkline.errors import InvalidArgument
from trunkline.graph import Graph, Value
from trunkline.graph.model import Port
from trunkline.ops import limits
from trunkline.session.session import InferenceSession

Feed: TypeAlias = dict[str, np.ndarray]

_IMAGE = (3, 224, 224)
_SMALLEST_VOCABULARY = 100
_KEEP_VALUES = ("Cast", "Expand", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_TEXT = "the quick brown fox jumps over a lazy dog while it rains on good and bad days"


@dataclass(frozen=True)
class Sizes:
    """What to make of free dimensions."""

    batch: int = 1
    length: int = 128
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Whole shapes by input name, which win over the rest."""
    ragged: bool = False
    """Whether masks hide the end of every row but the first."""


def required_inputs(session: InferenceSession) -> list[Port]:
    return [port for port in session.model.inputs if port.name not in session.model.defaults]


def sample_for(session: InferenceSession, sizes: Sizes, seed: int = 0) -> Feed:
    return sample(required_inputs(session), sizes, seed, index_limits(session.model.graph))


def sample(ports: Sequence[Port], sizes: Sizes, seed: int = 0, rows: Mapping[str, int] | None = None) -> Feed:
    """`rows` bounds the inputs that index a table."""
    if unknown := sizes.shapes.keys() - {port.name for port in ports}:
        raise InvalidArgument(f"the model has no input {min(unknown)!r}; its inputs are {[p.name for p in ports]}")
    feed, rng = {}, np.random.default_rng(seed)
    named = {dim: size for port in ports for dim, size in zip(port.dims or (), sizes.shapes.get(port.name, ()))}
    # Inputs that are declared alike, as ids and their mask are, get one shape.
    alike = {port.dims: sizes.shapes[port.name] for port in ports if port.name in sizes.shapes}
    has_cache = any("past" in port.name for port in ports)
    for port in (port for port in ports if not port.type.startswith("optional")):
        if port.dtype is None:
            raise InvalidArgument(f"input {port.name!r} is a {port.type}, for which no value can be made up")
        shape = sizes.shapes.get(port.name, alike.get(port.dims)) or _usual_shape(port, sizes, named, has_cache)
        limits.check_tensor(shape, port.dtype)
        feed[port.name] = _values(port, shape, rng, (rows or {}).get(port.name), sizes.ragged)
    return feed


def _usual_shape(port: Port, sizes: Sizes, named: dict[int | str | None, int], has_cache: bool) -> tuple[int, ...]:
    dims = (None,) if port.dims is None else port.dims
    is_image = len(dims) == 4 and "past" not in port.name and "mask" not in port.name
    covers_cache = has_cache and "mask" in port.name and "encoder" not in port.name
    length = 2 * sizes.length if covers_cache else sizes.length  # a decoder's mask spans its past and its new tokens
    usual = (_IMAGE[::-1] if dims[3] in (1, 3) else _IMAGE) if is_image else (length,) * len(dims)
    return tuple(
        dim if isinstance(dim, int) else named.setdefault(dim, guess) if dim else guess
        for dim, guess in zip(dims, (sizes.batch, *usual))
    )


def _values(port: Port, shape: tuple[int, ...], rng: np.random.Generator, rows: int | None, ragged: bool) -> np.ndarray:
    name, dtype = port.name.lower(), np.dtype(port.dtype)
    if dtype.hasobject:
        texts = [" ".join(rng.choice(_TEXT.split(), 8)) for _ in range(int(np.prod(shape)))]
        return np.array(texts, object).reshape(shape)
    if "mask" in name:
        mask = np.full(shape, "global" not in name, dtype)
        for row in mask[1:] if ragged and len(shape) == 2 else ():
            row[rng.integers(1, len(row) + 1) :] = 0
        return mask
    if dtype.kind not in "biu":
        return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape).copy()
    if rows is None and dtype == np.uint8:
        rows = 256
    if rows is None and ("type" in name or "segment" in name):
        return np.zeros(shape, dtype)
    if rows is None and "ids" not in name:
        return np.ones(shape, dtype)  # valid as an index, a count or a divisor
    return np.asarray(rng.integers(rows or _SMALLEST_VOCABULARY, size=shape)).astype(dtype)


def index_limits(graph: Graph) -> dict[str, int]:
    """For each input that indexes constant tables, the size of the smallest."""
    found: dict[str, int] = {}
    for node in graph.nodes:
        if node.kind == "Gather" and node.input(0).weight and (source := _source(node.input(1))).made_by("Input"):
            rows = int(node.input(0).shape[node.attrs["axis"]])
            found[source.node.name] = min(rows, found.get(source.node.name, rows))
    return found


def _source(value: Value) -> Value:
    while node := value.made_by(*_KEEP_VALUES):
        value = node.input(0)
    return value
