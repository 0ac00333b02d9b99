"""scikit-learn and LightGBM classifiers, written by their usual converters."""

from pathlib import Path
from typing import Any

import onnx
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.feeds import FEATURES, training_table

ESTIMATORS = {
    "forest": lambda: RandomForestClassifier(100, max_depth=12, random_state=0),
    "logreg": lambda: make_pipeline(StandardScaler(), LogisticRegression()),
    "mlp": lambda: make_pipeline(StandardScaler(), MLPClassifier((64, 32), early_stopping=True, random_state=0)),
}


def fitted(kind: str) -> Any:
    """Seeded, so that fitting again gives the estimator that the cached file was made from."""
    return ESTIMATORS[kind]().fit(*training_table())


def scikit_learn(target: Path, kind: str) -> None:
    features, _ = training_table()
    onnx.save(to_onnx(fitted(kind), features[:1], options={"zipmap": False}, target_opset=17), target)


def lightgbm(target: Path) -> None:
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    classifier = LGBMClassifier(n_estimators=500, random_state=0, n_jobs=1, verbose=-1).fit(*training_table())
    inputs = [("X", FloatTensorType([None, FEATURES]))]
    onnx.save(convert_lightgbm(classifier, initial_types=inputs, zipmap=False), target)
