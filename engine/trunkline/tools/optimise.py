"""Writes what the engine recognises in a model as the fused operators that ONNX Runtime also has."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from trunkline.graph import Graph, Node, Value
from trunkline.graph.ir import ancestors
from trunkline.ops.builder import Builder, Decline
from trunkline.ops.fused import ATTENTION
from trunkline.ops.reshaping import permutation
from trunkline.ops.sizes import SIZES
from trunkline.passes import attention, views
from trunkline.passes.pipeline import Specialised
from trunkline.passes.rewrite import rewrite
from trunkline.passes.views import reshape
from trunkline.plan import Program, Settings
from trunkline.plan.plan import Plan
from trunkline.providers import Run
from trunkline.tools.draft import CONTRIB, Draft, kind_of
from trunkline.tools.folding import fold_batch_norms, fold_constants
from trunkline.tools.recognise import Gelu, Norm, recognise
from trunkline.tools.samples import Feed
from trunkline.tools.spelling import Speller

_Evaluate = Callable[[list[Value]], Iterable[Sequence[np.ndarray]]]
_SWAP_HEADS = (0, 2, 1, 3)
_HIDES_A_KEY = -1e4
_ALREADY_FUSED = {f"{CONTRIB}.{op}" for op in ("Attention", "MultiHeadAttention", "QAttention")} | {"Attention"}


def optimise(draft: Draft, feeds: Sequence[Feed]) -> Counter[str]:
    """Returns how many of each fused operator were written. What could not be is added to the draft's notes."""
    fold_constants(draft)
    written = Counter({"Conv with BatchNormalization": fold_batch_norms(draft)})
    specialised = draft.specialised()
    g = Builder(specialised.facts, attention.RULES + views.RULES, unfolded={"DequantizeLinear"})
    graph = rewrite(specialised.graph, g)
    draft.notes += g.declined
    speller = Speller(draft, graph)
    evaluate = partial(_evaluate, Specialised(graph, specialised.facts), feeds)
    found: list[tuple[Value, Callable[[], str]]] = []
    for each in recognise(graph):
        found.append((each.y, partial(_gelu if isinstance(each, Gelu) else _norm, speller, each)))  # type: ignore[arg-type]
    fused_already = {node.name for node in draft.nodes if node.name and _is_fused(kind_of(node))}
    for node in (node for node in graph.nodes if node.kind == ATTENTION and node.name not in fused_already):
        result = _attention_result(graph, speller, node)
        found.append((result, partial(_attention, speller, g, node, result, evaluate)))
    with specialised.facts.in_force():
        for result, write in sorted(found, key=lambda pair: speller.place_of(pair[0])):
            place = speller.place_of(result)
            if place >= 0 and _is_fused(kind_of(draft.nodes[place])):
                continue
            try:
                speller.begin(result)
                written[write()] += 1
                speller.finish()
            except Decline as reason:
                draft.notes.append(f"{result.node} is left as it was, since {reason}")
    speller.apply()
    return +written


def _is_fused(kind: str) -> bool:
    return kind in _ALREADY_FUSED or kind.endswith(("Gelu", "LayerNormalization"))


def _gelu(speller: Speller, gelu: Gelu) -> str:
    op = "Gelu" if gelu.form == "erf" else "FastGelu"
    speller.patch.op(op, speller.name(gelu.x), domain=CONTRIB)
    return op


def _norm(speller: Speller, norm: Norm) -> str:
    speller.patch.op("LayerNormalization", speller.name(norm.x), norm.scale, norm.bias, axis=-1, epsilon=norm.epsilon)
    return "LayerNormalization"


def _attention_result(graph: Graph, speller: Speller, node: Node) -> Value:
    """The last tensor of the file that is only a view of the attention's output: usually, with the heads merged."""
    chain = [node.output]
    for reader in graph.nodes:
        if reader.kind in ("Reshape", "Transpose") and reader.input(0) == chain[-1] and graph.uses[chain[-1]] == 1:
            chain.append(reader.output)
    return next((value for value in reversed(chain) if speller.is_named(value)), node.output)


