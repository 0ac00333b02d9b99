"""Small graphs that the server writes itself, so that their work is batched and composed like any model's."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

import trunkline as rt
from trunkline_server.repository.config import ModelConfig, OperatorConfig, Shape
from trunkline_server.repository.signature import Specs
from trunkline_server.request import DTYPES


def pass_through(names: dict[str, str], options: Any) -> Any:
    """A session that returns each INT64 [batch, length] input under another name."""
    nodes = [helper.make_node("Identity", [source], [target]) for source, target in names.items()]
    inputs = [_value(name, "INT64", ["batch", "length"]) for name in names]
    return _session(nodes, inputs, [_value(name, "INT64", ["batch", "length"]) for name in names.values()], options)


def single_operator(operator: OperatorConfig, config: ModelConfig, options: Any, providers: list) -> Any:
    node = helper.make_node(operator.name, list(config.inputs), list(config.outputs), domain=operator.domain)
    node.attribute.extend(helper.make_attribute(key, value) for key, value in operator.attributes.items())
    inputs, outputs = (
        [
            _value(name, t.datatype or "", _named(t.shape if t.reshape is None else t.reshape))
            for name, t in side.items()
        ]
        for side in (config.inputs, config.outputs)
    )
    return _session([node], inputs, outputs, options, providers, {operator.domain: operator.version})


def with_reshapes(
    session: Any, inputs: Specs, outputs: Specs, config: ModelConfig, options: Any, providers: list
) -> Any:
    """`session` with the shapes that its configuration promises to clients."""
    before, after, inner_inputs, inner_outputs = [], [], {}, {}
    for name in (arg.name for arg in session.get_inputs()):
        inner_inputs[name] = name
    for name, spec in inputs.items():
        if (tensor := config.inputs.get(name)) and tensor.shape is not None and tensor.reshape is not None:
            inner_inputs[name] = f"{name}/reshaped"
            reshape = _reshape(spec.datatype, tensor.shape, tensor.reshape)
            before.append(rt.Step(reshape, inputs={"x": name}, outputs={"y": inner_inputs[name]}))
    for name, spec in outputs.items():
        inner_outputs[name] = name
        if (result := config.outputs.get(name)) and result.shape is not None and result.reshape is not None:
            inner_outputs[name] = f"{name}/to-reshape"
            reshape = _reshape(spec.datatype, result.reshape, result.shape)
            after.append(rt.Step(reshape, inputs={"x": inner_outputs[name]}, outputs={"y": name}))
    if not before and not after:
        return session
    steps = [*before, rt.Step(session, inputs=inner_inputs, outputs=inner_outputs), *after]
    return rt.compose(steps, outputs=list(outputs), sess_options=options, providers=providers)


def _reshape(datatype: str, source: Shape, target: Shape) -> Any:
    """The target's free dimensions are read from the source's, which lets the engine follow the batch axis."""
    free_axes = (axis for axis, size in enumerate(source) if size == -1)
    nodes = [helper.make_node("Shape", ["x"], ["shape"]), _constant("scalar", [])]
    for axis, size in enumerate(target):
        if size == -1:
            nodes.append(_constant(f"axis{axis}", [next(free_axes)]))
            nodes.append(helper.make_node("Gather", ["shape", f"axis{axis}"], [f"size{axis}"]))
        else:
            nodes.append(_constant(f"size{axis}", [size]))
    sizes = [f"size{axis}" for axis in range(len(target))] or ["scalar"]
    nodes.append(helper.make_node("Concat", sizes, ["target"], axis=0))
    nodes.append(helper.make_node("Reshape", ["x", "target"], ["y"], allowzero=1))
    return _session(nodes, [_value("x", datatype, _named(source))], [_value("y", datatype, _named(target))])


def _named(shape: Shape | None) -> list[int | None] | None:
    return None if shape is None else [None if size == -1 else size for size in shape]


def _constant(name: str, values: list[int]) -> onnx.NodeProto:
    return helper.make_node(
        "Constant", [], [name], value=helper.make_tensor(name, onnx.TensorProto.INT64, [len(values)], values)
    )


def _value(name: str, datatype: str, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(DTYPES[datatype]), shape)


def _session(
    nodes: list[onnx.NodeProto],
    inputs: list[onnx.ValueInfoProto],
    outputs: list[onnx.ValueInfoProto],
    options: Any = None,
    providers: list | None = None,
    opsets: dict[str, int] | None = None,
) -> Any:
    imports = [helper.make_opsetid(*opset) for opset in ({"": 17} | (opsets or {})).items()]
    model = helper.make_model(helper.make_graph(nodes, "adapter", inputs, outputs), opset_imports=imports, ir_version=8)
    return rt.InferenceSession(model.SerializeToString(), options, providers=providers)
