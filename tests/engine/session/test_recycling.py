"""Large outputs use memory again, but only once nothing can see it."""

import numpy as np
import pytest

from tests.engine.graphs import Net, session_of
from trunkline.providers import recycling
from trunkline.providers.cpu import pool


@pytest.fixture
def negate():
    recycling.release_all()
    net = Net()
    session = session_of(net.model(net.Neg(net.input("x", ["n"]))))
    return lambda fill, length=300_000: session.run(None, {"x": np.full(length, fill, np.float32)})[0]


@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[5:][::2], memoryview, lambda y: y.base])
def test_any_view_keeps_an_output_from_being_overwritten(negate, part):
    held = part(negate(1))
    for fill in range(2, 5):
        assert (negate(fill) == -fill).all()
    assert (np.asarray(held) == -1).all()


def test_a_dropped_output_serves_the_next_of_about_its_size(negate):
    negate(1)
    (address,) = recycling._spare
    assert negate(2, 300_100).ctypes.data == address


def test_spare_memory_is_bounded(negate, monkeypatch):
    monkeypatch.setattr(recycling, "_MOST_SPARE_BYTES", 3 << 20)
    outputs = [negate(1, length) for length in (*[300_000] * 9, 1_000_000)]
    outputs.clear()
    assert 0 < sum(map(len, recycling._spare.values())) <= 3 << 20


def test_a_shape_that_grows_with_each_run_seldom_needs_a_new_arena(monkeypatch):
    net = Net()
    x = net.Exp(net.input("x", ["n", 64]))
    session, made, allocate = session_of(net.model(net.MatMul(net.Transpose(x), x))), [], pool.allocate
    pool.POOL.release_idle_memory()
    monkeypatch.setattr(pool, "allocate", lambda *args: made.append(args) or allocate(*args))
    for rows in range(1000, 1050):
        session.run(None, {"x": np.zeros((rows, 64), np.float32)})
    assert 0 < len(made) < 5
