"""Small models that between them reach every kernel and every branch of its generator."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

import trunkline
from tests.engine.support import make_model, node_model

CUDA = "CUDAExecutionProvider"
_rng = np.random.default_rng(0)
node = helper.make_node


def floats(*shape, scale=1.0):
    return (_rng.standard_normal(shape) * scale).astype(np.float32)


def on_gpu(model, options=None, **provider_options):
    return trunkline.InferenceSession(model.SerializeToString(), options, [(CUDA, provider_options)])


def in_numpy(model):
    options = trunkline.SessionOptions()
    options.add_session_config_entry("trunkline.generated_kernels", "0")
    return trunkline.InferenceSession(model.SerializeToString(), options)


def steps(session):
    return [step for plan in session._default.program.plans() for step in plan.steps]


def with_symbols(model, **dims):
    for info in model.graph.input:
        for dim, name in zip(info.type.tensor_type.shape.dim, dims.get(info.name, ())):
            dim.dim_param = name
    return model


def encoder(*, pooled=False, hidden=48, heads=2, layers=2, vocabulary=50, positions=200):
    """A BERT-shaped model of `ids` and `mask`. With `pooled` it gives only the first token, and so gets packed."""
    constants = {"words": floats(vocabulary, hidden), "places": floats(positions, hidden)}
    constants |= {
        "one": np.float32(1),
        "least": np.finfo(np.float32).min,
        "scale": np.float32((hidden / heads) ** -0.5),
    }
    constants |= {"split": [0, 0, heads, -1], "merge": [0, 0, hidden], "middle": [1, 2], "zero": [0], "first": 0}
    nodes = []

    def op(kind, *inputs, **attrs):
        names = [each if isinstance(each, str) else f"c{len(constants)}_{at}" for at, each in enumerate(inputs)]
        constants.update({name: each for name, each in zip(names, inputs) if not isinstance(each, str)})
        nodes.append(node(kind, names, [name := f"t{len(nodes)}"], name=f"{kind}_{len(nodes)}", **attrs))
        return name

    def dense(x, rows, columns):
        return op("Add", op("MatMul", x, floats(rows, columns, scale=rows**-0.5)), floats(columns))

    def norm(x):
        return op("LayerNormalization", x, 1 + floats(hidden, scale=0.1), floats(hidden, scale=0.1))

    places = op("Slice", "places", "zero", op("Shape", "ids", start=1), "zero")
    x = norm(op("Add", op("Gather", "words", "ids"), places))
    bias = op("Unsqueeze", op("Mul", op("Sub", "one", op("Cast", "mask", to=TensorProto.FLOAT)), "least"), "middle")
    for _ in range(layers):
        q, k, v = (
            op("Transpose", op("Reshape", dense(x, hidden, hidden), "split"), perm=perm)
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = op("Softmax", op("Add", op("Mul", op("MatMul", q, k), "scale"), bias))
        mixed = op("Reshape", op("Transpose", op("MatMul", weights, v), perm=[0, 2, 1, 3]), "merge")
        x = norm(op("Add", dense(mixed, hidden, hidden), x))
        x = norm(op("Add", dense(op("Gelu", dense(x, hidden, 2 * hidden)), 2 * hidden, hidden), x))
    result = op("Gather", x, "first", axis=1) if pooled else x
    model = make_model(nodes, text([2]), [result], constants)
    return with_symbols(model, ids=("batch", "length"), mask=("batch", "length"))


def text(lengths, vocabulary=50):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"ids": _rng.integers(0, vocabulary, mask.shape), "mask": mask}


def residual_network():
    constants = {"w1": floats(64, 3, 7, 7, scale=0.1), "b1": floats(64), "w2": floats(64, 64, 3, 3, scale=0.05)}
    constants |= {"w3": floats(24, 64, 1, 1, scale=0.1), "w4": floats(10, 24, scale=0.2), "b4": floats(10)}
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["a"], strides=[2, 2], pads=[3] * 4),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Conv", ["c", "w2"], ["d"], pads=[1] * 4),
        node("Add", ["c", "d"], ["e"]),
        node("Conv", ["e", "w3"], ["f"], strides=[2, 2]),
        node("GlobalAveragePool", ["f"], ["g"]),
        node("Flatten", ["g"], ["h"]),
        node("Gemm", ["h", "w4", "b4"], ["y"], transB=1),
    ]
    feed = {"x": floats(3, 3, 30, 26)}
    return with_symbols(make_model(nodes, feed, ["y"], constants), x=["batch"]), feed


def longformer(length=150, window=8):
    hidden, mask, is_global = 32, np.zeros((2, length), np.float32), np.zeros((2, length), np.int32)
    mask[1, -20:], is_global[0, [0, 3, length - 40]] = -10000, 1
    weights = [floats(hidden, 3 * hidden, scale=0.2), floats(3 * hidden)]
    inputs = [floats(2, length, hidden), *weights, mask, weights[0][::-1].copy(), floats(3 * hidden), is_global]
    attrs = {"num_heads": 2, "window": window}
    return node_model("LongformerAttention", inputs, constant=(1, 2, 4, 5), domain="com.microsoft", **attrs)


def _attention(queries, keys, size, mask):
    inputs = [floats(2, 3, queries, size), floats(2, 3, keys, size), floats(2, 3, keys, size + 4), mask]
    return node_model("Attention", inputs, opset=23)


def _every_function(dtype):
    unary = "Abs Ceil Erf Exp Floor IsNaN Log Neg Round Sigmoid Sign Sqrt Tanh Softplus".split()  # noqa: SIM905
    unary += "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan".split()  # noqa: SIM905
    x = np.array([0, -0.0, 0.5, 1.5, -2.5, 3, 7.25, 1e-3, np.inf, -np.inf, np.nan], np.float32).astype(dtype)
    nodes = [node(kind, ["x"], [kind]) for kind in unary]
    nodes += [node(kind, ["x", "y"], [kind]) for kind in ("Div", "Max", "Min", "Less", "Equal")]
    chosen, constants = "x", {}
    for row, kind in enumerate([each.op_type for each in nodes]):  # each on a row of its own, in few kernels
        constants[f"row{row}"] = np.arange(20)[:, None] == row
        nodes.append(node("Cast", [kind], [f"cast{row}"], to=helper.np_dtype_to_tensor_dtype(x.dtype)))
        nodes.append(node("Where", [f"row{row}", f"cast{row}", chosen], [chosen := f"chosen{row}"]))
    feed = {"x": np.tile(x, (20, 1)), "y": np.tile(x[::-1], (20, 1))}
    return make_model(nodes, feed, [chosen], constants), feed


def _integers(dtype):
    feed = {name: _rng.integers(0, np.iinfo(dtype).max, (5, 7), dtype) for name in "xy"}
    nodes = [
        node("Mul", ["x", "y"], ["a"]),
        node("Greater", ["a", "y"], ["b"]),
        node("Not", ["b"], ["c"]),
        node("Sign", ["a"], ["d"]),
        node("Where", ["c", "d", "x"], ["e"]),
        node("ReduceMin", ["e", "axes"], ["f"]),
    ]
    return make_model(nodes, feed, ["c", "f"], {"axes": [1]}), feed


_hidden_rows = np.where(_rng.random((2, 1, 70, 90)) < 0.3, -np.inf, 0).astype(np.float32)
_hidden_rows[0, 0, 5] = -np.inf
_POOL = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}

CASES = {
    "encoder": (encoder(), text([70, 3, 33])),
    "packed encoder": (encoder(pooled=True), text([70, 3, 33])),
    "residual network": residual_network(),
    "longformer": longformer(),
    "attention with hidden rows": _attention(70, 90, 20, _hidden_rows),
    "attention of one query": _attention(1, 5, 128, None),
    "functions of float32": _every_function(np.float32),
    "functions of float64": _every_function(np.float64),
    "int8": _integers(np.int8),
    "uint64": _integers(np.uint64),
    "long rows": node_model("LogSoftmax", [floats(3, 700)], symbolic=True),
    "columns": node_model("ReduceMean", [floats(2, 100, 5), np.array([1])], constant=[1]),
    "everything reduced": node_model("ReduceProd", [1 + floats(4, 5, scale=0.1)], keepdims=0),
    "argmax": node_model("ArgMax", [floats(6, 33)], axis=1),
    "batched product": node_model("MatMul", [floats(2, 1, 17, 9), floats(3, 9, 70)], symbolic=False),
    "symbolic product": node_model("MatMul", [floats(5, 300), floats(300, 3)], symbolic=True),
    "vectors": node_model("MatMul", [floats(40), floats(40)]),
    "split product": node_model("MatMul", [floats(3, 1100, scale=0.1), floats(1100, 40)], constant=[1]),
    "bfloat16 product": node_model("MatMul", [np.eye(20, dtype=ml_dtypes.bfloat16)] * 2),
    "deep convolution": node_model(
        "Conv", [floats(1, 64, 5, 4), floats(40, 64, 3, 3, scale=0.04)], constant=[1], pads=[1] * 4
    ),
    "grouped convolution": node_model(
        "Conv", [floats(2, 6, 9, 8), floats(4, 3, 2, 3), floats(4)], group=2, dilations=[2, 1], pads=[1, 0, 2, 1]
    ),
    "convolution of any size": node_model(
        "Conv", [floats(2, 5, 19), floats(7, 5, 4)], constant=[1], symbolic=True, strides=[3], auto_pad="SAME_UPPER"
    ),
    "depthwise": node_model("Conv", [floats(1, 6, 9, 9), floats(6, 1, 7, 7)], constant=[1], group=6, pads=[3] * 4),
    "max pool of bytes": node_model("MaxPool", [_rng.integers(-128, 0, (1, 2, 7, 7), np.int8)], **_POOL),
    "average pool": node_model("AveragePool", [floats(2, 3, 8, 8)], ceil_mode=1, symbolic=True, **_POOL),
    "average with padding": node_model("AveragePool", [floats(2, 3, 8, 8)], ceil_mode=1, count_include_pad=1, **_POOL),
    "gather": node_model("Gather", [floats(3, 5, 2) > 0, np.array([[-1, 0], [4, 2]], np.int32)], axis=1),
    "pad": node_model("Pad", [floats(3, 4), np.array([1, 2, 1, 0]), np.float32(7)], constant=[1, 2]),
    "reversal": node_model("Slice", [floats(9, 4), *np.array([[-1], [-99], [0], [-2]])], constant=[1, 2, 3, 4]),
}
