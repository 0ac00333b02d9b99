"""OpenTelemetry spans, made once a call has ended, so that no span is carried through the scheduler."""

import os
import time
from collections.abc import Mapping
from typing import Any

from trunkline.version import __version__
from trunkline_server.calls import Call

_PATH = "/v1/traces"
_RPC_SERVICE = "inference.GRPCInferenceService"
_EXPORT_SECONDS = 5.0


class Traces:
    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry import propagate, trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise OSError("--otlp-endpoint needs OpenTelemetry: install Trunkline with its 'otel' extra") from None
        self._trace, self._propagate = trace, propagate
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "trunkline", "service.version": __version__}
        provider = TracerProvider(resource=Resource.create(service))  # it flushes at exit
        url = endpoint.rstrip("/").removesuffix(_PATH) + _PATH
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_SECONDS)))
        self._tracer = provider.get_tracer("trunkline", __version__)

    def record(self, call: Call, fields: Mapping[str, Any], headers: Mapping[bytes, bytes], began: float) -> str:
        """Add the call's spans to its caller's trace, or to a new one, and return the trace's id."""
        trace, epoch = self._trace, time.time_ns() - time.monotonic_ns()

        def clock(moment: float) -> int:
            return epoch + int(moment * 1e9)

        carrier = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}
        name, attributes = _describe(fields)
        attributes["trunkline.request_id"] = call.request_id
        parent = self._propagate.extract(carrier)
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes, start_time=clock(began))
        if span.is_recording():
            inside = trace.set_span_in_context(span)
            for run in call.runs:
                for phase, start, end in (("queue", run.submitted, run.started), ("compute", run.started, run.ended)):
                    self._tracer.start_span(phase, inside, start_time=clock(start)).end(clock(end))
            if call.failure and call.failure.http_status >= 500:  # a caller's mistake is not the server's error
                span.set_status(trace.StatusCode.ERROR, fields["error"])
        span.end()
        return trace.format_trace_id(span.get_span_context().trace_id)


def _describe(fields: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """A span's name never holds what a caller made up, since back ends index by it."""
    own = dict(fields)
    protocol, operation = own.pop("protocol"), own.pop("operation")
    attributes = {f"trunkline.{key}": value for key, value in own.items()}
    if protocol == "grpc":
        name, standard = operation, {"rpc.system": "grpc", "rpc.service": _RPC_SERVICE, "rpc.method": operation}
    else:
        name, _, path = operation.partition(" ")
        standard = {"http.request.method": name, "url.path": path}
        if isinstance(own["status"], int):
            standard["http.response.status_code"] = own["status"]
    return f"infer {own['model']}" if "model" in own else name, attributes | standard
