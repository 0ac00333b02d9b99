import numpy as np
import pytest

from tests.engine.graphs import assert_compiles_right, planned_ops, plans_of, session_of
from tests.engine.passes.encoders import WIDTH, Encoder
from tests.engine.support import assert_same

HEADS = {
    "first token": lambda net: [net.token(0)],
    "last token": lambda net: [net.token(-1)],
    "two tokens": lambda net: [net.token(0), net.token(-1)],
    "masked sum": lambda net: [net.masked_sum()],
    "masked max and a token": lambda net: [net.masked_max(), net.token(0)],
}


@pytest.mark.parametrize("masking", ["subtract", "fill", "dynamo", "script"])
@pytest.mark.parametrize("head", HEADS)
def test_packed_runs_give_the_unpacked_answers_for_any_mask(head, masking):
    net = Encoder(masking)
    session = assert_compiles_right(net.model(*HEADS[head](net)), *net.feeds())
    assert "PackedAttention" in planned_ops(session)
    assert len(plans_of(session)) == 1


@pytest.mark.parametrize(
    "head",
    [
        lambda net: [net.hidden, net.token(0)],
        lambda net: [net.ReduceMean(net.hidden, [1])],
        lambda net: [net.Slice(net.hidden, [0], [2], [1])],
    ],
)
def test_nothing_is_packed_when_an_output_reads_masked_tokens(head):
    net = Encoder()
    assert "PackedAttention" not in planned_ops(assert_compiles_right(net.model(*head(net)), *net.feeds()))


def test_a_mask_too_mild_to_hide_a_token_is_not_packed():
    net = Encoder("small_fill")
    assert "PackedAttention" not in planned_ops(assert_compiles_right(net.model(net.token(0)), *net.feeds()))


def test_packing_can_be_turned_off():
    net = Encoder()
    assert "PackedAttention" not in planned_ops(session_of(net.model(net.token(0)), pack_tokens="0"))


def test_only_the_kept_tokens_are_multiplied():
    net = Encoder(layers=3)
    mask = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1]])
    times = session_of(net.model(net.token(0))).profile(None, {"ids": np.ones_like(mask), "mask": mask})
    shapes = {tuple(time.outputs[0].shape) for time in times if time.operators[0] == "MatMul"}
    # Five tokens, and the second row's masked first token; then one token a row for the rest of the last layer.
    assert shapes == {(1, 6, WIDTH), (2, 1, WIDTH), (2, WIDTH)}


def test_a_nan_in_one_row_stays_there():
    net = Encoder()
    next(table for table in net.constants.values() if table.shape == (50, WIDTH))[7] = np.nan
    session = session_of(net.model(net.masked_sum(), net.token(0)))
    feed = {"ids": np.array([[7, 7, 7], [1, 2, 3]]), "mask": np.array([[1, 1, 1], [0, 1, 0]])}
    alone = session.run(None, {name: array[1:] for name, array in feed.items()})
    assert np.isfinite(alone[0]).all()
    assert_same([output[1:] for output in session.run(None, feed)], alone, rtol=0, atol=0)
