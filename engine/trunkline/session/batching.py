"""Whether requests to a graph may be merged, cut or padded without changing any answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from trunkline.analysis.axes import Along, Mixed, State, follow, mentions
from trunkline.analysis.padding import PaddingWalk
from trunkline.errors import InvalidArgument
from trunkline.graph import Expr, Graph, Node, Type, Value
from trunkline.graph.dims import evaluator, is_symbol, symbols_in
from trunkline.graph.ir import placeholder, subgraphs
from trunkline.graph.model import Port
from trunkline.ops.builder import Builder
from trunkline.ops.registry import INTERNAL
from trunkline.passes.pipeline import Pattern, Specialised, fuse, specialise
from trunkline.plan.checks import Check

Feed: TypeAlias = Mapping[str, np.ndarray]

_BATCH = "\0batch"
"""A size's name that no file can have used for something else."""
_NEVER_REACHED = 2**31 - 2
_KNOWN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft", INTERNAL)
_TIMED_BY_THEIR_DATA = ("MaxRoiPool", "RegexFullMatch", "RoiAlign")


@dataclass(frozen=True, slots=True)
class Padding:
    """Requests of different lengths may be merged after padding them with zeros at the end of axis 1.

    This holds if the mask has only zeros and ones, and a one in every row.
    """

    mask: str
    inputs: tuple[str, ...]
    """The inputs to pad, the mask among them."""
    outputs: tuple[str, ...]
    """The outputs whose axis 1 must be cut back to each request's length."""
    free: bool = False
    """Whether the engine packs the real tokens together, and so spends no compute on padding. If `outputs` is
    not empty, that takes `PaddedRuns`."""


@dataclass(frozen=True, slots=True)
class Batching:
    rows_independent: bool
    """Whether it is proven that row `i` of every output depends only on row `i` of the inputs."""
    reason: str = ""
    """Why not."""
    padding: Padding | None = None
    rows_mix: bool = False
    """Whether rows are known to affect one another, and not just unproven to stay apart."""
    predictable: bool = False
    """Whether the inputs' sizes alone, and not their values, decide how long a run takes."""
    covers: Callable[[Feed], bool] = field(default=lambda feed: True, compare=False, repr=False)
    """Whether all this holds for a feed's names, datatypes and shapes. It does not for an empty input, an overridden
    initializer, or sizes that change what an operator means. The number of rows makes no difference to a proof."""
    works_on_strings: bool = False
    """Whether this is a pipeline over strings, with no attention or convolution: mostly Python code, then."""


