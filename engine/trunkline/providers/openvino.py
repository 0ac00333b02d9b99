"""Hands parts of a graph to OpenVINO, as small ONNX models."""

import queue
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trunkline.errors import Fail, InvalidArgument
from trunkline.graph import Dim, Graph, Node, Unknown, Value
from trunkline.graph.facts import Facts
from trunkline.graph.tensors import element_type_of
from trunkline.ops.fused import ATTENTION
from trunkline.ops.reductions import reduced_axes
from trunkline.ops.reshaping import permutation
from trunkline.ops.windows import window_of
from trunkline.providers import Provider, Run, Sizes, Step

_OPSET = 18
_FLOAT = np.dtype(np.float32)
_HEAVY = frozenset({"Conv", "MatMul", ATTENTION})
# Nothing here indexes with data or computes on integers, where OpenVINO checks less and rounds differently.
_PLAIN = frozenset(
    "Abs Add Ceil Concat Div Erf Exp Floor Log MatMul Max Min Mul Neg Pow Sigmoid Softmax Sqrt Sub Tanh".split()  # noqa: SIM905
)
_PRECISIONS = {"FP32": "f32", "FP16": "f16", "BF16": "bf16", "ACCURACY": "dynamic"}
_PROPERTIES = {"num_of_threads": "INFERENCE_NUM_THREADS", "num_streams": "NUM_STREAMS"}


class OpenVinoProvider(Provider):
    name = "OpenVINOExecutionProvider"
    requires = ("openvino",)
    extra = "openvino"
    has_own_memory = True

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        if unknown := [key for key in options if key not in (known := ["device_type", "precision", *_PROPERTIES])]:
            raise InvalidArgument(f"the OpenVINO provider has no option {unknown[0]!r}; its options are {known}")
        if (precision := options.get("precision", "FP32").upper()) not in _PRECISIONS:
            raise InvalidArgument(f"the OpenVINO provider's precision must be one of {list(_PRECISIONS)}")
        self._device = options.get("device_type", "CPU").upper().replace(" ", "")
        own = {_PROPERTIES[key]: value for key, value in options.items() if key in _PROPERTIES}
        own["INFERENCE_PRECISION_HINT"] = _PRECISIONS[precision]
        # MULTI and HETERO pass on only what is addressed to their members.
        members = self._device.partition(":")[2]
        self._config: dict[str, Any] = {"DEVICE_PROPERTIES": dict.fromkeys(members.split(","), own)} if members else own
        self._compiled(_empty_model())

    def claims(self, node: Node) -> bool:
        if len(node.types) != 1 or node.output.dtype != _FLOAT or any(0 in value.shape for value in node.operands):
            return False
        try:
            _Writer([]).add(node)
        except Unknown:
            return False
        return True

    def compile(self, part: Graph, known: Facts) -> Step | None:
        if not any(node.kind in _HEAVY for node in part.nodes):
            return None  # not worth a call into OpenVINO
        read = {value for node in part.nodes for value in _data_operands(node)}
        writer = _Writer(inputs := [value for value in part.inputs if value in read])
        for node in part.nodes:
            writer.add(node)
        return _Part(part, inputs, self._compiled(writer.model(part.outputs)))

    def _compiled(self, model: onnx.ModelProto) -> Any:
        try:
            return _core().compile_model(_core().read_model(model.SerializeToString()), self._device, self._config)
        except RuntimeError as error:
            raise Fail(f"OpenVINO cannot compile for {self._device}: {_gist(error)}") from None


class _Part(Step):
    provider = OpenVinoProvider.name

    def __init__(self, part: Graph, inputs: Sequence[Value], compiled: Any) -> None:
        self.nodes, self.inputs, self.outputs, self._compiled = part.nodes, inputs, part.outputs, compiled
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def __call__(self, inputs: Sequence[Any], sizes: Sizes, run: Run) -> Sequence[Any]:
        try:
            request = self._idle.get_nowait()
        except queue.Empty:
            request = self._compiled.create_infer_request()
        try:
            results = request.infer([np.asarray(array, order="C") for array in inputs], share_inputs=True)
        except RuntimeError as error:
            raise Fail(f"OpenVINO failed: {_gist(error)}") from None
        outputs = [results[port] for port in self._compiled.outputs]
        self._idle.put(request)
        return outputs


