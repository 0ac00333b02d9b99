"""Static int8 quantisation in the QDQ form: unsigned activations, and signed weights with a scale for each channel."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from trunkline.session.session import InferenceSession
from trunkline.tools.calibration import Grid, Statistics, Track, calibrate
from trunkline.tools.draft import Draft, Patch, attributes, kind_of
from trunkline.tools.folding import fold_batch_norms, fold_constants
from trunkline.tools.quantise import Recipe, float_weights, quantised
from trunkline.tools.samples import Feed

_LEAST_OPSET = 13
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_JOIN_INTEGERS = ("Add", "AveragePool", "Concat", "GlobalAveragePool")
"""Done in integers if all their inputs are integers already."""
_KEEP_THE_GRID = ("MaxPool",)
_LARGEST_BIAS = 2**30


def quantise_statically(draft: Draft, recipe: Recipe, feeds: Sequence[Feed], track: Track) -> Counter[str]:
    """Returns how many nodes of each kind were quantised."""
    recipe.check(draft)
    draft.require_opset(_LEAST_OPSET)
    fold_constants(draft)
    fold_batch_norms(draft)
    layout = _Layout(draft, recipe)
    if not layout.products:
        return Counter()
    statistics = calibrate(InferenceSession(*draft.as_source()), list(layout.sources), feeds, track)
    grids = {name: statistics[name].grid() for name in layout.sources}
    for name, other in layout.same_grid.items():
        grids[name] = grids[other]

    patch, renamed = Patch(draft), dict[str, str]()

    def round_trip(name: str) -> None:
        parameters = [draft.constant(part, f"{name}_{role}") for role, part in grids[name]._asdict().items()]
        whole = patch.op("QuantizeLinear", renamed.get(layout.sources[name], layout.sources[name]), *parameters)
        renamed[name] = patch.op("DequantizeLinear", whole, *parameters)

    for name in sorted(layout.sources.keys() - {name for node in draft.nodes for name in node.output}):
        round_trip(name)
    for node in draft.nodes:
        if id(node) in layout.products:
            _quantise_weights(patch, node, recipe, grids[node.input[0]], statistics[node.input[0]])
        if id(node) in layout.integer:
            node.input[:] = [renamed.get(name, name) for name in node.input]
        else:
            node.input[:] = [renamed[name] if name in layout.results else name for name in node.input]
        patch.nodes.append(node)
        for name in (name for name in node.output if name in grids):
            round_trip(name)
    draft.nodes = patch.nodes
    draft.prune()
    return Counter(node.op_type for node in draft.nodes if id(node) in layout.integer)


class _Layout:
    """Which nodes run in integers, and which tensors are rounded."""

    def __init__(self, draft: Draft, recipe: Recipe) -> None:
        self._draft, self._readers = draft, draft.readers()
        self.sources: dict[str, str] = {}
        """Each rounded tensor, and the one that is rounded to give it: itself, or what a ReLU made it from."""
        self.results: set[str] = set()
        """The rounded tensors that integer nodes make. Any other stays in floats for those who read floats."""
        self.same_grid: dict[str, str] = {}
        self.products: set[int] = set()
        self.integer: set[int] = set()
        for node in (node for node in draft.nodes if not recipe.excludes(node) and len(node.output) == 1):
            kind = kind_of(node)
            if kind in _PRODUCTS and _has_weights(draft, node):
                self.products.add(id(node))
                self.sources.setdefault(node.input[0], node.input[0])
            elif kind not in _JOIN_INTEGERS + _KEEP_THE_GRID or not self.results.issuperset(node.input):
                continue
            self._add(node)

    def _add(self, node: NodeProto) -> None:
        self.integer.add(id(node))
        made, (reader, *others) = node.output[0], self._readers[node.output[0]] or [None]
        keeps_grid = kind_of(node) in _KEEP_THE_GRID
        result = reader.output[0] if reader and not (others or keeps_grid) and self._is_relu(reader) else made
        if result not in self._draft.outputs:  # rounding an output would save nothing
            self.sources[result] = made
            self.results.add(result)
            if keeps_grid:
                self.same_grid[result] = node.input[0]

    def _is_relu(self, node: NodeProto) -> bool:
        """Rounding to a grid that starts at zero, and ends within the values seen, does its work."""
        if kind_of(node) != "Clip":
            return kind_of(node) == "Relu"
        low, high = (self._draft.arrays.get(name) for name in [*node.input, "", ""][1:3])
        return low is not None and high is not None and bool(low == 0 < high)


def _has_weights(draft: Draft, node: NodeProto) -> bool:
    weights, attrs, bias = float_weights(draft, node.input[1]), attributes(node), "".join(node.input[2:])
    if weights is None or node.input[0] in draft.arrays or (node.op_type != "Conv" and weights.ndim != 2):
        return False
    plain = not attrs.get("transA") and attrs.get("alpha", 1) == attrs.get("beta", 1) == 1
    channels = weights.shape[_channel_axis(node)]
    return plain and (not bias or np.shape(float_weights(draft, bias)) == (channels,))  # type: ignore[arg-type]


def _channel_axis(node: NodeProto) -> int:
    return 0 if node.op_type == "Conv" or attributes(node).get("transB") else 1


def _quantise_weights(patch: Patch, node: NodeProto, recipe: Recipe, grid: Grid, seen: Statistics) -> None:
    arrays, axis = patch.draft.arrays, _channel_axis(node)
    weights = arrays[node.input[1]]
    over = tuple(other for other in range(weights.ndim) if other != axis)
    bias = arrays.get("".join(node.input[2:]), np.zeros(weights.shape[axis], np.float32))
    # A channel of tiny weights under a large bias gets a coarser scale, or the bias would not fit in 32 bits.
    values, scales = quantised(weights, over, recipe, np.expand_dims(np.abs(bias) / grid.scale / _LARGEST_BIAS, over))
    zeros = np.zeros(scales.size, np.int8)
    stored = patch.draft.constant(values, f"{node.input[1]}_quantized")
    inputs = [patch.op("DequantizeLinear", stored, scales.ravel(), zeros, axis=axis)]
    if node.op_type != "MatMul":
        bias = bias - _mean_error(node, np.moveaxis(values * scales - weights, axis, 0), seen)
        bias_scales = scales.ravel() * grid.scale
        whole = np.rint(bias / bias_scales).clip(1 - 2**31, 2**31 - 1).astype(np.int32)
        inputs.append(patch.op("DequantizeLinear", whole, bias_scales, zeros.astype(np.int32), axis=0))
    node.input[1:] = inputs


def _mean_error(node: NodeProto, weight_errors: np.ndarray, seen: Statistics) -> np.ndarray:
    """How far rounding the weights shifts each output channel on average, which the bias then takes back."""
    groups, (outputs, inputs) = attributes(node).get("group", 1), weight_errors.shape[:2]
    errors = weight_errors.reshape(groups, outputs // groups, inputs, -1).sum(axis=3)
    means = np.mean(seen.channel_means, axis=0) if seen.channel_means else np.zeros(groups * inputs)
    return (errors @ means.reshape(groups, inputs, 1)).ravel()
