"""Limits and faults as a caller of a real server meets them. After each, the server still answers."""

import contextlib
import gzip
import resource
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.production.support import NUMBERS, body, first_value, ones, refusal
from tests.server.repository.support import write
from tests.server.scheduler.test_served import COUNTER
from tests.server.support import PATIENCE, ServerProcess, save_model, wait_until
from trunkline.ops import limits
from trunkline_server import settings
from trunkline_server.repository import memory

GREEDY = {
    "expand": "<float one = {1}> { y = Expand(one, x) }",
    "fill": "{ y = ConstantOfShape(x) }",
    "range": "<float a = {0}, float b = {1}> { n = Squeeze(x) f = Cast<to = 1>(n) y = Range(a, f, b) }",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("models"), NUMBERS)
    save_model(root / "counter.onnx", COUNTER)
    for name, graph in GREEDY.items():
        save_model(root / f"{name}.onnx", f"g (int64[1] x) => (float[?] y) {graph}")
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = ["--max-body-bytes=1MiB", "--max-queued-bytes=1MiB"]
    with ServerProcess(root, *flags, env={"TRUNKLINE_MAX_ITERATIONS": "1000"}) as server:
        yield server


def number(value):
    return {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [value]}]}


def infer(web, server, model, **options):
    return web.post(f"{server.url}/v2/models/{model}/infer", **options)


def assert_serves(web, server):
    assert first_value(infer(web, server, "double", json=body())) == 2


@pytest.mark.parametrize("model", [*GREEDY, "counter"])
def test_one_number_cannot_demand_vast_memory_or_time(server, web, model):
    assert infer(web, server, model, json=number(3)).status_code == 200
    assert "TRUNKLINE_MAX_" in refusal(infer(web, server, model, json=number(2**40)), 413)
    assert_serves(web, server)


def test_bodies_past_a_limit(server, web, root):
    bomb = {"content": gzip.compress(bytes(50 << 20), 1), "headers": {"content-encoding": "gzip"}}
    high_rank = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1] * 33, "data": [1]}]}
    for request, status, cause in [
        ({"content": bytes(2 << 20)}, 413, "--max-body-bytes"),
        (bomb, 413, "once decompressed"),
        ({"content": b"[" * 20_000}, 400, "JSON"),
        ({"json": high_rank}, 400, "32"),
    ]:
        error = refusal(infer(web, server, "double", **request), status)
        assert cause in error and str(root) not in error and "Traceback" not in error
    vast = triton.InferInput("x", [1 << 20, 4], "FP32").set_data_from_numpy(np.zeros((1 << 20, 4), np.float32))
    with triton.InferenceServerClient(server.grpc) as client:
        for compression in (None, "gzip"):
            with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
                client.infer("double", [vast], compression_algorithm=compression)
    assert_serves(web, server)


def test_stalled_uploads_share_one_budget_and_give_it_back(server, web):
    padded = {"json": body() | {"padding": "x" * 900_000}}
    with socket.create_connection(server.http.split(":"), PATIENCE) as stalled:
        stalled.sendall(b"POST /v2/models/double/infer HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n" + bytes(999_999))
        # Whichever of the two comes second is refused.
        stalled.setblocking(False)

        def one_is_refused():
            with contextlib.suppress(BlockingIOError):
                return stalled.recv(12) == b"HTTP/1.1 503"
            return infer(web, server, "double", **padded).status_code == 503

        wait_until(one_is_refused)
        assert_serves(web, server)
    wait_until(lambda: infer(web, server, "double", **padded).status_code == 200)


def test_an_old_grpc_connection_is_retired_without_a_lost_call(serve, models):
    server = serve(models, "--grpc-max-connection-age-secs=1")
    port, seen = int(server.grpc.rpartition(":")[2]), set()
    with triton.InferenceServerClient(server.grpc) as client:

        def has_moved_twice():
            assert client.infer("double", ones()).as_numpy("y")[0, 0] == 2
            seen.update(each.laddr for each in psutil.Process().net_connections() if each.raddr[1:] == (port,))
            return len(seen) > 2

        wait_until(has_moved_twice)


def test_a_silent_grpc_client_is_dropped(serve, models):
    server = serve(models, "--grpc-keepalive-secs=0.2", "--grpc-keepalive-timeout-secs=0.2")
    with socket.create_connection(server.grpc.split(":"), PATIENCE / 4) as silent:
        settings_and_ack = b"\0\0\0\4\0\0\0\0\0" + b"\0\0\0\4\1\0\0\0\0"
        silent.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings_and_ack)
        heard = silent.makefile("rb").read()
    assert b"\0\0\x08\x06\0\0\0\0\0" in heard  # a ping


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_failed_allocation_fails_only_its_request(server, web):
    pid, before = server.process.pid, resource.prlimit(server.process.pid, resource.RLIMIT_AS)
    resource.prlimit(pid, resource.RLIMIT_AS, (psutil.Process(pid).memory_info().vms + (200 << 20), before[1]))
    try:
        replies = [infer(web, server, model, json=number(100 << 20)) for model in GREEDY]
    finally:
        resource.prlimit(pid, resource.RLIMIT_AS, before)
    assert all("memory" in refusal(reply, 503) for reply in replies)
    assert first_value(infer(web, server, "expand", json=number(2))) == 1


