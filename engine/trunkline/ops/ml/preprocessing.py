"""Arithmetic on features, written in standard operators so that it fuses with the model that follows."""

import numpy as np

from trunkline.graph import Value
from trunkline.ops.builder import Builder
from trunkline.ops.ml import ML, scores
from trunkline.ops.registry import lowering


@lowering("Scaler", domain=ML)
def scaler(b: Builder, x: Value, *, offset: np.ndarray | None = None, scale: np.ndarray | None = None) -> Value:
    x = b.cast(x, scores.working_dtype(x))
    for operator, values in (("Sub", offset), ("Mul", scale)):
        if values is not None and values.size:
            x = b.op(operator, x, _per_feature(x, values))
    return b.cast(x, np.float32)


@lowering("Imputer", domain=ML)
def imputer(
    b: Builder,
    x: Value,
    *,
    imputed_value_floats: np.ndarray | None = None,
    imputed_value_int64s: np.ndarray | None = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    floats = x.dtype.kind == "f"
    imputed = imputed_value_floats if floats else imputed_value_int64s
    replaced = x.dtype.type(replaced_value_float if floats else replaced_value_int64)
    if imputed is None or not imputed.size:
        raise ValueError(f"it has no imputed values for {x.dtype} input")
    missing = b.op("IsNaN", x) if np.isnan(replaced) else b.op("Equal", x, replaced)
    return b.op("Where", missing, _per_feature(x, imputed), x)


@lowering("Binarizer", domain=ML)
def binarizer(b: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    compared = b.cast(x, np.float32 if x.dtype == np.float32 else np.float64)
    return b.cast(b.op("Greater", compared, float(threshold)), x.dtype)


@lowering("Normalizer", domain=ML)
def normalizer(b: Builder, x: Value, *, norm: str = "MAX") -> Value:
    x = b.cast(x, np.float32)
    match norm:
        case "MAX":
            size = b.op("ReduceMax", x, [-1])
        case "L1":
            size = b.op("ReduceSum", b.op("Abs", x), [-1])
        case "L2":
            size = b.op("Sqrt", b.op("ReduceSum", b.op("Mul", x, x), [-1]))
        case _:
            raise ValueError(f"norm {norm!r} is not known")
    return b.op("Div", x, b.op("Where", b.op("Equal", size, 0.0), 1.0, size))


@lowering("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(b: Builder, x: Value, indices: Value) -> Value:
    chosen = b.op("Gather", x, b.op("Reshape", indices, [-1]), axis=x.rank - 1)
    return b.op("Unsqueeze", chosen, [0]) if x.rank == 1 else chosen


@lowering("FeatureVectorizer", domain=ML)
def feature_vectorizer(b: Builder, *inputs: Value, inputdimensions: np.ndarray) -> Value:
    """Each input is cut, or padded with zeros, to its stated width."""
    if len(inputs) != len(inputdimensions):
        raise ValueError(f"it has {len(inputs)} inputs, but {len(inputdimensions)} inputdimensions")
    parts = []
    for x, width in zip(inputs, inputdimensions.tolist()):
        rows = b.cast(scores.as_rows(b, x), np.float32)
        excess = int(rows.shape[1]) - width
        if excess > 0:
            rows = b.op("Slice", rows, [0], [width], [1])
        parts.append(b.op("Pad", rows, [0, 0, 0, -excess]) if excess < 0 else rows)
    return b.op("Concat", *parts, axis=1)


def _per_feature(x: Value, values: np.ndarray) -> np.ndarray:
    """Features lie along axis 1, or along the only axis."""
    if values.size == 1:
        return values.astype(x.dtype).reshape(())
    if x.rank == 0 or x.shape[min(x.rank - 1, 1)] == 1:
        raise ValueError(f"it has values for {values.size} features, but the input has 1")
    return values.astype(x.dtype).reshape(-1, *[1] * (x.rank - 2))
