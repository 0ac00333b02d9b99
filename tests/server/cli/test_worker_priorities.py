"""Priorities under --workers, with every worker's only thread held by a run that never ends by itself."""

import contextlib
import http.client
import json

from tests.server.scheduler.test_served import COUNTER, ENDLESS, metric
from tests.server.support import PATIENCE, save_model, wait_until


def send(stack, server, number, priority):
    """On a new connection, which any worker may take."""
    connection = stack.enter_context(contextlib.closing(http.client.HTTPConnection(server.http, timeout=PATIENCE)))
    tensor = {"name": "x", "datatype": "INT64", "shape": [1], "data": [number]}
    body = json.dumps({"inputs": [tensor], "parameters": {"priority": priority}})
    connection.request("POST", "/v2/models/counter/infer", body)
    return connection


def test_an_urgent_request_interrupts_bulk_work_in_whichever_worker_it_reaches(serve, tmp_path):
    save_model(tmp_path / "counter.onnx", COUNTER)
    server = serve(tmp_path, "--workers=2", "--threads=2", "--guaranteed-share=0")

    def bulk(name):
        return metric(server, name, model="counter", priority="9")

    with contextlib.ExitStack() as stack:
        # All of them reach one worker once in 2**31 runs.
        for _ in range(32):
            send(stack, server, ENDLESS, priority=9)
        wait_until(lambda: bulk("trunkline_queued_requests") == 30, "each worker to run one and queue the rest")
        for number in range(1, 9):
            reply = json.load(send(stack, server, number, priority=1).getresponse())
            assert reply["outputs"][0]["data"] == [2 * number]
        assert bulk("trunkline_preemptions_total") == 8
    wait_until(lambda: metric(server, "nv_inference_request_failure", model="counter", reason="CANCELED") == 32)
