"""What classifiers and regressors share: the input as rows, post-transforms, and the choice of a label."""

import numpy as np

from trunkline.graph import Value
from trunkline.ops.builder import Builder

_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147


def as_rows(b: Builder, x: Value) -> Value:
    """`x` as a matrix. A vector is one row."""
    return x if x.rank == 2 else b.op("Flatten", x, axis=int(x.rank > 2))


def working_dtype(x: Value) -> np.dtype:
    return np.dtype(np.float64 if x.dtype == np.float64 else np.float32)


def class_labels(integers: np.ndarray | None, strings: np.ndarray | None) -> np.ndarray:
    for labels in (strings, integers):
        if labels is not None and labels.size:
            return labels
    raise ValueError("it has no class labels")


def transform(b: Builder, scores: Value, post_transform: str) -> Value:
    match post_transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return b.op("Sigmoid", scores)
        case "SOFTMAX":
            return b.op("Softmax", scores, axis=1)
        case "SOFTMAX_ZERO":
            return _softmax_of_nonzero(b, scores)
        case "PROBIT":
            return _probit(b, scores)
    raise ValueError(f"post_transform {post_transform!r} is not known")


def transform_targets(b: Builder, targets: Value, post_transform: str) -> Value:
    """ONNX Runtime leaves a regressor's only target as it is, unless the transform is PROBIT."""
    skipped = targets.shape[1] == 1 and post_transform in ("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
    return targets if skipped else transform(b, targets, post_transform)


def both_classes(b: Builder, score: Value, post_transform: str, *, is_probability: bool) -> Value:
    """Two columns from the second class's one: [1 - s, s] for a probability, [-s, s] for a margin."""
    pair = b.op("Mul", score, np.array([-1, 1], score.dtype))
    if post_transform == "PROBIT" or (is_probability and post_transform == "NONE"):
        pair = b.op("Add", pair, np.array([1, 0], score.dtype))
    return transform(b, pair, post_transform)


def label_above(b: Builder, score: Value, threshold: float, labels: np.ndarray) -> Value:
    """The second label where a single column of scores passes `threshold`, and otherwise the first."""
    above = b.op("Greater", b.op("Squeeze", score, [1]), threshold)
    return b.op("Where", above, labels[1:2].reshape(()), labels[:1].reshape(()))


def label_of_best(b: Builder, scores: Value, labels: np.ndarray) -> Value:
    best = b.op("ArgMax", scores, axis=1, keepdims=0)
    return best if np.array_equal(labels, np.arange(int(scores.shape[1]))) else b.op("Gather", labels, best)


def _softmax_of_nonzero(b: Builder, scores: Value) -> Value:
    peak = b.op("ReduceMax", scores, [1])
    counts = b.op("Greater", b.op("Abs", scores), _NEARLY_ZERO)
    powers = b.op("Where", counts, b.op("Exp", b.op("Sub", scores, peak)), 0.0)
    return b.op("Div", powers, b.op("ReduceSum", powers, [1]))


def _probit(b: Builder, probability: Value) -> Value:
    """With Winitzki's approximation of the inverse error function, which is what ONNX Runtime answers with."""
    x = b.op("Sub", b.op("Mul", probability, 2.0), 1.0)
    log = b.op("Log", b.op("Mul", b.op("Sub", 1.0, x), b.op("Add", x, 1.0)))
    v = b.op("Add", b.op("Mul", log, 0.5), 2 / (3.14159 * _WINITZKI))
    root = b.op("Sqrt", b.op("Sub", b.op("Mul", v, v), b.op("Mul", log, 1 / _WINITZKI)))
    size = b.op("Sqrt", b.op("Mul", b.op("Sub", root, v), 2.0))
    return b.op("Where", b.op("Less", x, 0.0), b.op("Neg", size), size)
