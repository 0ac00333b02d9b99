"""Sessions from ONNX's text syntax."""

import numpy as np
import onnx
from onnx import numpy_helper

import trunkline as rt


def model(text, weights=None):
    header = '<ir_version: 10, opset_import: ["": 21, "com.example": 1]>'
    proto = onnx.parser.parse_model(header + text)
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in (weights or {}).items())
    return proto


def options(entries=None, **fields):
    made = rt.SessionOptions(**fields)
    for key, value in (entries or {}).items():
        made.add_session_config_entry(key, value)
    return made


def session(text, weights=None, entries=None, **fields):
    return rt.InferenceSession(model(text, weights).SerializeToString(), options(entries, **fields))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


AFFINE = """
    affine (float[n, 3] x) => (float[n, 3] y, float[n] total) <float two = {2}, int64[1] axis = {1}> {
        [double] doubled = Mul(x, two)
        [rectify] y = Relu(doubled)
        [sum] total = ReduceSum <keepdims = 0> (y, axis)
    }"""
X = np.float32([[1, -2, 3], [-4, 5, 6]])
Y = np.maximum(2 * X, 0)
