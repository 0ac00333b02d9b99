"""Sums of 16-bit floats are taken in float32 and rounded once."""

import ml_dtypes
import numpy as np

from trunkline.graph import Value
from trunkline.ops.builder import Builder

_NARROW = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


def wide_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype in _NARROW else dtype


def widened(x: np.ndarray) -> np.ndarray:
    return x.astype(wide_dtype(x.dtype), copy=False)


def widen(b: Builder, x: Value) -> Value:
    return b.cast(x, wide_dtype(x.dtype))
