"""Small models that use every part of the file format, and seeded ways to damage them."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.engine.support import make_model

_HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1, "ai.onnx.ml": 3]>'
_LAYERS = """
    layers (float[n, 2, 4, 4] x) => (float[n, 3] y, int64[n] best)
    <int64[2] flat = {0, -1}, float[3] bias = {1, 2, 3},
     int64[1] start = {0}, int64[1] end = {3}, int64[1] axis = {1}> {
        c = Conv <pads = [1, 1, 1, 1], strides = [1, 1]> (x, w)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        t = Transpose <perm = [0, 2, 3, 1]> (p)
        r = Reshape(t, flat)
        s = Slice(r, start, end, axis)
        n = LayerNormalization <epsilon = 0.001> (s, bias, bias)
        y = Softmax <axis = 1> (n)
        best = ArgMax <axis = 1, keepdims = 0> (y)
    }"""
_CONTROL = """
    control (float[2] x, bool flag, string[1] word) => (float[2] y, int64[1] code) {
        trips = Constant <value = int64 {3}> ()
        looped = Loop(trips, , x) <body = body (int64 i, bool go, float[2] sum) => (bool on, float[2] more) {
            on = Identity(go)
            more = local.Scale <by = 2.0> (sum)
        }>
        y = If(flag) <then_branch = yes () => (float[2] a) { a = Neg(looped) },
                      else_branch = no () => (float[2] b) { b = Add(looped, sparse) }>
        code = ai.onnx.ml.LabelEncoder <keys_strings = ["a", "b"], values_int64s = [1, 2]> (word)
    }
    <domain: "local", opset_import: ["": 21]>
    Scale <by> (v) => (out) {
        factor = Constant <value_float: float = @by> ()
        out = Mul(v, factor)
    }"""


def sparse_tensor(name, values, indices, shape):
    return helper.make_sparse_tensor(
        numpy_helper.from_array(np.asarray(values), name), numpy_helper.from_array(np.asarray(indices)), shape
    )


def samples():
    """Each with a valid feed."""
    layers, control = (onnx.parser.parse_model(_HEADER + text) for text in (_LAYERS, _CONTROL))
    layers.graph.initializer.append(numpy_helper.from_array(np.ones((3, 2, 3, 3), np.float32), "w"))
    helper.set_model_props(layers, {"author": "nobody"})
    control.graph.sparse_initializer.append(sparse_tensor("sparse", np.float32([5]), [1], [2]))
    wide = {"x": np.ones((1, 64), np.float32)}
    gemm = helper.make_node("Gemm", ["x", "w"], ["y"], transB=1, alpha=2.0)
    return {
        "layers": (layers, {"x": np.ones((1, 2, 4, 4), np.float32)}),
        "control": (control, {"x": np.float32([1, 2]), "flag": np.array(False), "word": np.array(["b"], object)}),
        "large tensor": (make_model([gemm], wide, ["y"], {"w": np.ones((80, 64), np.float32)}), wide),
    }


def damaged(model, seed):
    """Half of the seeds change bytes. The others change a field, which gets past the parser far more often."""
    rng = random.Random(seed)
    if seed % 2:
        data = bytearray(model.SerializeToString())
        ends = [*range(min(len(data), 600)), *range(max(len(data) - 300, 0), len(data))]
        for position in rng.sample(ends, rng.choice([1, 1, 2])):
            data[position] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256), data[position] ^ 1])
        return bytes(data)
    model = onnx.ModelProto.FromString(model.SerializeToString())
    message, field = rng.choice(list(_fields(model)))
    value = getattr(message, field.name)
    if rng.random() < 0.2:
        message.ClearField(field.name)
    elif not field.is_repeated:
        message.ClearField(field.name) if field.message_type else setattr(message, field.name, _other(field, rng))
    elif field.message_type or rng.random() < 0.4:
        value.append(rng.choice(value)) if rng.random() < 0.5 else value.pop(rng.randrange(len(value)))
    else:
        value[rng.randrange(len(value))] = _other(field, rng)
    return model.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _other(field, rng):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if field.type == field.TYPE_STRING:
        return rng.choice(["", "x", "y", "w", "flag", "axis", "body", "Add", "If", "Scale", "local", "trunkline"])
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(rng.randrange(9))
    return rng.choice([-(2**31), -3, -1, 0, 1, 2, 5, 8, 9, 16, 22, 100, 2**31 - 1])
