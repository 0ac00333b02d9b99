"""Train a few small models on the data that ships with scikit-learn, and save them as a model repository.

iris           four flower measurements in cm -> the species
breast_cancer  thirty measurements of cell nuclei -> malignant or benign
digits         an 8 x 8 image, flattened, with values from 0 to 16 -> the digit
digits_parity  the same image -> even (0) or odd (1)

The last two are separate files with the same hidden layers, which Trunkline notices and keeps once.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from skl2onnx import to_onnx
from sklearn import datasets
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Bunch

Layer = tuple[np.ndarray, np.ndarray]

DIGIT_NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
digit_network (float[batch, 64] pixels) => (int64[batch] label, float[batch, {classes}] probabilities) {{
    sum0 = Gemm(pixels, weight0, bias0)
    hidden0 = Relu(sum0)
    sum1 = Gemm(hidden0, weight1, bias1)
    hidden1 = Relu(sum1)
    logits = Gemm(hidden1, weight2, bias2)
    probabilities = Softmax(logits)
    label = ArgMax<axis = 1, keepdims = 0>(logits)
}}
"""


def split(data: Bunch) -> list[np.ndarray]:
    """Training features, held-out features, training targets, held-out targets."""
    return train_test_split(data.data.astype(np.float32), data.target, random_state=0, stratify=data.target)


def tabular_model(estimator: BaseEstimator, data: Bunch) -> onnx.ModelProto:
    features, _, targets, _ = split(data)
    estimator.fit(features, data.target_names[targets])
    return to_onnx(estimator, features[:1], options={"zipmap": False}, target_opset=17)


def digit_network(layers: list[Layer]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(DIGIT_NETWORK.format(classes=len(layers[-1][1])))
    for index, layer in enumerate(layers):
        for role, array in zip(("weight", "bias"), layer):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), f"{role}{index}"))
    return model


def digit_models() -> dict[str, onnx.ModelProto]:
    """A network trained to read digits, and a second head trained on its frozen hidden layers."""
    pixels, _, digits, _ = split(datasets.load_digits())
    network = MLPClassifier((256, 128), random_state=0).fit(pixels, digits)
    *trunk, digit_head = zip(network.coefs_, network.intercepts_)
    hidden = pixels
    for weight, bias in trunk:
        hidden = np.maximum(hidden @ weight + bias, 0)
    parity = LogisticRegression(max_iter=1000).fit(hidden, digits % 2)
    # A binary classifier has one logit; a zero beside it makes the softmax give the same probabilities.
    parity_head = np.pad(parity.coef_.T, [(0, 0), (1, 0)]), np.pad(parity.intercept_, (1, 0))
    return {"digits": digit_network([*trunk, digit_head]), "digits_parity": digit_network([*trunk, parity_head])}


def build(folder: Path) -> None:
    models = {
        "iris": tabular_model(make_pipeline(StandardScaler(), LogisticRegression()), datasets.load_iris()),
        "breast_cancer": tabular_model(RandomForestClassifier(50, random_state=0), datasets.load_breast_cancer()),
        **digit_models(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the models")
    build(parser.parse_args().folder)
