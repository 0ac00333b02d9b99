"""A caller that goes away takes its work with it, all the way down to the engine."""

import contextlib
import json
import re
import socket

import grpc
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.server.support import wait_until

TURNS = 900_000  # minutes of work


@contextlib.contextmanager
def over_http(server):
    body = json.dumps({"inputs": [{"name": "turns", "datatype": "INT64", "shape": [1], "data": [TURNS]}]})
    with socket.create_connection(server.http.split(":")) as caller:
        caller.sendall(f"POST /v2/models/spin/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        yield


@contextlib.contextmanager
def over_grpc(server, streamed=False):
    tensor = {"name": "turns", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [TURNS]}}
    request = service_pb2.ModelInferRequest(model_name="spin", inputs=[tensor])
    with grpc.insecure_channel(server.grpc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        call = stub.ModelStreamInfer(iter([request])) if streamed else stub.ModelInfer.future(request)
        yield
        call.cancel()


@pytest.mark.parametrize("call", [over_http, over_grpc, lambda server: over_grpc(server, streamed=True)])
def test_hanging_up_cancels_the_request(server, web, call):
    def cancelled():
        text = web.get(f"http://{server.metrics}/metrics").text
        return float(re.search(r'nv_inference_request_failure\{model="spin",reason="CANCELED".*\} (.*)', text)[1])

    def cpu_seconds():
        return sum(psutil.Process(server.process.pid).cpu_times()[:2])

    before, idle = cancelled(), cpu_seconds()
    with call(server):
        wait_until(lambda: cpu_seconds() > idle + 0.3, "the model to be running")
        assert cancelled() == before
    wait_until(lambda: cancelled() == before + 1, "the cancellation")
    quick = {"inputs": [{"name": "turns", "datatype": "INT64", "shape": [1], "data": [1]}]}
    assert web.post("/v2/models/spin/infer", json=quick).status_code == 200
