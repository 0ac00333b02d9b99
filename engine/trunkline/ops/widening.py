"""Lowerings compute narrow floats in float32 and round once, as `rules.widened` does for arrays."""

import numpy as np

from trunkline.graph import Value
from trunkline.ops.builder import Builder
from trunkline.ops.rules import is_narrow_float


def wide_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if is_narrow_float(dtype) else dtype


def widen(b: Builder, x: Value) -> Value:
    return b.cast(x, wide_dtype(x.dtype))
