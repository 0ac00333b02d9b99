import pytest

from tests.tools import models


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return models.tensorflow_bert(tmp_path_factory.mktemp("bert") / "bert.onnx")


@pytest.fixture
def perceptron(tmp_path):
    return models.perceptron(tmp_path / "perceptron.onnx")
