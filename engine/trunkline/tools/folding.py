"""Makes a draft's weights plain initializers, so that tools find them however the exporter stored them."""

import numpy as np
from onnx import NodeProto

from trunkline.graph.facts import Facts
from trunkline.graph.model import load
from trunkline.ops.builder import Builder
from trunkline.tools.draft import Draft, attributes, kind_of


def fold_constants(draft: Draft) -> None:
    """Constant nodes, and weights that the file transposes, casts or copies before use."""
    source, options = draft.as_source()
    graph = load(source, options.initializers).graph
    became = Builder(Facts(speculate=False), unfolded={"DequantizeLinear"}).inline(graph, graph.inputs)
    names = {name: became[value] for name, value in graph.names.items() if value in became}
    kept = []
    for node in draft.nodes:
        values = [names.get(name) for name in node.output]
        constant = all(value and value.weight and value.dtype.kind in "fiub" for value in values)
        if constant and set(node.output).isdisjoint(draft.outputs):
            draft.arrays |= {name: names[name].array for name in node.output}
        else:
            kept.append(node)
    draft.nodes = kept
    draft.prune()


def fold_batch_norms(draft: Draft) -> int:
    """Merges each BatchNormalization into the convolution before it. Returns how many there were."""
    readers, folded = draft.readers(), set()
    for conv in (node for node in draft.nodes if kind_of(node) == "Conv"):
        norm, *others = readers[conv.output[0]] or [None]
        if norm is not None and not others and _folds(draft, conv, norm):
            scale, shift, mean, variance = (draft.arrays[name].astype(np.float64) for name in norm.input[1:])
            weights, bias = draft.arrays[conv.input[1]], draft.arrays.get("".join(conv.input[2:]), 0)
            factor = scale / np.sqrt(variance + attributes(norm).get("epsilon", 1e-5))
            merged = (weights.T * factor).T, (bias - mean) * factor + shift
            conv.input[1:] = [draft.constant(array.astype(weights.dtype), conv.input[1]) for array in merged]
            conv.output[0] = norm.output[0]
            folded.add(id(norm))
    draft.nodes = [node for node in draft.nodes if id(node) not in folded]
    draft.prune()
    return len(folded)


def _folds(draft: Draft, conv: NodeProto, norm: NodeProto) -> bool:
    if kind_of(norm) != "BatchNormalization" or len(norm.output) > 1 or attributes(norm).get("training_mode"):
        return False
    constant = all(name in draft.arrays for name in filter(None, (*conv.input[1:], *norm.input[1:])))
    return constant and all(draft.arrays[name].ndim == 1 for name in norm.input[1:])
