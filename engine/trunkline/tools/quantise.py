"""Dynamic int8 quantisation, and the weight quantiser that the static kind shares.

A tensor's quantised form depends on nothing but its own values, so models that share weights still do afterwards.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from trunkline.errors import InvalidArgument
from trunkline.tools.draft import AXES_ARE_INPUTS, CONTRIB, Draft, Patch, attributes, kind_of
from trunkline.tools.folding import fold_constants

_LEAST_OPSET = 11
_SMALLEST_TABLE = 1 << 16
_TINY = np.float32(1e-30)


@dataclass(frozen=True)
class Recipe:
    exclude: Collection[str] = ()
    """Names of nodes to leave in floats, with shell wildcards."""
    reduce_range: bool = False
    """Weights of 7 bits, whose sums cannot saturate in runtimes that use `vpmaddubsw`."""
    scale_per_tensor: bool = False
    """For dynamic quantisation: one scale for a whole activation, as ONNX Runtime has it, and not one for each row."""

    def check(self, draft: Draft) -> None:
        for pattern in self.exclude:
            if not any(_matches(node, pattern) for node in draft.nodes):
                raise InvalidArgument(f"no node is named {pattern!r}; `trunkline profile` lists the names")

    def excludes(self, node: NodeProto) -> bool:
        return any(_matches(node, pattern) for pattern in self.exclude)


def _matches(node: NodeProto, pattern: str) -> bool:
    return node.name == pattern or fnmatchcase(node.name, pattern)


class Quantised(NamedTuple):
    values: np.ndarray
    scales: np.ndarray
    """Of the values' rank, with size 1 on the axes that one scale covers."""


def quantised(weights: np.ndarray, over: tuple[int, ...], recipe: Recipe, least_scale: object = 0) -> Quantised:
    """Symmetric, with one scale for each position of the axes not in `over`."""
    top = 63 if recipe.reduce_range else 127
    scales = np.maximum(np.abs(weights).max(axis=over, keepdims=True) / top, least_scale)  # type: ignore[call-overload]
    scales = np.where(scales > _TINY, scales, 1).astype(np.float32)
    return Quantised(np.rint(weights / scales).clip(-top, top).astype(np.int8), scales)


def float_weights(draft: Draft, name: str) -> np.ndarray | None:
    array = draft.arrays.get(name)
    usable = array is not None and array.dtype == np.float32 and array.size and np.isfinite(array).all()
    return array if usable else None


def quantise_dynamically(draft: Draft, recipe: Recipe) -> Counter[str]:
    """Returns how many nodes of each kind were quantised."""
    recipe.check(draft)
    draft.require_opset(_LEAST_OPSET)
    fold_constants(draft)
    quantiser, counts, nodes = _Dynamic(draft, recipe), Counter[str](), []
    rules = {"MatMul": quantiser.product, "Gemm": quantiser.product, "Gather": quantiser.table, "LSTM": quantiser.lstm}
    for node in draft.nodes:
        rule = None if recipe.excludes(node) else rules.get(kind_of(node))
        if rule and (replacement := rule(node)):
            counts[node.op_type] += 1
            nodes += replacement
        else:
            nodes.append(node)
    draft.nodes = nodes
    draft.prune()
    return counts


