"""What happens around a call in either protocol: its key is checked, and it gets an id, a log line and a span."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Iterator, Mapping
from typing import Literal

from trunkline_server.api.keys import Keys
from trunkline_server.calls import CALL, Call, Caller
from trunkline_server.errors import as_server_error, new_request_id
from trunkline_server.settings import ServerSettings
from trunkline_server.telemetry.traces import Traces

logger = logging.getLogger("trunkline.access")

REQUEST_ID = b"x-request-id"
_ACCEPTED_ID = re.compile(rb"[!-~]{1,128}")
_LONGEST_NOTE = 300
_STRANGER = Caller("", "read")


class Gate:
    def __init__(self, settings: ServerSettings) -> None:
        self.keys = Keys(settings) if settings.has_keys else None
        self._traces = Traces(settings.otlp_endpoint) if settings.otlp_endpoint else None
        self._logged = settings.access_log
        self.watchful = bool(self.keys or self._traces or self._logged)
        """Otherwise calls need not pass through `attend`, and cost nothing here."""

    @staticmethod
    def begin(headers: Mapping[bytes, bytes]) -> Call:
        """A call under the caller's own id, if that is fit to go into a header and a log."""
        theirs = headers.get(REQUEST_ID, b"")
        return Call(theirs.decode() if _ACCEPTED_ID.fullmatch(theirs) else new_request_id())

    @contextlib.contextmanager
    def attend(
        self,
        call: Call,
        protocol: Literal["http", "grpc"],
        operation: str,
        headers: Mapping[bytes, bytes],
        public: bool = False,
    ) -> Iterator[None]:
        """Any failure leaves as a `ServerError`. A `public` call, such as a probe, needs no key and is not recorded."""
        began, token = time.monotonic(), CALL.set(call)
        try:
            if self.keys:
                call.caller = _STRANGER
                if not public:
                    call.caller = self.keys.identify(headers)
            yield
        except Exception as error:
            call.failure = failure = as_server_error(error, call.request_id)
            call.status = failure.http_status if protocol == "http" else failure.grpc_status
            raise failure from None
        except asyncio.CancelledError:
            call.status = "CANCELLED"
            raise
        finally:
            if not public and (self._logged or self._traces):
                self._record(call, protocol, operation, headers, began)
            CALL.reset(token)

    def _record(self, call: Call, protocol: str, operation: str, headers: Mapping[bytes, bytes], began: float) -> None:
        notes = {"protocol": protocol, "operation": operation, "status": call.status or "OK", "key": call.caller.name}
        fields = {
            name: value[:_LONGEST_NOTE] if isinstance(value, str) else value
            for name, value in (notes | call.notes | {"error": str(call.failure or "")}).items()
            if value != ""
        }
        if self._traces:
            fields["trace_id"] = self._traces.record(call, fields, headers, began)
        if self._logged:
            duration = round((time.monotonic() - began) * 1e3, 3)
            logger.info("request", extra={"request_id": call.request_id, **fields, "duration_ms": duration})
