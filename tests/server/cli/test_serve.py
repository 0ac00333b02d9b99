import json
import os
import signal
import socket
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families

from tests.server.cli.launch import eventually
from tests.server.repository.support import scaler, write


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "models", {"a/1/model.onnx": scaler(2), "b.onnx": scaler(3)})


def metric(server, name):
    families = text_string_to_metric_families(server.client.get(server.address("metrics")).text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def test_a_servers_life(launch, root):
    server = launch(root, "--repository-poll-secs=0.05", "--shutdown-delay-secs=2")
    server.wait_for("ready")
    assert server.address("http").startswith("http://127.0.0.1:")
    assert (server.factor("a"), server.factor("b")) == (2, 3)
    assert [output["name"] for output in server.infer("a,b").json()["outputs"]] == ["a.y", "b.y"]
    write(root, {"a/2/model.onnx": scaler(4)})
    eventually(lambda: server.factor("a") == 4)

    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1] * 4}]}).encode()
    address = urlsplit(server.address("http"))
    with socket.create_connection((address.hostname, address.port)) as begun:
        begun.sendall(b"POST /v2/models/b/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body))
        server.process.terminate()
        server.wait_for("shutting down")
        assert server.get("/v2/health/ready").status_code >= 400
        assert server.factor("b") == 3

        def port_is_closed():
            with socket.socket() as probe:
                return probe.connect_ex((address.hostname, address.port)) != 0

        eventually(port_is_closed)
        begun.sendall(body)
        assert begun.recv(4096).startswith(b"HTTP/1.1 200")
    assert server.process.wait(60) == 0


@pytest.mark.parametrize(("kind", "more"), [("grpc", []), ("http", ["--workers=2"])])
def test_a_port_in_use_is_named(launch, root, kind, more):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        server = launch(root, f"--{kind}-port={port}", *more)
        assert server.process.wait(60) == 1
    assert server.records(f"127.0.0.1:{port}: Address already in use")
    assert "Traceback" not in server.log.read_text()


def test_exit_on_error(launch, root):
    server = launch(write(root, {"bad.onnx": b"\xff"}), "--exit-on-error=true")
    assert server.process.wait(60) == 1
    assert server.records("failed to load: bad")


def test_workers_are_one_server(launch, root):
    server = launch(f"--model-store={root}", "--workers=2", "--model-control-mode=explicit", "--load-model=a")
    first, _ = (record["pid"] for record in server.wait_for("worker serving", 2))

    assert server.post("/v2/repository/models/b/load").status_code == 200
    assert server.post("/v2/repository/models/a/unload").status_code == 200
    assert server.post("/v2/repository/models/c/load").status_code == 404
    assert [server.factor("b") for _ in range(20)] == [3] * 20
    with triton.InferenceServerClient(server.address("grpc")) as client:
        x = triton.InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.ones((1, 4), np.float32))
        assert client.infer("b", [x]).as_numpy("y")[0, 0] == 3
    assert metric(server, "nv_inference_request_success") == 21
    assert server.get("/v2/models/b/stats").json()["model_stats"][0]["inference_count"] == 21

    os.kill(first, signal.SIGKILL)
    workers = [psutil.Process(record["pid"]) for record in server.wait_for("worker serving", 3)[1:]]
    assert [server.factor("b") for _ in range(20)] == [3] * 20
    assert {server.infer("a").status_code for _ in range(20)} == {503}
    assert (metric(server, "nv_inference_request_success"), metric(server, "trunkline_workers")) == (41, 2)

    server.process.terminate()
    assert server.process.wait(60) == 0
    assert not any(worker.is_running() for worker in workers)