class BatchingProof:
    """The verdict on each output of a graph. It keeps no part of the graph, and so no weights."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Port], output_names: Sequence[str], packs: bool | None = None
    ) -> None:
        """`graph` is canonical, with one input for each of `inputs` and one output for each name.

        `packs` is False if token packing is turned off, and True if the plan for all outputs is known to pack.
        """
        self._input_names = [port.name for port in inputs]
        self._output_names = tuple(output_names)
        self._check: Check | None = None
        self._predictable = False
        self._on_strings = any(port.dtype == object for port in inputs) and not _is_deep(graph)
        self._obstacles: dict[str, Mixed | None] = {}
        self._padding: Padding | None = None
        self._paddable: set[str] = set()
        self._packable: set[str] = set()
        self._common = _obstacle_in_declaration(inputs)
        if not all(port.dtype is not None and port.dims for port in inputs):
            return
        try:
            specialised = specialise(graph, _signature(inputs, shared_batch=self._common is None))
        except InvalidArgument as error:
            self._common = self._common or Mixed(f"the inputs cannot share a batch size: {error}")
            return
        self._predictable = _is_predictable(specialised.graph)
        self._common = self._common or _obstacle_in_shapes(specialised.graph)
        if self._common is None:
            with specialised.facts.in_force():  # axis rules consult the facts, and may add guards
                self._obstacles = dict(zip(output_names, _obstacles_by_output(specialised.graph, output_names)))
                self._padding, self._paddable = _padding(specialised.graph, self._input_names, output_names)
            self._common = _obstacle_in_guards(specialised)
        self._check = Check(specialised.graph.inputs, set(), set(specialised.facts.guards))
        if packs and self._padding and not self._padding.outputs:
            self._packable = self._paddable
        elif packs is not False and self._padding:
            self._packable = _packable(specialised, self._padding, self._paddable, output_names)

    def batching(self, output_names: Sequence[str] | None = None) -> Batching:
        names = output_names or self._output_names
        found = (self._common or self._obstacles.get(name, Mixed(f"{name!r} is not an output")) for name in names)
        if obstacles := [obstacle for obstacle in found if obstacle]:
            obstacle = max(obstacles, key=lambda obstacle: obstacle.certain)
            covers = self._covers if self._check else lambda feed: True
            return Batching(False, obstacle.reason, None, obstacle.certain, self._predictable, covers)
        padding = self._padding if self._paddable.issuperset(names) else None
        if padding:
            cut = tuple(name for name in padding.outputs if name in names)
            padding = replace(padding, outputs=cut, free=self._packable.issuperset(names))
        return Batching(True, "", padding, False, self._predictable, self._covers_every_row_count, self._on_strings)

    def _covers(self, feed: Feed) -> bool:
        if self._check is None or feed.keys() != set(self._input_names):
            return False
        return self._check.passes([feed[name] for name in self._input_names], {})

    def _covers_every_row_count(self, feed: Feed) -> bool:
        """The guards are known to hold for more rows if they hold for one."""
        return self._covers(feed) and self._covers({name: array[:1] for name, array in feed.items()})


def _obstacle_in_declaration(inputs: Sequence[Port]) -> Mixed | None:
    if not inputs:
        return Mixed("the model has no inputs", True)
    for port in inputs:
        if port.dtype is None:
            return Mixed(f"input {port.name!r} is not a tensor", True)
        if not port.dims:
            return Mixed(f"input {port.name!r} is declared without dimensions")
        if isinstance(port.dims[0], int):
            return Mixed(f"input {port.name!r} has a fixed first dimension of {port.dims[0]}", True)
    return None


def _signature(inputs: Sequence[Port], shared_batch: bool) -> tuple[Pattern, ...]:
    return tuple(
        Pattern(port.dtype, (_BATCH, *port.dims[1:]) if shared_batch and port.dims else port.dims) for port in inputs
    )


def _obstacle_in_shapes(graph: Graph) -> Mixed | None:
    shapes = [value.shape for value in graph.inputs]
    rows = shapes[0][0]
    if isinstance(rows, int):
        return Mixed(f"the graph works only on a batch of {rows}", True)
    if any(rows in shape[1:] for shape in shapes):
        return Mixed("the graph needs another axis of its inputs to be as long as the batch", True)
    return None


def _obstacle_in_guards(specialised: Specialised) -> Mixed | None:
    """The typed graph describes a run only while its guards hold, so they must hold for every number of rows."""
    rows = specialised.graph.inputs[0].shape[0]
    if not all(_holds_for_any(guard, str(rows)) for guard in specialised.facts.guards):
        return Mixed("the graph does different things for different batch sizes", True)
    return None


def _holds_for_any(guard: Expr, rows: str) -> bool:
    """Whether the guard stays true as the rows grow from one. Guards on other sizes are left to `Batching.covers`."""
    terms = {monomial: factor for monomial, factor in guard.terms.items() if _mentions(monomial, rows)}
    if not terms or guard.terms.get((), 0) >= _NEVER_REACHED:  # "to the end", in a Slice
        return True
    if any(factor < 0 or _mentions([a for a in monomial if a != rows], rows) for monomial, factor in terms.items()):
        return False
    return symbols_in([guard]) != {rows} or evaluator([guard])({rows: 1})[0] >= 0


def _mentions(atoms: Sequence[str], name: str) -> bool:
    return name in symbols_in(Expr({(atom,): 1}) for atom in atoms)


def _obstacles_by_output(graph: Graph, names: Sequence[str]) -> list[Mixed | None]:
    rows = graph.inputs[0].shape[0]
    assert isinstance(rows, Expr)
    states = follow(graph, dict.fromkeys(graph.inputs, Along(0)), rows)
    # A guess about such a size may have shaped any output, in a way that the graph no longer shows.
    guessed = (Mixed(f"the data decides a size at {value.node}") for value in graph.witnesses if value in states)
    doubt = next(guessed, None)
    return [_obstacle(name, value, states) or doubt for name, value in zip(names, graph.outputs)]


def _obstacle(name: str, output: Value, states: Mapping[Value, State]) -> Mixed | None:
    if zip_map := output.made_by("ai.onnx.ml.ZipMap"):
        # It makes a list with a map for each row of a matrix, but a single map of a vector.
        output = zip_map.input(0)
        if output.type.dims is not None and output.rank != 2:
            return Mixed(f"output {name!r} has no batch axis", True)
    state = states.get(output)
    if isinstance(state, Mixed) and not state.is_length:
        return state
    if state != Along(0):
        problem = "does not have the batch as its first axis" if isinstance(state, Along) else "has no batch axis"
        return Mixed(f"output {name!r} {problem}", True)
    return None


def _padding(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[Padding | None, set[str]]:
    """Return how requests may be padded, and the outputs that this leaves unchanged."""
    if not any(node.kind == "Softmax" for node in graph.nodes):
        return None, set()
    names = dict(zip(graph.inputs, inputs))
    candidates = [value for value in graph.inputs if value.rank == 2 and is_symbol(value.shape[1])]
    for mask in sorted(candidates, key=lambda value: "mask" not in names[value].lower()):
        if not (padded := _token_inputs(graph, mask)):
            continue
        walk = PaddingWalk(graph, mask, padded)
        if walk.attends:
            axes = {name: walk.token_axes(value) for name, value in zip(outputs, graph.outputs)}
            cut = tuple(name for name in outputs if axes[name] == [Along(1)])
            paddable = {*cut, *(name for name in outputs if axes[name] == [])}
            return Padding(names[mask], tuple(names[value] for value in padded), cut), paddable
    return None, set()


def _token_inputs(graph: Graph, mask: Value) -> list[Value]:
    """The inputs as long as `mask`, or none if one cannot be padded: zero features could make a NaN, token 0 cannot."""
    length = mask.shape[1]
    assert isinstance(length, Expr)
    padded = [value for value in graph.inputs if any(mentions(dim, length) for dim in value.shape)]
    for value in padded:
        axes = [axis for axis, dim in enumerate(value.shape) if mentions(dim, length)]
        if axes != [1] or not (value == mask or value.dtype.kind in "iub"):
            return []
    return padded


def _packable(specialised: Specialised, padding: Padding, paddable: set[str], names: Sequence[str]) -> set[str]:
    """Return the outputs that the engine computes from packed tokens. The one way to be sure is to try it."""
    graph, builder = specialised.graph, Builder(specialised.facts)
    mask = next(value for value in graph.inputs if value.node.name == padding.mask)
    read = placeholder("", Type(np.dtype(bool), (*mask.shape, 1)))
    outputs = {}
    for name, value in zip(names, graph.outputs):
        if name in padding.outputs and value.rank == read.rank:
            outputs[name] = builder.op("Where", read, value, np.zeros((), value.dtype))
        elif name in paddable and name not in padding.outputs:
            outputs[name] = value
    trial = fuse(Specialised(Graph([*graph.inputs, read], list(outputs.values())), specialised.facts), pack=True)
    return set(outputs) if any(node.op == "PackedAttention" for node in trial.graph.nodes) else set()


def _is_deep(graph: Graph) -> bool:
    """A classifier's own softmax or two do not count."""
    return sum(node.op in ("Softmax", "Conv") for node in graph.nodes) > 2


def _is_predictable(graph: Graph) -> bool:
    known = symbols_in(dim for value in graph.inputs for dim in value.shape)

    def is_bounded(node: Node) -> bool:
        if node.domain not in _KNOWN_DOMAINS or subgraphs(node) or node.op in _TIMED_BY_THEIR_DATA:
            return False
        return node.op == "ZipMap" or all(t.is_tensor and symbols_in(t.dims or ()) <= known for t in node.types)

    return all(map(is_bounded, graph.nodes))
