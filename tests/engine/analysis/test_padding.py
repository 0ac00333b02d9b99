"""The proof that padding changes nothing, held against ONNX Runtime's answers with and without padding."""

import random

import numpy as np
import onnxruntime
import pytest

import trunkline as rt
from tests.engine.analysis.graphs import MASKINGS, attention, encoder, uncompiled
from trunkline.session.padded import PaddedRuns

ATTENTION = attention(MASKINGS["product"])

# Each takes `@x` of shape [B, L, 4] to `@y` of the same shape.
SAFE = {
    **{f"attention by {name}": attention(masking) for name, masking in MASKINGS.items()},
    "positions by slice": "@p = Slice(places, zero, length) @y = Add(@x, @p)",
    "positions by range": "@n = Squeeze(length) @r = Range(first, @n, second) @p = Gather(places, @r) @y = Add(@x, @p)",
    "positions by running sum": "@r = CumSum(mask, second) @p = Gather(places, @r) @y = Add(@x, @p)",
    "flat product": "@f = Flatten<axis=2>(@x) @g = Gemm(@f, w) @d = Shape(@x) @y = Reshape(@g, @d)",
    "first token": "@g = Gather<axis=1>(@x, zero) @y = Add(@x, @g)",
    "first token by slice": "@g = Slice(@x, zero, one, one) @y = Mul(@x, @g)",
    "masked mean": """@m = Mul(@x, column) @s = ReduceSum(@m, one) @n = ReduceSum(column, one) @a = Div(@s, @n)
        @y = Sub(@x, @a)""",
    "masked sum by product": "@r = Unsqueeze(weights, one) @s = MatMul(@r, @x) @y = Add(@x, @s)",
    "masked maximum": "@c = Cast<to=9>(column) @m = Where(@c, @x, lowest) @a = ReduceMax(@m, one) @y = Sub(@x, @a)",
}
UNSAFE = {
    "attention without the mask": attention("@p = Softmax(@s)"),
    "a mask that is too mild": attention("@i = Sub(unit, keys) @b = Mul(@i, mild) @m = Add(@s, @b) @p = Softmax(@m)"),
    "an inverted mask": attention("@b = Mul(keys, lowest) @m = Add(@s, @b) @p = Softmax(@m)"),
    "a mask on the queries": attention(
        "@c = Unsqueeze(column, one) @i = Sub(unit, @c) @b = Mul(@i, low) @m = Add(@s, @b) @p = Softmax(@m)"
    ),
    "a mask that is taken off again": attention(
        "@i = Sub(unit, keys) @b = Mul(@i, low) @a = Add(@s, @b) @n = Neg(@b) @m = Add(@a, @n) @p = Softmax(@m)"
    ),
    "a window that leaves a query only padding to see": attention(
        """@n = Squeeze(length) @r = Range(first, @n, second) @c = Unsqueeze(@r, one) @d = Sub(@r, @c) @e = Abs(@d)
        @f = Greater(@e, second) @v = Where(@f, lowest, nought) @a = Add(@s, @v)
        @i = Sub(unit, keys) @b = Mul(@i, low) @m = Add(@a, @b) @p = Softmax(@m)"""
    ),
    "scores multiplied by the mask": attention("@m = Mul(@s, keys) @p = Softmax(@m)"),
    "plain mean": "@m = Mul(@x, column) @a = ReduceMean(@m, one) @y = Sub(@x, @a)",
    "unmasked sum": "@a = ReduceSum(@x, one) @y = Sub(@x, @a)",
    "sum after the zeros are lost": "@m = Mul(@x, column) @e = Exp(@m) @a = ReduceSum(@e, one) @y = Sub(@x, @a)",
    "last token": "@g = Gather<axis=1>(@x, minus) @y = Add(@x, @g)",
    "last token by slice": "@g = Slice(@x, minus, far, one) @y = Add(@x, @g)",
    "positions from the end": "@n = Neg(length) @p = Slice(places, @n, far) @y = Add(@x, @p)",
    "running sum from the end": "@y = CumSum<reverse=1>(@x, second)",
    "length as a number": "@n = Cast<to=1>(length) @y = Div(@x, @n)",
    "convolution over tokens": """@t = Transpose<perm=[0,2,1]>(@x) @c = Conv<pads=[1,1]>(@t, window)
        @y = Transpose<perm=[0,2,1]>(@c)""",
}


