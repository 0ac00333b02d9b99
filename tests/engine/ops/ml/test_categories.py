import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.engine.ops.ml.support import ML, assert_matches_peer, load, one_node, run, strings
from tests.engine.support import make_model
from trunkline.errors import InvalidArgument

LETTERS = list("abcdé")
TABLE = strings([*LETTERS, "?"])[np.random.default_rng(0).integers(6, size=(9, 4))]


def encoded(prepare, constants, columns):
    """Each of `columns` goes through an encoder of its own. The inputs are `x` [N, 3] and `z` [N, 1]."""
    encoders = [
        helper.make_node(
            "LabelEncoder", [name], [f"y{i}"], domain=ML, keys_strings=LETTERS[i:], values_int64s=range(5 - i)
        )
        for i, name in enumerate(columns)
    ]
    inputs = [helper.make_tensor_value_info(name, TensorProto.STRING, ["n", n]) for name, n in (("x", 3), ("z", 1))]
    return make_model([*prepare, *encoders], inputs, [node.output[0] for node in encoders], constants)


def python_steps(session):
    (plan,) = session._default.program.plans()
    return [step.nodes[0].op for step in plan.steps if step.provider == "NumPy"]


def test_string_columns_are_looked_up_in_one_step():
    prepare = [
        helper.make_node("Concat", ["z", "x"], ["both"], axis=1),
        helper.make_node("ArrayFeatureExtractor", ["both", "picks"], ["picked"], domain=ML),
        helper.make_node("Gather", ["picked", "zero"], ["a"], axis=1),
        helper.make_node("Gather", ["picked", "last"], ["b"], axis=1),
        helper.make_node("Gather", ["x", "last"], ["c"], axis=1),
    ]
    model = encoded(prepare, {"picks": [2, 3, 0], "zero": 0, "last": [-1]}, ["a", "b", "c", "z"])
    assert_matches_peer(model, TABLE[:, :3], TABLE[:, 3:])
    run(session := load(model), TABLE[:, :3], TABLE[:, 3:])
    assert python_steps(session) == ["FindInColumns"]
    assert session.batching().rows_independent
    assert [y.shape for y in run(session, TABLE[:0, :3], TABLE[:0, 3:])] == [(0,), (0, 1), (0, 1), (0, 1)]


def test_what_is_not_a_plain_column_is_looked_up_alone():
    prepare = [
        helper.make_node("Slice", ["z", "minus", "least", "zero", "minus"], ["reversed"]),
        helper.make_node("StringConcat", ["z", "empty"], ["computed"]),
        helper.make_node("Reshape", ["x", "minus"], ["flat"]),
    ]
    constants = {"minus": [-1], "least": [-(2**62)], "zero": [0], "empty": strings("")}
    assert_matches_peer(encoded(prepare, constants, ["reversed", "computed", "flat", "x"]), TABLE[:, :3], TABLE[:, 3:])


@pytest.mark.parametrize("generated_kernels", [False, True])
@pytest.mark.parametrize("unknown", [0, -7, 2**62])
def test_an_unknown_number_is_named(generated_kernels, unknown):
    x = np.array([[3], [unknown]])
    with pytest.raises(InvalidArgument, match=f": {unknown} is not a known category"):
        run(load(one_node("OneHotEncoder", [x], cats_int64s=[1, 3], zeros=0), generated_kernels), x)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 9, 100])
def test_numeric_search_at_every_position(count):
    keys = np.random.default_rng(count).permutation(count) * 2
    x = np.arange(-2, 2 * count + 2)
    assert_matches_peer(one_node("LabelEncoder", [x], keys_int64s=keys.tolist(), values_int64s=range(count)), x)


def test_objects_that_are_not_strings_are_read_as_their_text_on_every_run():
    x = strings([1, None, np.nan, "a", 2.5])
    model = one_node("LabelEncoder", [x], keys_strings=["1", "None", "nan", "a", "2.5"], values_int64s=range(5))
    assert_matches_peer(model, x)
    session = load(model)
    assert run(session, strings([b"a"] * 5))[0].tolist() == [3] * 5
    assert run(session, x)[0].tolist() == [0, 1, 2, 3, 4]
