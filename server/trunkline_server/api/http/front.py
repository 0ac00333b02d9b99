"""Where every HTTP request enters. Inference is answered here; the other routes go on to FastAPI."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from starlette.types import ASGIApp, Message

from trunkline_server.api import console
from trunkline_server.api.core import Core
from trunkline_server.api.gate import REQUEST_ID, Gate
from trunkline_server.api.http.infer import infer
from trunkline_server.api.http.messages import HttpRequest, Reply, decompress, error_reply
from trunkline_server.api.http.operations import PROBES
from trunkline_server.api.http.origins import PREFLIGHT, Origins
from trunkline_server.calls import Call
from trunkline_server.errors import InvalidRequest, ServerError
from trunkline_server.settings import ServerSettings

_INFER_TARGET = re.compile(rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?/infer/?(?:\?.*)?")
_PUBLIC = {b"", *PROBES, *(path.encode() for path in console.FILES)}
"""These tell nothing of the models. Any other spelling of them needs a key, like every other route."""


class HttpFront:
    def __init__(self, core: Core, app: ASGIApp, gate: Gate, settings: ServerSettings) -> None:
        self._core = core
        self._app = app
        self._gate = gate
        self._origins = Origins(settings, secured=settings.has_keys or settings.tls_cert_file is not None)
        self._max_body_bytes = int(settings.max_body_bytes)

    def respond(self, request: HttpRequest) -> Awaitable[Reply]:
        """May raise for a failure: the connection turns any exception into the protocol's error reply."""
        if self._gate.watchful or REQUEST_ID in request.headers or not self._origins.is_plain(request.headers):
            return self._attend(request)
        return self._route(request)

    def screen(self, head: HttpRequest) -> Reply | None:
        """The refusal for a request whose head already shows that its body is not worth receiving."""
        try:
            self._origins.check(head.headers)
            if self._gate.keys:
                self._gate.keys.identify(head.headers)
        except ServerError as error:
            call = self._gate.begin(head.headers)
            with contextlib.suppress(ServerError), self._gate.attend(call, "http", _operation(head), head.headers):
                raise
            return self._signed(error_reply(error), head, call)
        return None

    async def _attend(self, request: HttpRequest) -> Reply:
        headers, call = request.headers, self._gate.begin(request.headers)
        if request.method == b"OPTIONS" and self._origins.permission(headers):  # a browser asks first, with no key
            return self._signed(Reply(200, PREFLIGHT, ()), request, call)
        public = request.method in (b"GET", b"HEAD") and request.path in _PUBLIC
        try:
            with self._gate.attend(call, "http", _operation(request), headers, public):
                if not public:
                    self._origins.check(headers)
                reply = await self._route(request)
                call.status = reply.status
        except ServerError as error:
            reply = error_reply(error)
        return self._signed(reply, request, call)

    def _signed(self, reply: Reply, request: HttpRequest, call: Call) -> Reply:
        added = (*self._origins.permission(request.headers), (REQUEST_ID, call.request_id.encode()))
        return Reply(reply.status, (*reply.headers, *added), reply.parts)

    def _route(self, request: HttpRequest) -> Awaitable[Reply]:
        if b"content-encoding" in request.headers:
            return self._route_decompressed(request)
        if request.method == b"POST" and (model := _model_to_infer(request.target)):
            return infer(self._core, model[0], model[1], request)
        return call_asgi(self._app, request)

    async def _route_decompressed(self, request: HttpRequest) -> Reply:
        await decompress(request, self._max_body_bytes)
        return await self._route(request)


def _operation(request: HttpRequest) -> str:
    return f"{request.method.decode()} {request.path.decode('latin-1')}"


@lru_cache(maxsize=256)
def _model_to_infer(target: bytes) -> tuple[str, str] | None:
    match = _INFER_TARGET.fullmatch(target)
    return (unquote(match[1]), unquote(match[2] or b"")) if match else None


async def call_asgi(app: ASGIApp, request: HttpRequest) -> Reply:
    try:
        url = urlsplit(request.target)
    except ValueError:
        raise InvalidRequest("the request's path must be percent-encoded ASCII") from None
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": "GET" if request.method == b"HEAD" else request.method.decode(),
        "path": unquote(url.path).rstrip("/") or "/",
        "raw_path": url.path,
        "query_string": url.query,
        "headers": list(request.headers.items()),
    }
    unread = [{"type": "http.request", "body": bytes(request.body)}]
    sent: list[Message] = []

    async def receive() -> Message:
        # A caller's hanging up arrives as a cancellation, so nothing follows the body.
        return unread.pop() if unread else await asyncio.Future()

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, receive, send)
    start, *body = sent
    headers = [(name, value) for name, value in start["headers"] if name != b"content-length"]
    return Reply(start["status"], headers, [message.get("body", b"") for message in body])