def padding_changes_answers(source, seed=0):
    session = onnxruntime.InferenceSession(source)
    ids = np.random.default_rng(seed).integers(1, 20, (4, 5))
    feed = {"ids": ids, "mask": np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1]])}
    padded = {name: np.pad(array, [(0, 0), (0, 6)]) for name, array in feed.items()}
    return not np.allclose(session.run(None, padded)[0][:, :5], session.run(None, feed)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SAFE)
def test_padding_is_proven_harmless(name):
    source = encoder([SAFE[name], ATTENTION])
    padding = uncompiled(source).batching().padding
    assert (padding.mask, padding.inputs, padding.outputs) == ("mask", ("ids", "mask"), ("y",))
    assert not padding_changes_answers(source)


@pytest.mark.parametrize("name", UNSAFE)
def test_padding_that_would_show_is_declined_while_equal_lengths_still_merge(name):
    source = encoder([ATTENTION, UNSAFE[name]])
    verdict = uncompiled(source).batching()
    assert (verdict.rows_independent, verdict.padding) == (True, None)
    assert padding_changes_answers(source)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_encoder_is_padded_exactly_if_all_its_steps_are_safe(seed):
    rng = random.Random(seed)
    steps = [ATTENTION, *rng.choices(list(SAFE.values()), k=3)]
    rng.shuffle(steps)
    assert uncompiled(encoder(steps)).batching().padding
    assert not padding_changes_answers(encoder(steps), seed)
    steps.insert(rng.randint(0, len(steps)), rng.choice(list(UNSAFE.values())))
    assert uncompiled(encoder(steps)).batching().padding is None


def test_each_output_has_its_own_verdict():
    extra = "pooled = Gather<axis=1>(y, first) mean = ReduceMean(y, one) turned = Transpose<perm=[0,2,1]>(y)"
    session = uncompiled(encoder([ATTENTION], "float[] y, float[] pooled, float[] mean, float[] turned", extra))
    assert session.batching(["pooled", "y"]).padding.outputs == ("y",)
    assert session.batching(["pooled"]).padding.outputs == ()
    assert [session.batching(names).padding for names in (["mean"], ["turned"], None)] == [None] * 3


@pytest.mark.parametrize("masking", MASKINGS)
def test_padded_runs_give_real_tokens_their_answers_even_where_masked(masking):
    session = uncompiled(encoder([attention(MASKINGS[masking])] * 2))
    assert session.batching().padding.free
    lengths, mask = np.array([6, 4, 1]), np.array([[1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0]])
    feed = {"ids": np.arange(18).reshape(3, 6), "mask": mask}
    (merged,) = PaddedRuns(session).run(["y"], feed, lengths, None)
    for row, length in enumerate(lengths):
        (alone,) = session.run(None, {name: array[row : row + 1, :length] for name, array in feed.items()})
        np.testing.assert_allclose(merged[row, :length], alone[0], rtol=1e-5, atol=1e-5)
        assert not merged[row, length:].any()


def test_a_packed_model_with_one_score_a_token_does_not_take_padded_runs():
    steps = [ATTENTION, "@m = Mul(@x, column) @y = ReduceSum<keepdims=0>(@m, two)"]
    session = rt.InferenceSession(encoder(steps))
    assert "trunkline.PackedAttention" in {
        node.kind for plan in session.plans() for node in plan.specialised.graph.nodes
    }
    padding = session.batching().padding
    assert (padding.outputs, padding.free) == (("y",), False)


def test_padding_is_not_free_where_the_engine_cannot_pack():
    masking = MASKINGS["product"].replace("@p = Softmax(@m)", "@r = Softmax(@m) @p = Mul(@r, @r)")
    assert not uncompiled(encoder([attention(masking)])).batching().padding.free
