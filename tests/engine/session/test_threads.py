"""Sessions under threads and forks, and the per-thread state that their options set."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trunkline as rt
from tests.engine.session.support import normal, session
from tests.engine.support import assert_same
from trunkline.providers.cpu.dispatch import WORKER_WORDS, Board, Worker
from trunkline.providers.cpu.pool import POOL

LAYERS = "g (float[n, 96] x) => (y) { h = MatMul(x, w)\n r = Relu(h)\n y = MatMul(r, w) }"
W = normal(0, 96, 96) / 8
DENORMAL = np.float32(1e-40)


def layers(entries=None):
    return session(LAYERS, {"w": W}, entries, intra_op_num_threads=3)


def check(loaded, rows, name="y"):
    x = normal(rows, rows, 96)
    hidden = np.maximum(np.einsum("ij,jk", x, W), 0)
    assert_same(loaded.run([name], {"x": x}), [hidden if name == "r" else np.einsum("ij,jk", hidden, W)], atol=1e-4)


def test_many_threads_run_one_session_with_new_shapes_and_outputs():
    loaded = layers()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda index: check(loaded, index * 7 % 400, "yr"[index % 2]), range(300)))


def test_a_paused_run_waits_and_then_gives_the_right_answer():
    loaded, options, feed = layers(), rt.RunOptions(), {"x": normal(1, 900, 96)}
    options.pause()
    with ThreadPoolExecutor(1) as thread:
        paused = thread.submit(loaded.run, None, feed, options)
        expected = loaded.run(None, feed)
        was_waiting = not paused.done()
        options.resume()
        assert was_waiting
        assert_same(paused.result(), expected, rtol=0, atol=0)


def passes_in_child(action):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_sessions_survive_a_fork_in_the_middle_of_other_threads_work():
    shared, stop = [layers()], threading.Event()

    def keep_busy():
        while not stop.is_set():
            shared[0] = layers()
            check(shared[0], 500, "r")

    def in_child():
        check(shared[0], 500, "r")
        check(layers(), 600)
        assert POOL.workers == 2
        done = threading.Event()
        shared[0].run_async(None, {"x": normal(0, 1, 96)}, lambda *_: done.set(), None)
        done.wait()

    shared[0].run_async(None, {"x": normal(0, 1, 96)}, lambda *_: None, None)
    with ThreadPoolExecutor(2) as threads:
        busy = [threads.submit(keep_busy) for _ in range(2)]
        try:
            assert all(passes_in_child(in_child) for _ in range(12))
        finally:
            stop.set()
    assert [thread.result() for thread in busy] == [None, None]


@pytest.mark.parametrize("generated", ["0", "1"])
def test_denormals_are_flushed_on_every_thread_and_only_for_the_run(generated):
    feed = {"x": np.full(2_000_000, DENORMAL)}
    flushing, exact = (
        session(
            "g (float[n] x) => (y) { y = Add(x, x) }",
            entries={"session.set_denormal_as_zero": setting, "trunkline.generated_kernels": generated},
            intra_op_num_threads=4,
        )
        for setting in "10"
    )
    for _ in range(5):
        assert not flushing.run(None, feed)[0].view(np.int32).any()
        assert exact.run(None, feed)[0].view(np.int32).all()
    terminated = rt.RunOptions()
    terminated.terminate = True
    with pytest.raises(rt.errors.Terminated):
        flushing.run(None, feed, terminated)
    assert (DENORMAL + DENORMAL).view(np.int32)


@pytest.mark.parametrize(
    ("entries", "spins"),
    [
        ({"session.intra_op.spin_duration_us": "1000"}, True),
        ({"session.intra_op.spin_duration_us": "0"}, False),
        ({"session.intra_op.allow_spinning": "0", "session.intra_op.spin_duration_us": "1000"}, False),
        ({"session.force_spinning_stop": "1"}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_spinning_options_reach_the_workers_which_then_sleep(entries, spins):
    loaded = layers(entries)

    def with_a_pool_of_its_own():
        check(loaded, 900)
        workers = POOL._board[Board.FIRST_WORKER :][: POOL.workers * WORKER_WORDS].reshape(2, WORKER_WORDS)
        assert (workers[:, Worker.SPINS] > 0).tolist() == [spins, spins]
        while not workers[:, Worker.ASLEEP].all():
            time.sleep(0.005)
        check(loaded, 900)

    assert passes_in_child(with_a_pool_of_its_own)
