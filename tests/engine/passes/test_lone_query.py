import numpy as np
import pytest

from tests.engine.graphs import Net, assert_compiles_right, planned_ops, session_of
from tests.engine.passes.encoders import HEADS, WIDTH, Encoder
from trunkline.passes import lone_query


@pytest.fixture(autouse=True)
def narrow_heads_count(monkeypatch):
    monkeypatch.setattr(lone_query, "_NARROWEST_HEAD", WIDTH // HEADS)


def attends_to_tokens(session):
    mask = np.array([[1, 1, 1, 0], [1, 1, 1, 1]])
    times = session.profile(None, {"ids": np.ones_like(mask), "mask": mask})
    return any("trunkline.Attention" in time.operators and time.outputs[0].shape[3] == WIDTH for time in times)


@pytest.mark.parametrize("masking", ["subtract", "fill", "dynamo"])
@pytest.mark.parametrize("position", [0, -1])
def test_the_last_layer_of_a_classifier_projects_no_keys_or_values(masking, position):
    net = Encoder(masking)
    assert attends_to_tokens(assert_compiles_right(net.model(net.token(position)), *net.feeds()))


class Unbiased(Encoder):
    def linear(self, x):
        return self.MatMul(x, self.random(WIDTH, WIDTH, scale=0.3))


def test_projections_need_no_offset():
    net = Unbiased()
    assert attends_to_tokens(assert_compiles_right(net.model(net.token(0)), *net.feeds()))


class KeepingValues(Encoder):
    def heads(self, x, order=(0, 2, 1, 3)):
        self.values = super().heads(x, order)
        return self.values


def test_values_that_are_needed_anyway_are_used():
    net = KeepingValues()
    assert not attends_to_tokens(session_of(net.model(net.token(0), net.values)))


def test_a_mask_that_scales_the_scores_is_left_alone():
    net = Encoder("small_fill")
    assert not attends_to_tokens(assert_compiles_right(net.model(net.token(0)), *net.feeds()))


@pytest.mark.parametrize("spoiled", [("mask", -np.inf), ("mask", np.inf), ("mask", np.nan), ("query", np.nan)])
def test_weights_that_are_set_to_zero_take_none_of_the_offset(spoiled):
    net = Net()
    shapes = {"query": (2, HEADS, 1, WIDTH // HEADS), "tokens": (2, 7, WIDTH), "mask": (2, 1, 1, 7)}
    query, tokens, mask = (net.input(name, shape) for name, shape in shapes.items())

    def heads(order):
        projected = net.Add(net.MatMul(tokens, net.random(WIDTH, WIDTH, scale=0.3)), net.random(WIDTH))
        return net.Transpose(net.Reshape(projected, [2, 7, HEADS, -1]), perm=order)

    weights = net.Softmax(net.Add(net.MatMul(query, heads((0, 2, 3, 1))), mask))
    model = net.model(net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), heads((0, 2, 1, 3))))
    feed = {name: net.random(*shape) for name, shape in shapes.items()}
    feed[spoiled[0]][0] = spoiled[1]
    session = assert_compiles_right(model, feed)
    assert "IsNaN" in planned_ops(session)  # which attention takes in, unless the projections have moved
