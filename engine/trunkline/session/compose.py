"""Joins sessions into one graph, in which equal layers on equal inputs run once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from trunkline.errors import InvalidArgument, InvalidGraph
from trunkline.graph import Graph, Node, Unknown, Value, facts
from trunkline.graph.ir import constant, placeholder
from trunkline.graph.model import Model, ModelMetadata, Port, port_of
from trunkline.ops.builder import Builder
from trunkline.ops.registry import INTERNAL, lowering
from trunkline.session.options import SessionOptions
from trunkline.session.providers import ProviderRequest
from trunkline.session.session import InferenceSession


@dataclass(frozen=True)
class Step:
    """A session's place in an ensemble. Both maps go from the model's names to the ensemble's."""

    session: InferenceSession
    inputs: Mapping[str, str] = field(default_factory=dict)
    """An input that is left out reads the tensor of its own name."""
    outputs: Mapping[str, str] | None = None
    """By default, every output under its own name. Values inside the model may be named too."""


def compose(
    steps: Sequence[Step],
    outputs: Sequence[str] | None = None,
    sess_options: SessionOptions | None = None,
    providers: Sequence[ProviderRequest] | None = None,
) -> InferenceSession:
    """Tensors that no earlier step makes are the inputs. `outputs` defaults to those that no later step reads."""
    ensemble = _Ensemble()
    for step in steps:
        ensemble.add(step)
    try:
        return InferenceSession(ensemble.model(outputs), sess_options, providers)
    except InvalidGraph as error:
        raise InvalidArgument(f"the steps do not fit together: {error}") from None


class _Ensemble:
    def __init__(self) -> None:
        self._values: dict[str, Value] = {}
        self._inputs: dict[str, Port] = {}
        self._made: dict[str, Port] = {}
        self._read: set[str] = set()

    def add(self, step: Step) -> None:
        model = step.session.model
        known = [port.name for port in model.inputs]
        if unknown := [name for name in step.inputs if name not in known]:
            raise InvalidArgument(f"a step's model has no input {unknown[0]!r}; its inputs are {known}")
        bound = [
            constant(model.defaults[port.name])
            if port.name in model.defaults and port.name not in step.inputs
            else self._reading(replace(port, name=step.inputs.get(port.name, port.name)))
            for port in model.inputs
        ]
        declared = {port.name: port for port in model.outputs}
        wanted = {name: name for name in declared} if step.outputs is None else step.outputs
        part = step.session.graph_of(list(wanted))
        for (name, tensor), own, value in zip(wanted.items(), part.outputs, _copy(part, bound)):
            if self._values.setdefault(tensor, value) != value:
                problem = "is made by two steps" if tensor in self._made else "is read before the step that makes it"
                raise InvalidArgument(f"tensor {tensor!r} {problem}")
            self._made[tensor] = replace(declared.get(name) or port_of(name, own.type), name=tensor)

    def model(self, outputs: Sequence[str] | None) -> Model:
        if outputs is None:
            outputs = [name for name in self._made if name not in self._read]
        if unknown := [name for name in outputs if name not in self._made]:
            raise InvalidArgument(f"no step makes {unknown[0]!r}; the steps make {list(self._made)}")
        if not outputs:
            raise InvalidArgument("an ensemble needs at least one output")
        values = self._values
        graph = Graph([values[name] for name in self._inputs], [values[name] for name in outputs], values)
        ports = tuple(self._made[name] for name in outputs)
        return Model(graph, tuple(self._inputs.values()), ports, {}, ModelMetadata("trunkline", "ensemble"))

    def _reading(self, wanted: Port) -> Value:
        name = wanted.name
        if made := self._made.get(name):
            self._read.add(name)
            if "undefined" not in (made.type, wanted.type) and made.type != wanted.type:
                raise InvalidArgument(f"tensor {name!r} is {made.type}, but a step takes {wanted.type}")
            if wanted.dtype is None:
                return self._values[name]
            attrs = {"dtype": wanted.dtype.name, "dims": wanted.dims}
            return Node("Expect", (self._values[name],), attrs, domain=INTERNAL, name=name).output
        self._inputs[name] = _suiting_both(self._inputs.get(name, wanted), wanted)
        return self._values.setdefault(name, placeholder(name))


def _suiting_both(a: Port, b: Port) -> Port:
    if a.type == b.type and not (a.dims and b.dims):
        return a if a.dims else b
    pairs = list(zip(a.dims or (), b.dims or ()))
    clash = any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in pairs)
    if a.type != b.type or len(a.dims or ()) != len(b.dims or ()) or clash:
        first, second = (f"{port.type}{list(port.dims or ())}" for port in (a, b))
        raise InvalidArgument(f"one step takes {a.name!r} as {first}, and another as {second}")
    return replace(a, dims=tuple(y if isinstance(y, int) or x is None else x for x, y in pairs))


def _copy(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    became = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        copy = node.reading(tuple(value and became.get(value, value) for value in node.inputs))
        became.update(zip(node.outputs, copy.outputs))
    return [became.get(value, value) for value in graph.outputs]


@lowering("Expect", domain=INTERNAL)
def _expect(g: Builder, x: Value, *, dtype: str, dims: tuple[int | str | None, ...] | None) -> Value:
    """A model's graph was simplified for the inputs that it declares, so another step's output must be held to them."""
    if x.dtype.name != dtype:
        raise ValueError(f"the tensor is {x.dtype.name}, but the step that reads it takes {dtype}")
    if not dims:
        return x
    problem = f"the step that reads this tensor takes shape {list(dims)}"
    if x.rank != len(dims):
        raise ValueError(f"{problem}, but it has {x.rank} dimensions")
    for size, dim in zip(x.shape, dims):
        if isinstance(dim, int):
            if not (isinstance(size, int) or g.facts.speculate):
                raise Unknown
            facts.require_equal(size, dim, problem)
    return x
