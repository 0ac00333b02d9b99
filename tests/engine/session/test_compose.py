"""Ensembles: the members' own answers, with what they have in common computed once."""

import pytest

import trunkline as rt
from tests.engine.session.support import AFFINE, X, Y, normal, session
from tests.engine.support import assert_same
from trunkline.errors import InvalidArgument

FEED = {"x": normal(9, 5, 16)}


def member(names="abc", seeds=(0, 1, 2), alpha=0.1):
    """Three layers. `names` stands for what each exporter calls the tensors."""
    a, b, c = names
    text = f"""g (float[n, 16] x) => (y) {{
        {a}1 = MatMul(x, {a})
        {a}2 = LeakyRelu <alpha = {alpha}> ({a}1)
        {b}1 = MatMul({a}2, {b})
        y = MatMul({b}1, {c})
    }}"""
    return session(text, {name: normal(seed, 16, 16) for name, seed in zip(names, seeds)})


def side_by_side(*members):
    return rt.compose([rt.Step(each, outputs={"y": f"y{index}"}) for index, each in enumerate(members)])


def products(loaded):
    return sum(kernel.operators.count("MatMul") for kernel in loaded.profile(None, FEED))


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ({"names": "pqr"}, 3),
        ({"names": "pqr", "seeds": (0, 1, 7)}, 4),
        ({"seeds": (0, 7, 2)}, 5),
        ({"alpha": 0.1000001}, 5),
        ({"seeds": (7, 1, 2)}, 6),
    ],
)
def test_layers_run_once_up_to_the_first_difference(other, expected):
    members = member(), member(**other)
    ensemble = side_by_side(*members)
    assert_same(ensemble.run(None, FEED), [each.run(None, FEED)[0] for each in members], rtol=0, atol=0)
    assert products(ensemble) == expected
    assert ensemble.batching().rows_independent


def test_random_layers_are_never_merged():
    noise = session("g (float[n, 16] x) => (y) { y = RandomNormalLike(x) }")
    first, second = side_by_side(noise, noise).run(None, FEED)
    assert (first != second).any()


def test_a_chain_has_the_open_tensors_as_its_interface_and_composes_again():
    affine = session(AFFINE)
    chain = rt.compose(
        [rt.Step(affine, {"x": "in"}, {"y": "middle"}), rt.Step(affine, {"x": "middle"}, {"doubled": "out"})]
    )
    assert [(arg.name, arg.shape) for arg in (*chain.get_inputs(), *chain.get_outputs())] == [
        ("in", ["n", 3]),
        ("out", [None, 3]),
    ]
    assert_same(chain.run(["out", "middle"], {"in": X}), [2 * Y, Y])
    again = rt.compose([rt.Step(chain), rt.Step(affine, {"x": "out"})], outputs=["y"])
    assert_same(again.run(None, {"in": X}), [4 * Y])


def test_an_overridable_initializer_is_an_input_only_if_a_step_names_it():
    adding = session("g (float[3] x, float[3] w) => (y) { y = Add(x, w) }", {"w": X[1]})
    assert_same(rt.compose([rt.Step(adding)]).run(None, {"x": X[0]}), [X[0] + X[1]])
    assert_same(rt.compose([rt.Step(adding, {"w": "x"})]).run(None, {"x": X[0]}), [2 * X[0]])


def test_a_step_is_held_to_the_shape_that_it_declares():
    """Its Shape was folded to 3, so any other width would give a wrong answer and no error."""
    width = session("g (float[n, 3] x) => (y) { s = Shape <start = 1> (x)\n c = Cast <to = 1> (s)\n y = Mul(x, c) }")
    anything = session("g (float[n, m] v) => (x) { x = Neg(v) }")
    ensemble = rt.compose([rt.Step(anything), rt.Step(width)])
    assert_same(ensemble.run(None, {"v": X}), [-3 * X])
    with pytest.raises(InvalidArgument, match=r"takes shape \['n', 3\]"):
        ensemble.run(None, {"v": X[:, :2]})


@pytest.mark.parametrize(
    ("wirings", "outputs", "message"),
    [
        ([({"z": "x"}, None)], None, "no input 'z'"),
        ([({}, {"z": "z"})], None, "no output 'z'"),
        ([({}, None)], ["z"], "no step makes 'z'"),
        ([({}, None), ({"x": "v"}, None)], None, "'y' is made by two steps"),
        ([({"x": "late"}, {"y": "y"}), ({}, {"y": "late"})], None, "'late' is read before"),
        ([({}, {"total": "t"}), ({"x": "t"}, None)], None, "it has 1 dimensions"),
    ],
)
def test_steps_that_do_not_fit_are_explained(wirings, outputs, message):
    affine = session(AFFINE)
    with pytest.raises(InvalidArgument, match=message):
        rt.compose([rt.Step(affine, *wiring) for wiring in wirings], outputs)


def test_a_members_options_suit_an_ensemble_that_leaves_some_of_its_nodes_out():
    affine = session(AFFINE, entries={"trunkline.node_priorities": '{"sum": 1}'})
    part = rt.compose([rt.Step(affine, outputs={"y": "y"})], sess_options=affine.get_session_options())
    assert_same(part.run(None, {"x": X}), [Y])


def test_readers_of_one_input_must_agree():
    with pytest.raises(InvalidArgument, match="one step takes 'x'"):
        side_by_side(member(), session(AFFINE))


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["dynamo", "script"])
def test_an_exported_family_keeps_one_trunk(exporter):
    from benchmarks import models

    members = [rt.InferenceSession(models.path(f"family{index}-{exporter}")) for index in range(3)]
    ensemble = rt.compose([rt.Step(each, outputs={"logits": str(index)}) for index, each in enumerate(members)])
    feed = models.feed("minilm", 4, ragged=True)
    assert_same(ensemble.run(None, feed), [each.run(None, feed)[0] for each in members], atol=1e-5)
    assert len(ensemble.profile(None, feed)) == len(members[0].profile(None, feed)) + 2
