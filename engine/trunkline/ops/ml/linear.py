"""Linear models, as one matrix product."""

import numpy as np

from trunkline.graph import Value
from trunkline.ops.builder import Builder
from trunkline.ops.ml import ML, scores
from trunkline.ops.registry import lowering


def affine(b: Builder, x: Value, coefficients: np.ndarray, columns: int, intercepts: np.ndarray | None) -> Value:
    """`coefficients` has one run of weights for each of the result's `columns`."""
    if columns < 1 or coefficients.size % columns:
        raise ValueError(f"{coefficients.size} coefficients do not divide among {columns} scores")
    product = b.op("MatMul", x, coefficients.reshape(columns, -1).T.astype(x.dtype))
    if intercepts is None or not intercepts.size:
        return product
    if intercepts.size not in (1, columns):
        raise ValueError(f"it has {intercepts.size} intercepts for {columns} scores")
    return b.op("Add", product, intercepts.astype(x.dtype))


@lowering("LinearRegressor", domain=ML)
def linear_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: np.ndarray,
    intercepts: np.ndarray | None = None,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    rows = b.cast(scores.as_rows(b, x), np.float32)
    return scores.transform_targets(b, affine(b, rows, coefficients, targets, intercepts), post_transform)


@lowering("LinearClassifier", domain=ML)
def linear_classifier(
    b: Builder,
    x: Value,
    *,
    coefficients: np.ndarray,
    classlabels_ints: np.ndarray | None = None,
    classlabels_strings: np.ndarray | None = None,
    intercepts: np.ndarray | None = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    rows = b.cast(scores.as_rows(b, x), np.float32)
    columns = intercepts.size if intercepts is not None and intercepts.size else coefficients.size // int(rows.shape[1])
    raw = affine(b, rows, coefficients, columns, intercepts)
    if columns == 1 and len(labels) == 2:
        pair = scores.both_classes(b, raw, post_transform, is_probability=True)
        return [scores.label_above(b, raw, 0.0, labels), pair]
    if columns != len(labels):
        raise ValueError(f"it has {columns} scores for {len(labels)} class labels")
    return [scores.label_of_best(b, raw, labels), scores.transform(b, raw, post_transform)]
