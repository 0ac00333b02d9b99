"""Support vector machines: a kernel matrix, then one product that gives every decision."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trunkline.graph import Node, Type, Value
from trunkline.ops.builder import Builder
from trunkline.ops.limits import check_tensor
from trunkline.ops.ml import ML, scores
from trunkline.ops.ml.distances import by_product
from trunkline.ops.ml.linear import affine
from trunkline.ops.registry import INTERNAL, lowering, op

COUPLE_PAIRS = f"{INTERNAL}.CouplePairs"
LEAST_PROBABILITY, TOLERANCE, MOST_ROUNDS = 1e-7, 0.005, 100
_LARGEST_FLOAT32_EXPONENT = 16
"""The exponent of a radial kernel is a difference of terms. Past this size, float32 would lose too much of it."""


@lowering("SVMRegressor", domain=ML)
def svm_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: np.ndarray,
    rho: np.ndarray,
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    **kernel: Any,
) -> Value:
    """ONNX Runtime ignores `post_transform` here, and so do we."""
    rows = b.cast(scores.as_rows(b, x), np.float32)
    score = affine(b, _kernel(b, rows, n_supports, kernel) if n_supports else rows, coefficients, 1, rho[:1])
    return b.op("Where", b.op("Greater", score, 0.0), 1.0, -1.0) if one_class else score


@lowering("SVMClassifier", domain=ML)
def svm_classifier(
    b: Builder,
    x: Value,
    *,
    coefficients: np.ndarray,
    rho: np.ndarray,
    classlabels_ints: np.ndarray | None = None,
    classlabels_strings: np.ndarray | None = None,
    post_transform: str = "NONE",
    prob_a: np.ndarray | None = None,
    prob_b: np.ndarray | None = None,
    vectors_per_class: np.ndarray | None = None,
    **kernel: Any,
) -> list[Value]:
    rows, labels = b.cast(scores.as_rows(b, x), np.float32), scores.class_labels(classlabels_ints, classlabels_strings)
    if vectors_per_class is None or not vectors_per_class.any():
        raw = affine(b, rows, coefficients, len(labels), rho[:1])
        return [_linear_label(b, raw, labels, coefficients), scores.transform(b, raw, post_transform)]
    if len(vectors_per_class) != len(labels) or len(labels) < 2:
        raise ValueError(f"it has support vectors for {len(vectors_per_class)} classes, and {len(labels)} labels")
    similarities = _kernel(b, rows, int(vectors_per_class.sum()), kernel)
    weights = _weights_by_pair(coefficients, vectors_per_class)
    decisions = affine(b, similarities, weights, len(weights), rho)
    label = _elected(b, decisions, labels)
    if prob_a is not None and prob_b is not None and prob_a.size:
        if not len(prob_a) == len(prob_b) == len(weights):
            raise ValueError(f"prob_a and prob_b must each have {len(weights)} entries")
        pairwise = b.op("Sigmoid", b.op("Sub", b.op("Mul", decisions, -prob_a), prob_b))
        probabilities = b.op("CouplePairs", pairwise, domain=INTERNAL, classes=len(labels))
        return [label, scores.transform(b, probabilities, post_transform)]
    if len(labels) == 2:
        return [label, scores.both_classes(b, decisions, post_transform, is_probability=False)]
    return [label, scores.transform(b, decisions, post_transform)]


def _linear_label(b: Builder, raw: Value, labels: np.ndarray, coefficients: np.ndarray) -> Value:
    best = scores.label_of_best(b, raw, labels)
    if len(labels) != 2:
        return best
    # ONNX Runtime's rule: a high enough score for either class chooses the second.
    peak = b.op("ReduceMax", raw, [1], keepdims=0)
    high = b.op("GreaterOrEqual", peak, 0.5) if (coefficients >= 0).all() else b.op("Greater", peak, 0.0)
    return b.op("Where", high, labels[1:].reshape(()), best)


def _kernel(b: Builder, rows: Value, count: int, attrs: Mapping[str, Any]) -> Value:
    vectors = attrs["support_vectors"].reshape(count, -1)
    gamma, coef0, degree = map(float, attrs.get("kernel_params", (0, 0, 0)))
    kind = attrs.get("kernel_type", "LINEAR")
    if kind == "RBF":
        return _radial(b, rows, vectors, gamma)
    products = b.op("MatMul", rows, vectors.T)
    if kind == "LINEAR":
        return products
    shifted = b.op("Add", b.op("Mul", products, gamma), coef0)
    if kind not in ("POLY", "SIGMOID"):
        raise ValueError(f"kernel_type {kind!r} is not known")
    return b.op("Pow", shifted, degree) if kind == "POLY" else b.op("Tanh", shifted)


def _radial(b: Builder, rows: Value, vectors: np.ndarray, gamma: float) -> Value:
    """Distances are taken from the vectors' centre, which keeps the terms that cancel small."""
    centre = vectors.mean(0)
    reach = abs(gamma) * np.square(vectors - centre).sum(1).max()
    dtype = np.float32 if reach < _LARGEST_FLOAT32_EXPONENT else np.float64
    centred = b.op("Sub", b.cast(rows, dtype), centre.astype(dtype))
    distances = by_product(b, centred, b.constant(vectors.astype(dtype) - centre))
    return b.op("Exp", b.op("Mul", b.cast(distances, np.float32), -gamma))


