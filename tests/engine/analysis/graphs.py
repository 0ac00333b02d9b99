"""Small models in ONNX's text form, for the analyses."""

import numpy as np
import onnx
from onnx import numpy_helper

import trunkline as rt

INT64_MAX = 2**63 - 1


def uncompiled(source):
    """A session that generates no kernels, which a verdict does not need."""
    options = rt.SessionOptions()
    options.add_session_config_entry("trunkline.generated_kernels", "0")
    return rt.InferenceSession(source, options)


def build(body, inputs, outputs, constants):
    """`constants` are initializers by name: Python floats become float32, ints int64."""
    header = '<ir_version: 9, opset_import: ["": 19, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")
    for name, values in constants.items():
        array = np.asarray(values)
        model.graph.initializer.append(
            numpy_helper.from_array(array.astype(np.float32) if array.dtype == float else array, name)
        )
    return model.SerializeToString()


def chained(steps, first="x", last="y"):
    """Joins steps that each take `@x` to `@y`; any other `@name` is private to its step."""
    names = [first, *(f"between{index}" for index in range(1, len(steps))), last]
    return "\n".join(
        step.replace("@x", names[index]).replace("@y", names[index + 1]).replace("@", f"step{index}_")
        for index, step in enumerate(steps)
    )


def encoder_constants():
    rng = np.random.default_rng(0)
    return {
        "zero": [0],
        "one": [1],
        "two": [2],
        "minus": [-1],
        "far": [INT64_MAX],
        "first": 0,
        "second": 1,
        "heads": [0, 0, 2, 2],
        "joined": [0, 0, 4],
        "key_axes": [1, 2],
        "nought": 0.0,
        "unit": 1.0,
        "lowest": -3.4e38,
        "low": -1e4,
        "mild": -5.0,
        "endless": -np.inf,
        "words": rng.normal(size=(20, 4)),
        "places": rng.normal(size=(16, 4)),
        "w": rng.normal(size=(4, 4)),
        "window": rng.normal(size=(4, 4, 3)),
    }


def attention(masking):
    """Two heads of self-attention. `masking` takes scores `@s` to probabilities `@p`, given `keys` of [B,1,1,L]."""
    return f"""@g = MatMul(@x, w) @h = Reshape(@g, heads) @q = Transpose<perm=[0,2,1,3]>(@h)
        @k = Transpose<perm=[0,2,3,1]>(@h) @s = MatMul(@q, @k) {masking} @o = MatMul(@p, @q)
        @t = Transpose<perm=[0,2,1,3]>(@o) @j = Reshape(@t, joined) @y = Tanh(@j)"""


def encoder(steps, outputs="float[] y", extra=""):
    prelude = """x = Gather(words, ids) weights = Cast<to=1>(mask) keys = Unsqueeze(weights, key_axes)
        column = Unsqueeze(weights, two) length = Shape<start=1>(ids)"""
    body = f"{prelude} {chained(steps)} {extra}"
    return build(body, "int64[B,L] ids, int64[B,L] mask", outputs, encoder_constants())


MASKINGS = {
    "product": "@i = Sub(unit, keys) @b = Mul(@i, lowest) @m = Add(@s, @b) @p = Softmax(@m)",
    "mild product": "@i = Sub(unit, keys) @b = Mul(@i, low) @m = Add(@b, @s) @p = Softmax(@m)",
    "subtraction": "@i = Sub(keys, unit) @b = Mul(@i, lowest) @m = Sub(@s, @b) @p = Softmax(@m)",
    "choice of bias": "@c = Cast<to=9>(keys) @b = Where(@c, nought, lowest) @m = Add(@s, @b) @p = Softmax(@m)",
    "choice of score": """@c = Equal(keys, nought) @d = Shape(@s) @e = Expand(@c, @d) @m = Where(@e, lowest, @s)
        @p = Softmax(@m)""",
    "infinity": """@c = Cast<to=9>(keys) @b = Where(@c, nought, endless) @m = Add(@s, @b) @r = Softmax(@m)
        @n = IsNaN(@r) @p = Where(@n, nought, @r)""",
}
