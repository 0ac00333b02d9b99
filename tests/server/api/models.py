"""The repository that the protocol tests serve, and values for it."""

import ml_dtypes
import numpy as np

from tests.server.support import save_model
from trunkline_server.request import DATATYPE_OF_ONNX_TYPE, DTYPES

MAX_BODY = 8 << 20


def build_repository(root):
    for onnx_type, datatype in DATATYPE_OF_ONNX_TYPE.items():
        element = onnx_type[len("tensor(") : -1]
        save_model(
            root / f"echo_{datatype}.onnx", f"g ({element}[N, M] x) => ({element}[N, M] y) {{ y = Identity(x) }}"
        )
    for version, operator in ((1, "Mul"), (2, "Add")):
        save_model(
            root / "pair" / str(version) / "model.onnx",
            f"g (float[N, 3] a, float[N, 3] b) => (float[N, 3] sum, float[N, 3] diff) "
            f"{{ sum = {operator}(a, b)  diff = Sub(a, b) }}",
        )
    (root / "pair" / "config.pbtxt").write_text(
        'max_batch_size: 8 version_policy { all {} } dynamic_batching {} output [ { name: "sum" data_type: TYPE_FP32 '
        'dims: [3] label_filename: "labels.txt" }, { name: "diff" data_type: TYPE_FP32 dims: [3] } ]'
    )
    (root / "pair" / "labels.txt").write_text("red\ngreen\nblue\n")
    save_model(
        root / "look up.onnx",
        "g (int64[N] index) => (float[N] value) <float[3] table = {10, 20, 30}> { value = Gather(table, index) }",
    )
    save_model(root / "100%d.onnx", 'g (string[N, M] x) => (string[N, M] "%b") { "%b" = Identity(x) }')
    save_model(
        root / "zipmap.onnx",
        "g (float[N, 2] x) => (seq(map(string, float)) scores) "
        '{ p = Softmax(x)  scores = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (p) }',
    )
    save_model(
        root / "spin.onnx",
        """g (int64[1] turns) => (float[256, 256] y) <int64[2] size = {256, 256}, bool go = {1}> {
            start = ConstantOfShape(size)
            count = Squeeze(turns)
            y = Loop <body = turn (int64 i, bool on, float[256, 256] a) => (bool still, float[256, 256] b) {
                still = Identity(on)  b = MatMul(a, a)
            }> (count, go, start)
        }""",
    )
    return root


def extremes(datatype):
    """A 2 x 3 tensor with the values that a datatype's encoding is most likely to get wrong."""
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        values = ["", "a", "naïve 日本語 🙂", 'quote " and \\', "line\nbreak", "null NaN"]
    elif datatype == "BOOL":
        values = [True, False, False, True, True, False]
    elif "INT" in datatype:
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1, 0, 1, 7]
    else:
        limits = ml_dtypes.finfo(dtype)
        values = [limits.min, limits.max, limits.smallest_subnormal, -0.0, 0.1, 1 + float(limits.eps)]
    return np.array(values, dtype).reshape(2, 3)


def assert_same(actual, expected):
    if expected.dtype.hasobject:
        actual = np.vectorize(lambda text: text.decode() if isinstance(text, bytes) else text, [object])(actual)
        assert actual.tolist() == expected.tolist()
    else:
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def echo_body(datatype, data, shape=None, **more):
    shape = [1, len(data)] if shape is None else shape
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}], **more}