def _weights_by_pair(coefficients: np.ndarray, vectors_per_class: np.ndarray) -> np.ndarray:
    """libsvm stores a vector's weights against the other classes only. Here each pair of classes gets a full row."""
    classes = len(vectors_per_class)
    owners = np.repeat(np.arange(classes), vectors_per_class)
    against = coefficients.reshape(classes - 1, len(owners))
    check_tensor((classes * (classes - 1) // 2, len(owners)), np.float32)
    first, second = np.triu_indices(classes, 1)
    return against[second - 1] * (owners == first[:, None]) + against[first] * (owners == second[:, None])


def _elected(b: Builder, decisions: Value, labels: np.ndarray) -> Value:
    """A positive decision is a vote for the first of its pair, and any other for the second."""
    if len(labels) == 2:
        return scores.label_above(b, decisions, 0.0, labels[::-1])
    first, second = (np.eye(len(labels), dtype=np.float32)[side] for side in np.triu_indices(len(labels), 1))
    wins = b.cast(b.op("Greater", decisions, 0.0), np.float32)
    return scores.label_of_best(b, b.op("Add", b.op("MatMul", wins, first - second), second.sum(0)), labels)


def _coupled_type(node: Node) -> Type:
    return Type(node.input(0).dtype, (node.input(0).shape[0], node.attrs["classes"]))


@op("CouplePairs", domain=INTERNAL, shape=_coupled_type, axes=lambda node: [(0, None)])
def couple_pairs(pairwise: np.ndarray, *, classes: int) -> np.ndarray:
    """Class probabilities by the second method of Wu, Lin and Weng (2004). Each row stops when libsvm would."""
    first, second = np.triu_indices(classes, 1)
    wins = np.zeros(check_tensor((len(pairwise), classes, classes), pairwise.dtype), pairwise.dtype)
    wins[:, first, second] = pairwise.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    wins[:, second, first] = 1 - wins[:, first, second]
    q = -wins * wins.transpose(0, 2, 1)
    q[:, range(classes), range(classes)] = np.square(wins).sum(1)
    result, rows = np.full((len(q), classes), 1 / classes, pairwise.dtype), np.arange(len(q))
    for _ in range(MOST_ROUNDS):
        p = result[rows]
        qp = (q * p[:, None]).sum(2)
        unsettled = np.abs(qp - (p * qp).sum(1, keepdims=True)).max(1) >= TOLERANCE / classes
        rows, p, q = rows[unsettled], p[unsettled], q[unsettled]
        if not rows.size:
            break
        qp = qp[unsettled]
        for k in range(classes):
            change = ((p * qp).sum(1) - qp[:, k]) / q[:, k, k]
            p[:, k] += change
            p, qp = p / (1 + change[:, None]), (qp + change[:, None] * q[:, k]) / (1 + change[:, None])
        result[rows] = p
    return result