class _Writer:
    """Spells nodes in one opset, from what the engine knows of them. Raises `Unknown` for those that it cannot."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._inputs, self._nodes = inputs, list[onnx.NodeProto]()
        self._constants: dict[str, Value | np.ndarray] = {}

    def add(self, node: Node) -> None:
        if any(value.dtype != _FLOAT for value in _data_operands(node)):
            raise Unknown
        names = list(map(self._name, _data_operands(node)))
        result = self._attention(node) if node.kind == ATTENTION else self._spelled(node, names)
        self._nodes.append(helper.make_node("Identity", [result], [self._name(node.output)]))

    def model(self, outputs: Sequence[Value]) -> onnx.ModelProto:
        def ports(values: Sequence[Value]) -> list[onnx.ValueInfoProto]:
            shapes = ([dim if isinstance(dim, int) else None for dim in value.shape] for value in values)
            return [_port(self._name(value), shape) for value, shape in zip(values, shapes)]

        arrays = {name: each.array if isinstance(each, Value) else each for name, each in self._constants.items()}
        constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
        return _model(self._nodes, ports(self._inputs), ports(outputs), constants)

    def _spelled(self, node: Node, names: list[str]) -> str:
        kind, attrs = node.kind, node.attrs
        if kind in _PLAIN:
            return self._op(kind, *names, **{key: attrs[key] for key in attrs.keys() & {"axis"}})
        if kind == "Transpose":
            return self._op(kind, *names, perm=list(permutation(node)))
        if kind == "Reshape":
            return self._op(kind, *names, self._constant(_reshape_target(node.input(0).shape, node.output.shape)))
        # Not ReduceMax: OpenVINO's maximum of a row of -inf is finite, which attention masks would notice.
        if kind in ("ReduceMean", "ReduceSum") and (axes := reduced_axes(node)):
            return self._op(kind, *names, self._constant(axes), keepdims=attrs["keepdims"])
        if kind in ("Conv", "MaxPool") and not attrs.get("ceil_mode") and node.output.rank <= 5:
            window = window_of(node)
            pads = [int(pad) for pad in (*window.pads_before, *window.pads_after)]
            own = {"group": attrs["group"]} if kind == "Conv" else {"kernel_shape": window.kernel}
            return self._op(kind, *names, pads=pads, strides=window.strides, dilations=window.dilations, **own)
        raise Unknown

    def _attention(self, node: Node) -> str:
        query, key, value = map(self._name, node.operands[:3])
        scores = self._op("MatMul", query, self._op("Transpose", key, perm=[0, 1, 3, 2]))
        scores = self._op("Mul", scores, self._constant(node.attrs["scale"], _FLOAT))
        for op, mask in (("Mul", node.optional(4)), ("Add", node.optional(3))):
            scores = self._op(op, scores, self._name(mask)) if mask else scores
        weights = self._op("Softmax", scores, axis=-1)
        if node.attrs["zero_nan"]:
            weights = self._op("Where", self._op("IsNaN", weights), self._constant(0, _FLOAT), weights)
        return self._op("MatMul", weights, value)

    def _op(self, op: str, *inputs: str, **attrs: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [name := f"t{len(self._nodes)}"], **attrs))
        return name

    def _name(self, value: Value) -> str:
        name = f"v{value.node.serial}_{value.slot}"
        if value.weight:
            self._constants[name] = value
        return name

    def _constant(self, values: Any, dtype: Any = np.int64) -> str:
        self._constants[name := f"c{len(self._constants)}"] = np.array(values, dtype)
        return name


def _data_operands(node: Node) -> list[Value]:
    return node.operands[:1] if node.kind == "Reshape" or node.kind.startswith("Reduce") else node.operands


def _reshape_target(source: Sequence[Dim], target: Sequence[Dim]) -> list[int]:
    """Without symbols: 0 keeps the size in the same place, and one size may be left to work out."""
    sizes = [
        size if isinstance(size, int) else 0 if source[at : at + 1] == (size,) else -1 for at, size in enumerate(target)
    ]
    if sizes.count(-1) > 1:
        raise Unknown
    return sizes


def _port(name: str, shape: Sequence[int | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type_of(_FLOAT), shape)


def _model(nodes: Any, inputs: Any, outputs: Any, constants: Any = ()) -> onnx.ModelProto:
    graph = helper.make_graph(nodes, "part", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=8)


def _empty_model() -> onnx.ModelProto:
    """Compiling it shows at once whether the device and the options are good."""
    return _model([helper.make_node("Relu", ["x"], ["y"])], [_port("x", [1])], [_port("y", [1])])


def _gist(error: RuntimeError) -> str:
    """OpenVINO puts the places in its own source first."""
    return str(error).strip().splitlines()[-1]


@cache
def _core() -> Any:
    # Importing OpenVINO reports to Intel, unless it finds this module missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino.Core()
