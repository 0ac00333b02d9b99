"""A few input values cannot demand unbounded memory or time."""

import numpy as np
import pytest

from tests.engine.support import assert_same, node_model, parse, run
from trunkline.errors import ResourceExhausted
from trunkline.ops import limits

VAST = 2**40
ONE = np.ones(1, np.float32)
COLUMN = np.zeros((2**17, 1), np.float32)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("Expand", [ONE, np.array([VAST])]),
        ("Expand", [ONE, np.array([VAST, VAST])]),
        ("Tile", [ONE, np.array([VAST])]),
        ("ConstantOfShape", [np.array([VAST])]),
        ("Range", [np.int64(0), np.int64(VAST), np.int64(1)]),
        ("Range", [np.float32(0), np.float32(1), np.float32(1e-12)]),
        ("Pad", [ONE, np.array([0, VAST])]),
        ("OneHot", [np.array([0]), np.int64(VAST), np.zeros(2, np.float32)]),
        ("Add", [COLUMN, COLUMN.T]),
        ("Gather", [COLUMN.T, np.zeros(2**17, np.int64)]),
        ("SplitToSequence", [np.zeros((VAST, 0), np.float32)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_vast_output_is_refused(op, inputs, constant):
    model, feed = node_model(op, inputs, constant=range(1, len(inputs)) if constant else (), symbolic=True)
    with pytest.raises(ResourceExhausted, match="TRUNKLINE_MAX_"):
        run(model, feed)


LOOP = """
g (int64 n, bool start, float[?] x) => (y, history) {
    y, history = Loop(n, %s, x) <body = b (int64 i, bool a, float[?] s) => (a2, s2, seen) {
        a2 = Identity(a) s2 = %s seen = Identity(x)
    }>
}"""


def run_loop(trips, condition="start", step="Neg(s)"):
    return run(parse(LOOP % (condition, step)), {"n": np.array(trips), "start": np.array(True), "x": ONE})


def test_a_loop_may_reach_the_iteration_limit_but_not_pass_it(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ITERATIONS", 10)
    assert_same(run_loop(10), [ONE, np.ones((10, 1), np.float32)])
    with pytest.raises(ResourceExhausted, match="TRUNKLINE_MAX_ITERATIONS"):
        run_loop(2**63 - 1)


def test_a_counted_loop_past_the_limit_is_refused_before_it_starts():
    with pytest.raises(ResourceExhausted, match=f"a trip count of {VAST}"):
        run_loop(VAST, condition='""')


@pytest.mark.parametrize("step", ["Neg(s)", "Concat<axis = 0>(s, s)"])
def test_what_a_loop_gathers_or_carries_is_bounded(monkeypatch, step):
    monkeypatch.setattr(limits, "MAX_TENSOR_BYTES", 400)
    with pytest.raises(ResourceExhausted, match="TRUNKLINE_MAX_TENSOR_BYTES"):
        run_loop(101 if step == "Neg(s)" else 20, step=step)
