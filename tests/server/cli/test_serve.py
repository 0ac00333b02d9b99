import json
import os
import signal
import socket
import subprocess
import sys

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families

from tests.server.repository.support import scaler, write
from tests.server.support import PATIENCE, wait_until

BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1] * 4}]}).encode()


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "models", {"a/1/model.onnx": scaler(2), "b.onnx": scaler(3)})


@pytest.fixture(scope="module")
def http():
    """Every request is a new connection, which any worker may take."""
    with httpx.Client(headers={"Connection": "close"}, timeout=PATIENCE, trust_env=False) as client:
        yield client


def infer(http, server, model):
    return http.post(f"{server.url}/v2/models/{model}/infer", content=BODY)


def factor(http, server, model):
    return infer(http, server, model).raise_for_status().json()["outputs"][0]["data"][0]


def metric(http, server, name):
    families = text_string_to_metric_families(http.get(f"http://{server.metrics}/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def wait_for_workers(server, count):
    def pids():
        started = [record["pid"] for record in server.log if record["message"] == "worker serving"]
        return started if len(started) >= count else None

    return wait_until(pids)


def failed_start(*arguments):
    command = [sys.executable, "-m", "trunkline_server.cli", "serve", "--http-port=0", "--grpc-port=0"]
    result = subprocess.run(
        [*command, "--metrics-port=0", *arguments], capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


def test_a_servers_life(serve, http, root):
    server = serve(root, "--repository-poll-secs=0.05", "--shutdown-delay-secs=2")
    host, port = server.http.split(":")
    assert host == "127.0.0.1"
    assert (factor(http, server, "a"), factor(http, server, "b")) == (2, 3)
    assert [output["name"] for output in infer(http, server, "a,b").json()["outputs"]] == ["a.y", "b.y"]
    write(root, {"a/2/model.onnx": scaler(4)})
    wait_until(lambda: factor(http, server, "a") == 4)

    def port_is_closed():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) != 0

    with socket.create_connection((host, port)) as begun:
        begun.sendall(b"POST /v2/models/b/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(BODY))
        server.process.terminate()
        server.wait_for_log("shutting down")
        assert http.get(f"{server.url}/v2/health/ready").status_code >= 400
        assert factor(http, server, "b") == 3
        wait_until(port_is_closed)
        begun.sendall(BODY)
        assert begun.recv(4096).startswith(b"HTTP/1.1 200")
    assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(("kind", "more"), [("grpc", []), ("http", ["--workers=2"])])
def test_a_port_in_use_is_named(root, kind, more):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in failed_start(root, f"--{kind}-port={port}", *more)


def test_exit_on_error(root):
    assert "failed to load: bad" in failed_start(write(root, {"bad.onnx": b"\xff"}), "--exit-on-error=true")


def test_workers_are_one_server(serve, http, root, tmp_path):
    write(root, {"wide.onnx": scaler(1, width=256)})
    flags = ["--workers=2", "--model-control-mode=explicit", "--load-model=a", "--load-model=wide"]
    server = serve(f"--model-store={root}", *flags, env={"TRUNKLINE_CACHE_DIR": str(tmp_path / "cache")})
    first, _ = wait_for_workers(server, 2)

    for call, status in (("b/load", 200), ("a/unload", 200), ("c/load", 404)):
        assert http.post(f"{server.url}/v2/repository/models/{call}").status_code == status
    assert [factor(http, server, "b") for _ in range(20)] == [3] * 20
    with triton.InferenceServerClient(server.grpc) as client:
        x = triton.InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.ones((1, 4), np.float32))
        assert client.infer("b", [x]).as_numpy("y")[0, 0] == 3
    assert metric(http, server, "nv_inference_request_success") == 21
    assert http.get(f"{server.url}/v2/models/b/stats").json()["model_stats"][0]["inference_count"] == 21

    os.kill(first, signal.SIGKILL)
    workers = [psutil.Process(pid) for pid in wait_for_workers(server, 3)[1:]]
    assert [factor(http, server, "b") for _ in range(20)] == [3] * 20
    assert {infer(http, server, "a").status_code for _ in range(20)} == {503}
    assert metric(http, server, "nv_inference_request_success") == 41
    assert metric(http, server, "trunkline_workers") == 2

    one, other = ({each.path for each in w.memory_maps() if "/cache/weights/" in each.path} for w in workers)
    assert one == other != set()

    assert server.stop() == 0
    assert not any(worker.is_running() for worker in workers)
