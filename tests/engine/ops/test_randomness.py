"""Random operators: their distributions, their seeds, and that optimisation leaves them random."""

import numpy as np
import pytest
from onnx import TensorProto

import trunkline
from tests.engine.support import assert_same, node_model, parse, run
from trunkline.ops import randomness

DRAWS = 20_000
ZEROS = np.zeros(DRAWS, np.float32)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [DRAWS], "mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomNormalLike", [ZEROS], {"dtype": TensorProto.DOUBLE}, 0, 1),
        ("RandomUniform", [], {"shape": [DRAWS], "low": 2.0, "high": 4.0}, 3, 3**-0.5),
        ("RandomUniformLike", [ZEROS], {}, 0.5, 12**-0.5),
        ("Bernoulli", [ZEROS + 0.2], {}, 0.2, 0.4),
    ],
)
def test_distribution(op, inputs, attrs, mean, deviation):
    (values,) = run(*node_model(op, inputs, seed=1.0, **attrs))
    assert values.shape == (DRAWS,)
    assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)


def test_uniform_values_stay_below_high_after_rounding():
    (values,) = run(*node_model("RandomUniformLike", [ZEROS.astype(np.float16)], seed=1.0))
    assert values.max() < 1


def test_multinomial_follows_each_rows_logits():
    chances = np.array([[0.1, 0.0, 0.9], [0.5, 0.5, 0.0]], np.float32)
    with np.errstate(divide="ignore"):
        (classes,) = run(*node_model("Multinomial", [np.log(chances) + 500], sample_size=DRAWS, seed=1.0))
    shares = np.array([np.bincount(row, minlength=3) for row in classes]) / DRAWS
    assert_same(shares.astype(np.float32), chances, rtol=0.05, atol=0)


@pytest.mark.parametrize("node", ["RandomUniformLike(x)", "Bernoulli(x)", "Dropout(x, rate, training)"])
def test_twins_are_not_merged_and_constants_are_not_folded(node):
    model = parse(f"""
    g () => (a, b) <float rate = {{0.5}}, bool training = {{1}}, int64[1] n = {{256}}> {{
        x = Expand(rate, n) a = {node} b = {node}
    }}""")
    session = trunkline.InferenceSession(model.SerializeToString())
    assert len({values.tobytes() for values in (*session.run(None, {}), *session.run(None, {}))}) == 4


def test_set_seed_makes_unseeded_nodes_repeatable(monkeypatch):
    monkeypatch.setattr(randomness, "_shared", None)
    model, feed = node_model("RandomNormalLike", [ZEROS])
    draws = []
    for _ in range(2):
        trunkline.set_seed(7)
        draws.append(run(model, feed) + run(model, feed))
    assert_same(*draws)
    assert not np.array_equal(*draws[0])