class _Dynamic:
    def __init__(self, draft: Draft, recipe: Recipe) -> None:
        self._draft, self._recipe = draft, recipe
        self._activations: dict[str, tuple[str, str, str]] = {}
        self._weights: dict[tuple[str, bool, float], tuple[str, str]] = {}

    def product(self, node: NodeProto) -> list[NodeProto] | None:
        attrs, weights = attributes(node), float_weights(self._draft, node.input[1])
        if weights is None or weights.ndim != 2:
            return None
        patch, x = Patch(self._draft), node.input[0]
        x = patch.op("Transpose", x) if attrs.get("transA") else x
        whole, x_scale, zero_point = self._activation(patch, x)
        values, scales = self._matrix(node.input[1], bool(attrs.get("transB")), attrs.get("alpha", 1.0))
        sums = patch.op("MatMulInteger", whole, values, zero_point)
        patch.nodes[-1].name = node.name
        y = patch.op("Cast", sums, to=TensorProto.FLOAT)
        if self._recipe.scale_per_tensor:
            y = patch.op("Mul", y, patch.op("Mul", x_scale, scales))
        else:
            y = patch.op("Mul", patch.op("Mul", y, scales), x_scale)
        if (bias := "".join(node.input[2:])) and (beta := attrs.get("beta", 1.0)):
            patch.op("Add", y, bias if beta == 1 else patch.op("Mul", bias, np.float32(beta)))
        return patch.giving(node.output[0])

    def _matrix(self, name: str, transposed: bool, factor: float) -> tuple[str, str]:
        if (key := (name, transposed, factor)) not in self._weights:
            weights = self._draft.arrays[name]
            values, scales = quantised(weights.T if transposed else weights, (0,), self._recipe)
            self._weights[key] = self._store(name, values, scales.ravel() * np.float32(factor))
        return self._weights[key]

    def _store(self, name: str, values: np.ndarray, scales: np.ndarray) -> tuple[str, str]:
        return self._draft.constant(values, f"{name}_quantized"), self._draft.constant(scales, f"{name}_scale")

    def _activation(self, patch: Patch, x: str) -> tuple[str, str, str]:
        """The values as uint8, their scale and their zero point."""
        if x not in self._activations:
            per_tensor = self._recipe.scale_per_tensor
            made = patch.multi("DynamicQuantizeLinear", x, outputs=3) if per_tensor else self._by_row(patch, x)
            self._activations[x] = (made[0], made[1], made[2])
        return self._activations[x]

    def _by_row(self, patch: Patch, x: str) -> tuple[str, str, str]:
        """An outlier then coarsens only its own row, and no row depends on another, so requests can be batched."""
        magnitudes, zero_point = patch.op("Abs", x), self._draft.constant(np.uint8(128))
        if self._draft.opset >= AXES_ARE_INPUTS:
            largest = patch.op("ReduceMax", magnitudes, np.array([-1]))
        else:
            largest = patch.op("ReduceMax", magnitudes, axes=[-1])
        scale = patch.op("Max", patch.op("Div", largest, np.float32(127)), np.array([_TINY]))
        return patch.op("QuantizeLinear", patch.op("Div", x, scale), np.float32(1), zero_point), scale, zero_point

    def table(self, node: NodeProto) -> list[NodeProto] | None:
        """Embeddings, with a scale for each row. Small tables would save little, and every token reads them."""
        name, weights = node.input[0], float_weights(self._draft, node.input[0])
        if weights is None or weights.ndim != 2 or weights.size < _SMALLEST_TABLE or attributes(node).get("axis", 0):
            return None
        patch = Patch(self._draft)
        if (key := (name, False, 0.0)) not in self._weights:
            self._weights[key] = self._store(name, *quantised(weights, (1,), Recipe()))
        values, scales = (patch.op("Gather", table, node.input[1]) for table in self._weights[key])
        patch.op("Mul", patch.op("Cast", values, to=TensorProto.FLOAT), scales)
        return patch.giving(node.output[0])

    def lstm(self, node: NodeProto) -> list[NodeProto] | None:
        attrs, matrices = attributes(node), [float_weights(self._draft, name) for name in node.input[1:3]]
        if any(weights is None for weights in matrices) or attrs.pop("layout", 0):
            return None
        values, parameters = list[str](), list[str | np.ndarray]()
        for name, weights in zip(node.input[1:3], matrices):
            whole, scales = quantised(np.swapaxes(weights, 1, 2), (1,), self._recipe)  # type: ignore[arg-type]
            stored = self._store(name, whole, scales[:, 0])
            values.append(stored[0])
            parameters += stored[1], np.zeros(scales[:, 0].shape, np.int8)
        inputs = [node.input[0], *values, *[*node.input[3:], *[""] * 5][:5], *parameters]
        new = self._draft.node("DynamicQuantizeLSTM", *inputs, outputs=node.output, domain=CONTRIB, **attrs)
        new.name = node.name
        return [new]
