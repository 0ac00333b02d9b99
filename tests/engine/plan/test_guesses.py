import numpy as np
import pytest

from tests.engine.graphs import Net, assert_compiles_right, plans_of, session_of
from tests.engine.passes.encoders import POSITIONS, Encoder
from tests.engine.support import assert_matches_onnxruntime, assert_same, parse
from trunkline.errors import InvalidArgument
from trunkline.providers.cpu.jit import compiler


def test_a_new_shape_needs_no_new_plan_and_no_compiler(monkeypatch):
    net = Encoder()
    session = session_of(net.model(net.token(0)))
    session.run(None, net.feeds()[0])
    monkeypatch.setattr(compiler, "_addresses", None)
    for batch, length in net.rng.integers(1, POSITIONS, (30, 2)):
        ones = np.ones((batch, length), np.int64)
        assert session.run(None, {"ids": ones, "mask": ones})[0].shape[0] == batch
    assert len(plans_of(session)) == 1


def test_sizes_that_share_a_name_may_still_differ():
    net = Net()
    model = net.model(net.Add(net.input("a", ["n", "n"]), net.input("b", ["n", "n"])))
    shapes = [((3, 3), (3, 3)), ((2, 5), (2, 5)), ((4, 1), (1, 6)), ((0, 2), (1, 2))]
    assert_compiles_right(model, *({"a": net.random(*a), "b": net.random(*b)} for a, b in shapes))


def test_an_input_longer_than_the_model_allows_is_an_error_and_does_no_harm():
    net = Encoder()
    session, feed = session_of(net.model(net.hidden)), net.feeds()[0]
    expected, ones = session.run(None, feed), np.ones((1, POSITIONS + 1), np.int64)
    with pytest.raises(InvalidArgument, match=f"Add node .* do not broadcast: {POSITIONS + 1} and {POSITIONS}"):
        session.run(None, {"ids": ones, "mask": ones})
    assert_same(session.run(None, feed), expected, rtol=0, atol=0)


def test_sizes_that_the_data_decides_may_be_anything():
    x = (net := Net()).input("x", ["n"])
    positive, large = (net.Compress(x, net.Greater(x, bound)) for bound in (0.0, 5.0))
    model = net.model(net.Mul(net.Exp(positive), large))
    assert_compiles_right(model, *({"x": np.float32(x)} for x in ([6, 7, -1], [1, 2, 6], [-1, -2], [])))
    assert_same(session_of(model).run(None, {"x": np.float32([1, 6])})[0], np.exp(np.float32([1, 6])) * 6)


def test_an_empty_selection_does_not_cost_a_plan_for_every_shape():
    x = (net := Net()).input("x", ["n", 3])
    scaled = net.Exp(x)
    chosen = net.Compress(scaled, net.Greater(net.ReduceMax(x, [1], keepdims=0), 9.0), axis=0)
    model = net.model(net.Concat(net.Neg(chosen), scaled, axis=0))
    session = assert_compiles_right(model, {"x": net.random(2, 3)})
    plans = plans_of(session)
    for rows in range(3, 9):
        x = net.random(rows, 3)
        assert_same(session.run(None, {"x": x})[0], np.exp(x), rtol=1e-6, atol=0)
    assert plans_of(session) == plans


def test_what_follows_a_value_of_unknown_rank_is_still_compiled():
    x = (net := Net()).input("x", ["a", "b", 4])
    model = net.model(net.Relu(net.MatMul(net.Squeeze(x, net.input("axes", ["k"], np.int64)), net.random(4, 3))))
    session = assert_compiles_right(model, *({"x": net.random(1, 1, 4), "axes": np.array(a)} for a in ([0], [0, 1])))
    launches = [launch for plan in plans_of(session) for step in plan.steps for launch in getattr(step, "launches", ())]
    assert [launch.nodes[0].op for launch in launches] == ["MatMul", "MatMul"]


def test_plans_are_bounded():
    net = Net()
    session = session_of(net.model(net.Neg(net.input("x", ["a", "b"]))))
    for size in range(60):
        assert session.run(None, {"x": net.random(0, size)})[0].shape == (0, size)
    assert len(plans_of(session)) <= 16


def test_outputs_are_the_callers_own():
    x = (net := Net()).input("x", ["n"])
    y = net.Neg(x)
    session = session_of(net.model(net.Identity(x), net.Identity(net.random(3)), y, net.Unsqueeze(y, [0])))
    feed = {"x": net.random(3)}
    first = session.run(None, feed)
    expected = [output.copy() for output in first]
    for position, output in enumerate(first):
        output[...] = 0
        assert_same(first[position + 1 :], expected[position + 1 :], rtol=0, atol=0)
    assert_same(session.run(None, feed), expected, rtol=0, atol=0)


_COUNTED = "g(float[n] x) => ({}) <int64 zero = {{0}}, int64 one = {{1}}> {{ at = NonZero(x) count = Size(at) {} }}"
_BRANCHES = "then_branch = t() => (float[n] a) { a = Neg(x) }, else_branch = e() => (float[n] b) { b = Exp(x) }"
_BRANCHING = _COUNTED.format("float[n] y", f"some = Greater(count, zero) y = If(some) <{_BRANCHES}>")
_SELECTIONS = [{"x": np.float32(x)} for x in ([1, 0, 2], [0, 0, 0], [0, 0, 3])]


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (_BRANCHING, _SELECTIONS),
        (_COUNTED.format("bool y", "y = Equal(count, zero)"), _SELECTIONS),
        (_COUNTED.format("bool y", "y = Cast<to = 9>(count)"), _SELECTIONS),
        (_COUNTED.format("int64 y", "y = Min(count, one)"), _SELECTIONS),
        (
            "g(float[n, m] x, int64[2] shape) => (float[?, ?] y) { wide = Expand(x, shape) y = Exp(wide) }",
            [{"x": np.ones((1, 3), np.float32), "shape": np.array(shape)} for shape in ([4, 1], [1, 3], [0, 1])],
        ),
        (
            """g(float[n] x, int64[1] end) => (int64[1] y) <int64[1] zero = {0}, int64[1] two = {2}>
            { some = Slice(x, zero, end) few = Slice(some, zero, two) y = Shape(few) }""",
            [{"x": np.ones(3, np.float32), "end": np.array([end])} for end in (3, 1, 0)],
        ),
    ],
    ids=["branch", "equal", "cast", "min", "expand", "slice"],
)
def test_a_guess_is_checked_even_if_it_leaves_its_size_unread(text, feeds):
    for feed in feeds:
        assert_matches_onnxruntime(parse(text), feed)


def test_rows_are_not_merged_on_a_guess_about_their_data():
    assert not session_of(parse(_BRANCHING)).batching().rows_independent


def test_sizes_too_long_to_write_down_are_left_to_the_run():
    net = Net()
    feed = {net.input(f"x{i}", [f"rows{i}", f"columns{i}"]): net.random(2, 3) for i in range(450)}
    for count in (390, 450):
        assert_matches_onnxruntime(
            net.model(net.Neg(net.Concat(*(net.Reshape(x, [-1]) for x in list(feed)[:count]), axis=0))), feed
        )


def test_a_size_that_can_only_be_zero_reaches_no_kernel():
    x = (net := Net()).input("x", ["n"])
    model = net.model(net.Neg(net.Range(net.Size(x), np.int64(1), np.int64(1))))
    for size in (1, 0, 2):
        assert_matches_onnxruntime(model, {"x": net.random(size)})
