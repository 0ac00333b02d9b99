"""A malformed node is the file's fault, and a mistake in a rule is the engine's."""

import numpy as np
import onnx
import pytest

from tests.engine.support import node_model, run
from trunkline.errors import Fail, InvalidGraph
from trunkline.passes import pipeline

X = np.ones((1, 1, 4), np.float32)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("MaxPool", [X], {"kernel_shape": [2], "strides": "x"}, "attribute 'strides' as ints"),
        ("Transpose", [X], {"perm": 1}, "attribute 'perm' as ints"),
        ("LeakyRelu", [X], {"beta": 1.0}, "beta"),
        ("Clip", [None, X], {}, "input .* is missing"),
        ("Pack", [X.astype(np.uint8)], {"bits": 9, "opset": onnx.defs.onnx_opset_version()}, "bits must be"),
    ],
)
def test_the_flaw_is_named(op, inputs, attrs, message):
    with pytest.raises(InvalidGraph, match=message):
        run(*node_model(op, inputs, **attrs))


def test_a_bug_in_a_rule_is_not_taken_for_a_failed_guess_or_for_bad_input(monkeypatch):
    monkeypatch.setitem(pipeline._SIMPLIFY, "Neg", [lambda g, node: node.no_such_field])
    with pytest.raises(Fail, match="internal error at Neg node: AttributeError"):
        run(*node_model("Neg", [X]))