@pytest.mark.parametrize("fault", ["Not a directory", "File too large"])
def test_an_unusable_cache_folder_only_slows_loading(serve, models, web, tmp_path, fault):
    """A limit on the size of files stands in for a full disk."""
    cache = tmp_path / "cache"
    if fault == "Not a directory":
        cache.touch()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    limiter = tmp_path / "sitecustomize.py"
    limiter.write_text(f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (64, {before[1]}))")
    environment = {"TRUNKLINE_CACHE_DIR": str(cache), "PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    server = serve(models, env=environment)
    assert fault in server.wait_for_log("cannot use the cache folder")["message"]
    assert_serves(web, server)
    assert [file for file in cache.rglob("*") if file.is_file()] == []


HOLD = """
import os, time, trunkline

@trunkline.custom_operator("production.test", "Hold")
def hold(x, *, latch):
    while os.path.exists(latch):
        time.sleep(0.01)
    return x
"""


def test_liveness_answers_while_loading_and_overloaded_and_fails_while_a_run_hangs(serve, web, tmp_path):
    (latch := tmp_path / "latch").touch()
    config = f"""
        operator = {{ domain = "production.test", name = "Hold", attributes = {{ latch = "{latch}" }} }}
        inputs.x = {{ datatype = "FP32", shape = [-1, 4] }}
        outputs.y = {{ datatype = "FP32", shape = [-1, 4] }}
        queue.max_size = 2"""
    write(tmp_path, {"holding.py": HOLD, "models/held/model.toml": config})
    flags = ["--operator-modules=holding", "--hang-secs=3", "--threads=1"]
    server = serve(tmp_path / "models", *flags, env={"PYTHONPATH": str(tmp_path)}, wait_ready=False)

    def passes(probe):
        return web.get(f"{server.url}/v2/health/{probe}").is_success

    wait_until(lambda: "LOADING" in web.post(f"{server.url}/v2/repository/index").text)
    assert (passes("live"), passes("ready")) == (True, False)
    latch.unlink()
    wait_until(lambda: passes("ready"))

    latch.touch()
    with ThreadPoolExecutor(8) as callers:
        try:
            replies = [callers.submit(infer, web, server, "held", json=body()) for _ in range(8)]
            assert "retry-after" in next(as_completed(replies)).result().headers
            assert passes("live")
            wait_until(lambda: not passes("live"))
            assert "trunkline_hung 1.0" in web.get(f"http://{server.metrics}/metrics").text
        finally:
            latch.unlink()
    assert {reply.result().status_code for reply in replies} == {200, 503}
    assert passes("live")


def test_memory_budgets_follow_the_containers_limit(monkeypatch):
    for module in (settings, memory):
        monkeypatch.setattr(module, "memory_limit", lambda: 1000)
    monkeypatch.setattr(limits, "MAX_TENSOR_BYTES", 2**32)
    memory.fit_tensor_limit()
    budgets = memory.default_budget(), limits.MAX_TENSOR_BYTES, settings.ServerSettings().max_queued_bytes
    assert budgets == (700, 200, 100)


def test_no_reply_holds_anything_of_an_earlier_request(serve, tmp_path):
    """Padding, and the ends of rows that fill no whole vector, are where a reused buffer would show through."""
    graph = """g (float[N, L] x) => (float[N, M] y, float[N, N] z) <int64[4] pads = {0, 3, 0, 5}> {
        padded = Pad(x, pads) y = Relu(padded) t = Transpose(y) z = MatMul(y, t)
    }"""
    server, rng = serve(save_model(tmp_path / "m.onnx", graph)), np.random.default_rng(0)
    with triton.InferenceServerClient(server.grpc) as client:

        def ask(x):
            return client.infer("m", [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)])

        for shape in rng.integers(1, 40, (40, 2)):
            ask(np.full((48, 48), np.nan, np.float32))
            reply = ask(x := rng.integers(0, 9, shape).astype(np.float32))
            np.testing.assert_array_equal(reply.as_numpy("y"), np.pad(x, ((0, 0), (3, 5))))
            np.testing.assert_array_equal(reply.as_numpy("z"), x @ x.T)
