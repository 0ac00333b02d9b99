import numpy as np
import pytest

from tests.engine.graphs import Net, launches_of, session_of
from tests.engine.support import assert_same
from trunkline.errors import InvalidArgument
from trunkline.providers.cpu.jit import current_target


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
@pytest.mark.parametrize(
    ("op", "shape"), [("GatherElements", ["n", 3]), ("GatherND", ["n", 2]), ("GatherND", ["n", 1])]
)
@pytest.mark.parametrize("row", [0, 76])
def test_an_index_out_of_range_is_named(op, shape, index, row):
    net = Net()
    session = session_of(net.model(getattr(net, op)(net.random(5, 3), net.input("i", shape, np.int64))))
    assert launches_of(session)
    indices = np.zeros((77, shape[1]), np.int64)
    indices[row, 0] = index
    with pytest.raises(InvalidArgument, match=f"index {index} is outside the range"):
        session.run(None, {"i": indices})


def test_float16_is_computed_in_float32_and_rounded_where_it_is_cast(each_target):
    net = Net()
    weights, x = net.random(40, 24).astype(np.float16), net.random(9, 40)
    product = net.MatMul(net.Cast(net.input("x", ["n", 40]), to=10), weights)
    session = session_of(net.model(net.Softmax(net.Add(product, net.input("y", ["n", 24], np.float16)))))
    y = net.random(9, 24).astype(np.float16)
    scores = np.exp(x.astype(np.float16).astype(np.float64) @ weights + y)
    expected = (scores / scores.sum(-1, keepdims=True)).astype(np.float16)
    if not current_target().converts_halves:
        pytest.skip("NumPy runs float16 on this target, rounding after each operator")
    assert launches_of(session)
    assert_same(session.run(None, {"x": x, "y": y})[0], expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("narrow", [lambda net, x: net.Cast(x, to=10), lambda net, x: net.CastLike(x, np.float16(0))])
def test_a_round_trip_through_float16_rounds(narrow):
    net = Net()
    x = net.random(50, scale=4e4)
    session = session_of(net.model(net.Cast(narrow(net, net.input("x", ["n"])), to=1)))
    with np.errstate(over="ignore"):
        assert_same(session.run(None, {"x": x})[0], x.astype(np.float16).astype(np.float32), rtol=0, atol=0)
