import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest
from matplotlib.image import imread

from tests.server.support import ServerProcess, save_model
from tests.tools import models
from tests.tools.support import command, refusal, report

FUSSY = "g (float[n] x) => (float[2, 3] y) <int64[2] shape = {2, 3}> { y = Reshape(x, shape) }"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A repository, and the server that stands for the one in use today."""
    repository = tmp_path_factory.mktemp("old")
    models.perceptron(repository / "dense/1/model.onnx")
    models.perceptron(repository / "other/1/model.onnx", seed=1)
    save_model(repository / "fussy.onnx", FUSSY)
    with ServerProcess(repository, "--threads", 1) as server:
        yield repository, server


@pytest.fixture
def repository(old, tmp_path):
    return shutil.copytree(old[0], tmp_path / "repository")


@pytest.fixture
def plain_server(old):
    """Speaks only JSON and knows no versions. It answers three requests, then in turn refuses and fails."""
    answered = []

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, document):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

        def do_GET(self):
            inputs = [{"name": "x", "datatype": "FP32", "shape": [-1, 16]}]
            known = "versions" not in self.path and self.headers["X-Key"] == "secret"
            self.reply(200 if known else 404, {"extensions": [], "inputs": inputs})

        def do_POST(self):
            (x,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
            feed = {"x": np.array(x["data"], np.float32).reshape(x["shape"])}
            answered.append(self.path)
            if len(answered) > 4:
                return self.reply(500 if len(answered) % 2 else 503, {"error": "worn out"})
            (y,) = models.in_onnxruntime(old[0] / "dense/1/model.onnx", feed)
            return self.reply(
                200, {"outputs": [{"name": "y", "datatype": "FP32", "shape": y.shape, "data": y.tolist()}]}
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def by_name(result):
    return {verdict["model"]: verdict for verdict in result["models"]}


def test_check_alone(repository):
    (repository / "dense/config.pbtxt").write_text("max_batch_size: 8 instance_group [{ count: 4 kind: KIND_CPU }]")
    verdicts = by_name(report("check", repository))
    assert verdicts["dense"]["batches"]
    assert any("instance_group" in note for note in verdicts["dense"]["notes"])
    assert not verdicts["fussy"]["batches"]
    assert "--requests" in verdicts["fussy"]["notes"][0]

    (repository / "other/1/model.onnx").write_bytes(b"half a fi")
    result = command("check", repository, status=1)
    assert "does not load" in result.stdout
    assert "1 of 3 did not pass: other" in result.stderr


def test_check_against_a_server(old, repository, tmp_path):
    against = ["--against", old[1].url, "--repeats", 2]
    assert "--requests" in by_name(report("check", repository, *against, status=1))["fussy"]["problems"][0]
    (tmp_path / "fussy.json").write_text("[1, 2, 3, 4, 5, 6]")
    against += "--requests", tmp_path
    result = report("check", repository, *against)
    assert result["passed"]
    assert all(v["errors"]["y"]["relative"] < 1e-6 < v["seconds_there"] for v in result["models"])

    models.perceptron(repository / "dense/1/model.onnx", seed=2)
    models.perceptron(repository / "other/1/model.onnx", classes=4)
    models.perceptron(repository / "new.onnx")
    problems = {name: v["problems"] for name, v in by_name(report("check", repository, *against, status=1)).items()}
    assert "output 'y' differs by" in problems["dense"][0]
    assert problems["other"] == ["output 'y' is float32[1, 4] here, but float32[1, 3] there"]
    assert "not compared" in problems["new"][0]
    assert problems["fussy"] == []


def test_check_against_a_server_without_extensions(repository, plain_server):
    flags = ["--against", plain_server, "--model", "dense", "--repeats", 1, "-H", "X-Key: secret"]
    assert "same answers" in command("check", repository, *flags).stdout


def test_check_refusals(repository, tmp_path):
    assert "no model 'typo'" in refusal("check", repository, "--model", "typo")
    assert "missing" in refusal("check", tmp_path / "missing")
    (tmp_path / "empty").mkdir()
    assert "found no model" in refusal("check", tmp_path / "empty")


def answers_of(server, model):
    return httpx.get(f"{server.url}/v2/models/{model}/stats").json()["model_stats"][0]["inference_stats"]["success"][
        "count"
    ]


def test_bench_in_a_closed_loop(old):
    server, before = old[1], answers_of(old[1], "dense")
    total = report("bench", server.http, "dense", "--clients", 3, "--seconds", 0.3, "--warmup", 0)["total"]
    assert total["sent"] == total["answered"] == answers_of(server, "dense") - before - 1 >= 3
    assert list(total["latency_seconds"].values()) == sorted(total["latency_seconds"].values())


def test_bench_in_an_open_loop_with_priorities(old, tmp_path):
    flags = ["--rate", 400, "--seconds", 0.5, "--warmup", 0, "--mix", "1=25%, 9=75%", "--plot", tmp_path / "load.png"]
    result = report("bench", old[1].url, "other", *flags)
    urgent, bulk = (result["by_priority"][priority]["sent"] for priority in "19")
    assert 160 < urgent + bulk == result["total"]["answered"] < 240
    assert 2 < bulk / urgent < 4.5
    metrics = httpx.get(f"http://{old[1].metrics}/metrics").text
    assert any('model="other"' in line and 'priority="9"' in line for line in metrics.splitlines())
    assert imread(tmp_path / "load.png").std() > 0


def test_bench_tells_refusals_from_failures(plain_server):
    flags = ["--rate", 100, "--seconds", 0.3, "--warmup", 0, "-H", "X-Key: secret"]
    result = command("bench", plain_server, "dense", *flags, "--json", status=1)
    total = json.loads(result.stdout)["total"]
    assert total["refused"] > 0 < total["failed"]
    assert total["answered"] <= 3
    assert "worn out" in result.stderr


def test_bench_refusals(old, tmp_path):
    url = old[1].url
    assert "unknown model" in refusal("bench", url, "typo")
    assert "--shape" in refusal("bench", url, "fussy")
    assert "p99" in command("bench", url, "fussy", "--shape", "x=6", "--seconds", 0.05, "--warmup", 0).stdout
    assert "not both" in refusal("bench", url, "dense", "--rate", 5, "--clients", 2)
    assert "at most" in refusal("bench", url, "dense", "--rate", 1e5, "--seconds", 600)
    assert "--mix" in refusal("bench", url, "dense", "--mix", "1=nan")
    assert "--plot" in refusal("bench", url, "dense", "--plot", tmp_path / "plot.txt")
    for seconds in ("inf", "nan", "-1"):
        assert "--seconds" in refusal("bench", url, "dense", "--seconds", seconds)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "no HTTP answer" in refusal("bench", f"127.0.0.1:{unused.getsockname()[1]}", "dense")
