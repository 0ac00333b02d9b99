"""The access log, request ids, and spans as a collector receives them."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.production.support import body, first_value, free_port, ones, refusal
from tests.server.support import wait_until

PARENT = "b7ad6b7169203331"


@pytest.fixture
def collector():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(span for each in export.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    spans = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}", spans
        listener.shutdown()


def traced(digit, sampled="01"):
    return {"traceparent": f"00-{digit * 32}-{PARENT}-{sampled}"}


def test_traces_continue_the_callers_and_are_flushed_at_exit(serve, models, web, collector):
    address, spans = collector
    server = serve(models, f"--otlp-endpoint={address}", "--access-log")
    url = f"{server.url}/v2/models/double/infer"
    web.post(url, json=body(priority=2), headers=traced("1"))
    with triton.InferenceServerClient(server.grpc) as client:
        client.infer("double", ones(), priority=2, headers=traced("2"))
        client.start_stream(lambda result, error: None, headers=traced("3"))
        client.async_stream_infer("double", ones(), priority=2)
    web.post(url, json=body(), headers=traced("4", sampled="00"))
    web.post(f"{server.url}/v2/models/made-up/infer", json=body(), headers={"traceparent": "nonsense"})
    web.get(f"{server.url}/v2/health/live")
    assert server.stop() == 0

    for digit in "123":
        by_name = {span.name: span for span in spans if span.trace_id.hex() == digit * 32}
        whole, queue, compute = (by_name[name] for name in ("infer double", "queue", "compute"))
        assert whole.parent_span_id.hex() == PARENT
        assert queue.parent_span_id == compute.parent_span_id == whole.span_id
        moments = [span.start_time_unix_nano for span in (whole, queue, compute)]
        moments += [span.end_time_unix_nano for span in (compute, whole)]
        assert moments == sorted(moments)
        assert {each.key: each.value for each in whole.attributes}["trunkline.priority"].int_value == 2
        assert any(record.get("trace_id") == digit * 32 for record in server.log)
    assert [span.name for span in spans if span.trace_id.hex() not in [digit * 32 for digit in "123"]] == ["POST"]


@pytest.mark.slow
def test_an_absent_collector_loses_only_traces(serve, models, web):
    server = serve(models, f"--otlp-endpoint=http://127.0.0.1:{free_port()}")
    assert first_value(web.post(f"{server.url}/v2/models/double/infer", json=body())) == 2
    assert server.stop() == 0


def test_the_access_log(serve, models, web):
    server = serve(models, "--access-log")

    def logged(request_id):
        return wait_until(lambda: next((each for each in server.log if each.get("request_id") == request_id), None))

    url = f"{server.url}/v2/models/double/infer"
    reply = web.post(url, json=body(priority=3) | {"id": 'a"\nb'}, headers={"x-request-id": "order-17"})
    assert reply.headers["x-request-id"] == "order-17"
    expected = {"protocol": "http", "status": 200, "model": "double", "version": "1", "priority": 3, "id": 'a"\nb'}
    assert logged("order-17").items() >= expected.items()

    reply = web.get(f"{server.url}/v2/models/absent", headers={"x-request-id": "not an id"})
    record = logged(reply.headers["x-request-id"])
    assert (record["status"], record["error"]) == (404, refusal(reply, 404))
    assert record["request_id"] != "not an id"

    with triton.InferenceServerClient(server.grpc) as client:
        client.infer("triple", ones(), headers={"x-request-id": "order-18"})
    assert logged("order-18").items() >= {"operation": "ModelInfer", "status": "OK", "model": "triple"}.items()
