"""What a model is, and what the engine makes of it."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trunkline.graph import Graph, Node, wire
from trunkline.graph.convert import opsets_of
from trunkline.graph.facts import Facts
from trunkline.graph.ir import placeholder
from trunkline.ops.builder import Builder
from trunkline.ops.fused import ATTENTION
from trunkline.ops.registry import INTERNAL
from trunkline.ops.sizes import SIZES
from trunkline.plan.plan import Plan
from trunkline.providers.cpu.segment import Segment
from trunkline.providers.lowering import view_rule
from trunkline.session.session import InferenceSession, NodeArg
from trunkline.tools.draft import all_nodes, external_files, kind_of
from trunkline.tools.recognise import Gelu, recognise

_PRODUCTS = ("Conv", "ConvInteger", "MatMul", "MatMulInteger", ATTENTION)


@dataclass(frozen=True)
class Description:
    file: str
    file_bytes: int
    """External data included."""
    weight_bytes: int
    """What the loaded model keeps in memory."""
    producer: str
    opsets: dict[str, int]
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    operators: dict[str, int]
    recognised: dict[str, int]
    kernels: dict[str, int]
    """Groups of operators that run as generated code, by what each computes."""
    not_compiled: dict[str, int]
    """Operators that NumPy runs."""
    near_misses: list[str]
    batches: bool
    why_not_batched: str
    pads: bool
    """Whether requests of different lengths can share a batch."""
    packs: bool
    """Whether the padding then costs nothing."""


@dataclass(frozen=True)
class Shared:
    files: tuple[str, str]
    weight_bytes: int
    products: int
    """Matrix products and convolutions that are computed once when both models are asked together."""
    products_of_each: tuple[int, int]


def describe(path: Path, session: InferenceSession) -> Description:
    with path.open("rb") as file:
        outline, _ = wire.parse(file)
    batching, plans = session.batching(), session.plans()
    steps = [step for plan in plans for step in plan.steps]
    launches = [launch for step in steps if isinstance(step, Segment) for launch in step.launches]
    fused = {launch.nodes[0]: launch.nodes for launch in launches}.values()  # one group may take several kernels
    interpreted = [node for step in steps if not isinstance(step, Segment) for node in step.nodes]
    return Description(
        str(path),
        file_bytes(path),
        sum(session.weight_usage().values()),
        f"{wire.text(outline.producer_name)} {wire.text(outline.producer_version)}".strip(),
        {domain or "ai.onnx": version for domain, version in opsets_of(outline).items()},
        session.get_inputs(),
        session.get_outputs(),
        _counted(map(kind_of, all_nodes(outline.graph.node))),
        _counted(_recognised(plans)),
        _counted(kernel_label([node.kind for node in nodes]) for nodes in fused),
        _counted(_short(node.kind) for node in interpreted if node.kind != SIZES and not view_rule(node)),
        list(dict.fromkeys(reason for plan in plans for reason in plan.specialised.declined)),
        batching.rows_independent,
        batching.reason,
        batching.padding is not None,
        bool(batching.padding and batching.padding.free),
    )


def file_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in model_files(path))


def model_files(path: Path) -> list[Path]:
    with path.open("rb") as file:
        return [path, *external_files(wire.parse(file)[0], path)]


def kernel_label(kinds: Sequence[str]) -> str:
    """`MatMul + Add, Erf, Mul`: a product and what is fused after it. Without a product, just the list."""
    first, *rest = map(_short, kinds)
    if rest and kinds[0] in _PRODUCTS:
        return f"{first} + {', '.join(dict.fromkeys(rest))}"
    return ", ".join(dict.fromkeys([first, *rest]))


def _short(kind: str) -> str:
    return kind.removeprefix(f"{INTERNAL}.")


def _counted(items: Iterator[str]) -> dict[str, int]:
    return dict(Counter(items).most_common())


def _recognised(plans: Sequence[Plan]) -> Iterator[str]:
    for plan in plans:
        graph = plan.specialised.graph
        yield from ("attention" for node in graph.nodes if node.domain == INTERNAL and node.op.endswith("Attention"))
        yield from ("GELU" if isinstance(found, Gelu) else "layer norm" for found in recognise(graph))


def sharing(sessions: Mapping[str, InferenceSession]) -> list[Shared]:
    """For each pair of models."""
    usage = {name: session.weight_usage() for name, session in sessions.items()}
    builder, inputs = Builder(Facts(speculate=False), unfolded={"DequantizeLinear"}), dict[object, object]()
    products: dict[str, set[Node]] = {}
    for name, session in sessions.items():
        # Copied into one graph over the same inputs, equal computations become the same nodes.
        graph = session.model.graph
        bound = [inputs.setdefault(v.node.name, placeholder(v.node.name, v.type)) for v in graph.inputs]
        became = builder.inline(graph, bound, keep_types=True)  # type: ignore[arg-type]
        nodes = Graph([], [became[value] for value in graph.outputs]).nodes
        products[name] = {node for node in nodes if node.kind in _PRODUCTS}
    pairs = (
        Shared(
            (a, b),
            sum(usage[a][key] for key in usage[a].keys() & usage[b].keys()),
            len(products[a] & products[b]),
            (len(products[a]), len(products[b])),
        )
        for a, b in itertools.combinations(sessions, 2)
    )
    return list(pairs)


def resident_bytes(sessions: Sequence[InferenceSession]) -> int:
    return sum({key: size for session in sessions for key, size in session.weight_usage().items()}.values())
