"""Scheduling as a stock client sees it: a real server and engine, beside a run that never ends by itself."""

import urllib.request

import numpy as np
import pytest
import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from tests.server.support import ServerProcess, save_model, wait_until

ENDLESS = 2**62
COUNTER = """counter (int64[1] x) => (int64[1] y) <bool go = {1}, int64[1] one = {1}> {
    n = Squeeze(x)
    y = Loop<body = step (int64 i, bool c, int64[1] sum) => (bool d, int64[1] next) {
        d = Identity(c)
        next = Add(sum, one)
    }>(n, go, x)
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_model(root / "counter.onnx", COUNTER)
    save_model(root / "double.onnx", "double (int64[N] x) => (int64[N] y) { y = Add(x, x) }")
    save_model(root / "total/1/model.onnx", "total (int64[N] x) => (int64[N] y) <int64 a = {0}> { y = CumSum(x, a) }")
    (root / "total/config.pbtxt").write_text("dynamic_batching {}")
    with ServerProcess(root, "--threads", 1, "--guaranteed-share", 0) as running:
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc) as connection:
        yield connection


def given(number):
    return [triton.InferInput("x", [1], "INT64").set_data_from_numpy(np.array([number]))]


def samples(server, name, **labels):
    with urllib.request.urlopen(f"http://{server.metrics}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return [s for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()]


def metric(server, name, **labels):
    return sum(sample.value for sample in samples(server, name, **labels))


def test_urgent_requests_interrupt_a_run_and_cancelling_it_ends_it(server, client):
    def batches():
        return metric(server, "trunkline_batch_rows_count", model="counter", priority="9")

    bulk = client.async_infer("counter", given(ENDLESS), lambda result, error: None, priority=9)
    wait_until(lambda: samples(server, "trunkline_queued_requests", model="counter", priority="9"))
    assert client.infer("double", given(21), priority=1).as_numpy("y").tolist() == [42]
    assert client.infer("counter", given(3), priority=1).as_numpy("y").tolist() == [6]
    assert (metric(server, "trunkline_preemptions_total", model="counter", priority="9"), batches()) == (2, 0)
    bulk.cancel()
    wait_until(batches, "the cancelled run to end")
    assert metric(server, "nv_inference_request_failure", model="counter", reason="CANCELED") == 1


def test_a_timeout_ends_a_running_request(server, client):
    with pytest.raises(InferenceServerException, match="Request timeout expired"):
        client.infer("counter", given(ENDLESS), priority=3, timeout=100_000)
    assert metric(server, "trunkline_missed_deadlines_total", model="counter", priority="3") == 1
    assert client.infer("counter", given(2), priority=4).as_numpy("y").tolist() == [4]


def test_the_server_says_why_a_model_is_not_batched(server):
    assert "CumSum" in server.wait_for_log("the configuration asks for batching")["message"]
    assert metric(server, "trunkline_model_batching_declined", model="total") == 1
    assert "CumSum" in samples(server, "trunkline_model_unbatched_info", model="total")[0].labels["reason"]
    assert metric(server, "trunkline_model_batched", model="double") == 1