def _attention(speller: Speller, g: Builder, node: Node, result: Value, evaluate: _Evaluate) -> str:
    (query, key, value), bias, factor = node.operands[:3], node.optional(3), node.optional(4)
    batch, heads, length, size = node.output.shape
    if node.output.dtype != np.float32 or not all(isinstance(x.shape[3], int) for x in (query, value)):
        raise Decline("it is not in float32 with heads of a fixed size")
    if not isinstance(heads, int) or any(x.shape[:2] != (batch, heads) for x in (query, key, value)):
        raise Decline("its queries, keys and values do not have the same heads")
    if factor:
        _require_redundant(factor, bias, evaluate)
        note = "scores were multiplied by a mask: a query that can see only padding may now get another answer"
        speller.draft.notes += [note] * (note not in speller.draft.notes)
    inputs = [speller.name(_merged_heads(g, x)) for x in (query, key, value)]
    if bias:
        mask = speller.name(bias)
        if bias.shape[2:] != (length, key.shape[2]):
            mask = speller.once("Expand", mask, speller.sizes((1, 1, length, key.shape[2])))
        inputs += "", "", mask
    patch = speller.patch
    y = patch.op("MultiHeadAttention", *inputs, domain=CONTRIB, num_heads=heads, scale=node.attrs["scale"])
    if bias and node.attrs["zero_nan"]:
        y = patch.op("Where", patch.op("IsNaN", y), np.float32(0), y)
    views_after = [each for each in ancestors([result], [node.output]) if each.kind != SIZES]
    _view_as(speller, y, (batch, length, heads, size), views_after)
    return "MultiHeadAttention"


def _merged_heads(g: Builder, x: Value) -> Value:
    batch, heads, length, size = x.shape
    return reshape(g, g.op("Transpose", x, perm=_SWAP_HEADS), (batch, length, heads * size))


def _view_as(speller: Speller, merged: str, split: tuple, chain: list[Node]) -> None:
    """From [batch, length, hidden] to what `chain` makes of [batch, heads, length, size]."""
    patch, (batch, length, heads, size) = speller.patch, split
    swapped = bool(chain) and chain[0].kind == "Transpose" and tuple(permutation(chain[0])) == _SWAP_HEADS
    y, chain = merged, chain[swapped:]
    if not (swapped and chain and chain[0].kind == "Reshape"):
        y = patch.op("Reshape", y, np.array([0, 0, heads, size]))
        y = y if swapped else patch.op("Transpose", y, perm=_SWAP_HEADS)
    elif chain[0].output.shape == (batch, length, heads * size):
        chain = chain[1:]
    for node in chain:
        if node.kind == "Transpose":
            y = patch.op("Transpose", y, perm=permutation(node))
        else:
            y = patch.op("Reshape", y, np.array(s) if isinstance(s := speller.sizes(node.output.shape), list) else s)


def _require_redundant(factor: Value, bias: Value | None, evaluate: _Evaluate) -> None:
    """Older GPT code zeroes the scores of later keys and also adds -10000 to them, which hides them by itself."""
    nodes = ancestors([factor])
    reads_data = any(value.made_by("Input") for node in nodes if node.kind != SIZES for value in node.operands)
    if bias is None or reads_data or factor.made_by("Input"):
        raise Decline("its scores are multiplied by a tensor")
    for factors, biases in evaluate([factor, bias]):
        if not ((factors == 1) | ((factors == 0) & (biases <= _HIDES_A_KEY))).all():
            raise Decline("its scores are multiplied by a tensor")


def _evaluate(whole: Specialised, feeds: Sequence[Feed], values: list[Value]) -> Iterator[Sequence[np.ndarray]]:
    settings, inputs = Settings(providers=()), whole.graph.inputs
    part = Specialised(Graph(inputs, values), whole.facts)
    plan = Plan(part, settings, lambda graph, exact=False: Program(graph, settings, exact=exact).run)
    for feed in feeds:
        arrays, sizes = [feed[value.node.name] for value in inputs], dict[str, int]()
        if plan.rest or not plan.accepts(arrays, sizes):
            raise Decline("its mask could not be computed for the sample inputs")
        yield plan.run(arrays, sizes, Run(threads=1))
