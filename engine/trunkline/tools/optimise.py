"""Writes what the engine recognises in a model as the fused operators that ONNX Runtime also has."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import permutations

import numpy as np
from onnx import TensorProto

from trunkline.graph import Graph, Node, Value
from trunkline.graph.ir import ancestors
from trunkline.ops.builder import Builder, Decline
from trunkline.ops.fused import ATTENTION
from trunkline.ops.reshaping import permutation
from trunkline.ops.sizes import SIZES
from trunkline.passes import attention, views
from trunkline.passes.algebra import scalar_of
from trunkline.passes.attention import SWALLOWS_ANY_SCORE
from trunkline.passes.pipeline import Specialised
from trunkline.passes.rewrite import rewrite
from trunkline.passes.views import reshape
from trunkline.plan import Program, Settings
from trunkline.plan.plan import Plan
from trunkline.providers import Run
from trunkline.tools.draft import AXES_ARE_INPUTS, CONTRIB, Draft, kind_of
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
    inputs = [speller.name(_merged_heads(g, x)) for x in (query, key, value)]
    if factor and (padded_bias := _require_redundant(factor, bias, evaluate)):
        inputs[0] = speller.patch.op("Mul", inputs[0], _sees_a_key(speller, padded_bias))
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


def _require_redundant(factor: Value, bias: Value | None, evaluate: _Evaluate) -> Value | None:
    """Older GPT code zeroes the scores of later keys and also adds -10000 to them, which hides them by itself.

    That fails for a query whose other keys are all padding: it attends to the later keys, by their zeroed scores.
    Returns the bias if there can be such a query. Zeroing that query gives the same, provided that the padding's bias
    swallows any score.
    """
    terms = bias.node.operands if bias and bias.made_by("Add") and _reads_data(bias) else [bias] if bias else []
    fixed, padding = ([term for term in terms if _reads_data(term) == reads] for reads in (False, True))
    if len(fixed) != 1 or _reads_data(factor):
        raise Decline("its scores are multiplied by a tensor")
    for factors, biases in evaluate([factor, *fixed]):
        visible = (factors == 1) & (biases == 0)
        if not ((visible | ((factors == 0) & (biases <= _HIDES_A_KEY))).all() and visible.any(axis=-1).all()):
            raise Decline("its scores are multiplied by a tensor")
    if padding and not (bias and bias.shape[1] == 1 and _is_zero_or_swallows(padding[0])):
        raise Decline("its scores are multiplied by a mask, which matters to a query that can see only padding")
    return bias if padding else None


def _reads_data(value: Value) -> bool:
    operands = (operand for node in ancestors([value]) if node.kind != SIZES for operand in node.operands)
    return any(each.made_by("Input") for each in (value, *operands))


def _is_zero_or_swallows(bias: Value) -> bool:
    """Whether it is `(1 - mask) * lowest`."""
    return bool(bias.made_by("Mul")) and any(
        hidden.made_by("Sub") and scalar_of(hidden.node.input(0)) == 1 and (scalar_of(low) or 0) <= SWALLOWS_ANY_SCORE
        for hidden, low in permutations(bias.node.operands)
    )


def _sees_a_key(speller: Speller, bias: Value) -> str:
    """[batch, query, 1]: 0 where the bias hides every key, and otherwise 1."""
    name, opset = speller.name(bias), speller.draft.opset
    if opset >= AXES_ARE_INPUTS:
        highest = speller.once("ReduceMax", name, [3], keepdims=0)
    else:
        highest = speller.once("ReduceMax", name, axes=[3], keepdims=0)
    sees = speller.once("Greater", highest, speller.number(_HIDES_A_KEY / 2))
    return speller.once("Transpose", speller.once("Cast", sees, to=TensorProto.FLOAT), perm=[0, 2, 1])


def _evaluate(whole: Specialised, feeds: Sequence[Feed], values: list[Value]) -> Iterator[Sequence[np.ndarray]]:
    settings, inputs = Settings(providers=()), whole.graph.inputs
    part = Specialised(Graph(inputs, values), whole.facts)
    plan = Plan(part, settings, lambda graph, exact=False: Program(graph, settings, exact=exact).run)
    for feed in feeds:
        arrays, sizes = [feed[value.node.name] for value in inputs], dict[str, int]()
        if plan.rest or not plan.accepts(arrays, sizes):
            raise Decline("its mask could not be computed for the sample inputs")
        yield plan.run(arrays, sizes, Run(threads=1))
