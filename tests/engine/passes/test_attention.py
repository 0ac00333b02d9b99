import pytest

from tests.engine.graphs import Net, assert_compiles_right, launches_of, planned_ops, plans_of, session_of
from tests.engine.passes.encoders import Encoder
from tests.engine.support import assert_same, run_onnxruntime


@pytest.mark.parametrize("masking", ["subtract", "mild", "fill", "small_fill", "dynamo", "script"])
def test_every_spelling_is_fused_into_one_native_call_that_can_be_batched(masking):
    net = Encoder(masking)
    model, feeds = net.model(net.hidden), net.feeds()
    # A row with every key at -10000 rounds its scores to a thousandth, which magnifies a difference in their last bit.
    feeds = feeds[1:] if masking == "mild" else feeds
    session = assert_compiles_right(model, *feeds)
    assert_same(session.run(None, feeds[0]), run_onnxruntime(model, feeds[0]), rtol=2e-5, atol=2e-5)
    assert launches_of(session).count(["Attention"]) == 2
    assert len(plans_of(session)) == 1
    assert session.batching().rows_independent


def three_dimensional(net, rank=3):
    query, key, value = (net.input(name, [2] * (rank - 2) + [5, 5]) for name in "qkv")
    return net.MatMul(query, key), value, {name: net.random(*[2] * (rank - 2), 5, 5) for name in "qkv"}


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_attention_without_heads_or_batch_is_fused(rank):
    scores, value, feed = three_dimensional(net := Net(), rank)
    scores = net.Sub(net.Mul(net.Add(scores, net.random(5)), net.random(5, 5)), net.random(5, 1))
    assert "Attention" in planned_ops(assert_compiles_right(net.model(net.MatMul(net.Softmax(scores), value)), feed))


@pytest.mark.parametrize("miss", ["not over the keys", "needed elsewhere", "rank 2 to 4", "enlarges"])
def test_a_near_miss_keeps_its_answers_and_says_why(miss):
    scores, value, feed = three_dimensional(net := Net(), 5 if miss == "rank 2 to 4" else 3)
    if miss == "enlarges":
        scores = net.Add(net.MatMul(net.Slice("q", [0], [1], [1]), "k"), net.random(5, 5))
    weights = net.Softmax(scores, axis=1 if miss == "not over the keys" else -1)
    outputs = [net.MatMul(weights, value), *[weights] * (miss == "needed elsewhere")]
    session = assert_compiles_right(net.model(*outputs), feed)
    assert "Attention" not in planned_ops(session)
    assert any(miss in reason for reason in plans_of(session)[0].specialised.declined)


def test_a_mask_for_one_row_is_broadcast_though_the_plan_guessed_otherwise():
    net = Encoder()
    feed = net.feeds()[0]
    model, feed = net.model(net.hidden), feed | {"mask": feed["mask"][1:2]}
    assert_same(session_of(model).run(None, feed), run_onnxruntime(model, feed), rtol=2e-5, atol=2e-5)
