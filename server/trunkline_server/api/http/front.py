"""Where every HTTP request enters. Inference is answered here; the other routes go on to FastAPI."""

import asyncio
import re
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from starlette.types import ASGIApp, Message

from trunkline_server.api.core import Core
from trunkline_server.api.http.infer import infer
from trunkline_server.api.http.messages import HttpRequest, Reply, decompress
from trunkline_server.errors import InvalidRequest

_INFER_TARGET = re.compile(rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?/infer/?(?:\?.*)?")


class HttpFront:
    def __init__(self, core: Core, app: ASGIApp, max_body_bytes: int) -> None:
        self._core = core
        self._app = app
        self._max_body_bytes = max_body_bytes

    async def respond(self, request: HttpRequest) -> Reply:
        """Raise for a failure: the connection turns any exception into the protocol's error reply."""
        if b"content-encoding" in request.headers:
            await decompress(request, self._max_body_bytes)
        if request.method == b"POST" and (model := _model_to_infer(request.target)):
            return await infer(self._core, model[0], model[1], request)
        return await call_asgi(self._app, request)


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
