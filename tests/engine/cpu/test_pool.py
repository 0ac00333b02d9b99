import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trunkline
from tests.engine.graphs import Net, session_of
from tests.engine.support import assert_same
from trunkline.errors import Terminated
from trunkline.providers import Signal
from trunkline.providers.cpu import pool
from trunkline.providers.cpu.cores import quota_cores
from trunkline.providers.cpu.dispatch import MOST_JOBS


def deep_model(layers=8):
    net = Net()
    x = net.input("x", ["n", 128])
    for _ in range(layers):
        x = net.Tanh(net.MatMul(x, net.random(128, 128, scale=0.1)))
    return net, net.model(x)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_run_interrupted_again_and_again_goes_on_where_it_stopped(threads, monkeypatch):
    net, model = deep_model()
    session, feed = session_of(model, threads=threads), {"x": net.random(4000, 128)}
    expected, options, stops, done = session.run(None, feed), trunkline.RunOptions(), [], threading.Event()
    monkeypatch.setattr(Signal, "obey", lambda self: stops.append(options.resume()))

    def pester():
        while not done.wait(0.0002):
            options.pause()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(pester)
        try:
            while len(stops) < 50:
                assert_same(session.run(None, feed, options), expected, rtol=0, atol=0)
        finally:
            done.set()


def test_paused_runs_block_nobody_even_when_they_outnumber_the_jobs():
    net, model = deep_model(2)
    session, feeds = session_of(model), [{"x": net.random(200, 128)} for _ in range(MOST_JOBS + 3)]
    options = trunkline.RunOptions()
    options.pause()
    with ThreadPoolExecutor(len(feeds)) as executor:
        paused = [executor.submit(session.run, None, feed, options) for feed in feeds]
        try:
            expected = [session.run(None, feed) for feed in feeds]
            assert not [future.result() for future in paused if future.done()]
        finally:
            options.resume()
        assert_same([future.result() for future in paused], expected, rtol=0, atol=0)
    # The burst leaves a few arenas, and later runs keep theirs.
    session.run(None, feeds[0])
    assert len(pool.POOL.idle) < MOST_JOBS and pool.POOL.idle[-1].capacity > 0


def test_a_terminated_run_leaves_its_workspace_fit_for_the_next():
    net, model = deep_model()
    session, feed = session_of(model), {"x": net.random(4000, 128)}
    expected, options = session.run(None, feed), trunkline.RunOptions()
    threading.Timer(0.003, setattr, (options, "terminate", True)).start()
    with pytest.raises(Terminated):
        while True:
            session.run(None, feed, options)
    assert_same(session.run(None, feed), expected, rtol=0, atol=0)


def test_runs_with_different_thread_counts_share_the_pool():
    net, model = deep_model(3)
    sessions = [session_of(model, threads=threads) for threads in (1, 2, 4)]
    feeds = [{"x": net.random(rows, 128)} for rows in net.rng.integers(1, 600, 120)]
    expected = [sessions[0].run(None, feed) for feed in feeds]
    with ThreadPoolExecutor(6) as executor:
        actual = executor.map(lambda index: sessions[index % 3].run(None, feeds[index]), range(len(feeds)))
        assert_same(list(actual), expected, rtol=0, atol=0)


def test_the_memory_of_a_huge_run_is_given_back():
    net = Net()
    wide = net.MatMul(net.input("x", ["n", 1]), net.random(1, 1024))
    session_of(net.model(net.MatMul(wide, net.random(1024, 1)))).run(None, {"x": np.ones((20_000, 1), np.float32)})
    assert all(workspace.capacity < 20_000 * 1024 * 4 for workspace in pool.POOL.idle)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({}, None),
    ],
)
def test_a_container_quota_is_read(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert quota_cores(tmp_path) == cores
