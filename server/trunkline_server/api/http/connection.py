"""One HTTP/1.1 connection, as a protocol class for uvicorn.

uvicorn's own class spends more on a request (a scope, an event, a timer, two writes) than a small model's whole
inference takes. This one hands whole requests from `httptools` to a handler and writes each reply at once. It also
applies the limits on size and time to every route, and cancels a request's work when its caller hangs up.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from typing import Any, cast

import httptools
from uvicorn.server import ServerState

from trunkline_server.api.http.messages import Handler, HttpRequest, Reply, Screen, error_reply, refusal, too_large
from trunkline_server.errors import Overloaded, as_server_error
from trunkline_server.settings import ServerSettings

MAX_HEAD_BYTES = 64 << 10
SLOWEST_BYTES_PER_SECOND = 16 << 10
"""A transfer at least this fast never times out, however long it is."""
_BYTES_A_TURN = 1 << 20
_SMALL_BODY_BYTES = 256 << 10
"""About what one read brings, so nothing is gained by refusing a smaller body early."""


@dataclass
class Intake:
    """What a port's connections share: who may send a large body, and room for those that are still arriving."""

    room: int
    screen: Screen = lambda _: None


class Connection(asyncio.Protocol):
    def __init__(
        self, handler: Handler, intake: Intake, settings: ServerSettings, server_state: ServerState, **_: Any
    ) -> None:
        self._handler = handler
        self._intake = intake
        self._max_body = int(settings.max_body_bytes)
        self._timeout = settings.http_timeout_secs
        self._server = server_state
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)

        self._request: HttpRequest | None = None  # the one that is arriving
        self._received = 0  # bytes of it, not counting the read that it began in
        self._held = 0  # bytes of the intake's room that it takes
        self._waiting: deque[tuple[HttpRequest | Reply, bool]] = deque()  # each with whether to keep alive after it
        self._worker: asyncio.Task[None] | None = None
        self._drained: asyncio.Future[None] | None = None
        self._quiet_since = self._loop.time()
        self._last_reply_bytes = 0
        self._discarding = False
        self._stopping = False

    # Calls from the transport and from uvicorn

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(cast(Any, self))
        self._timer = self._loop.call_later(self._timeout / 4, self._check_progress)

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(cast(Any, self))
        self._timer.cancel()
        self._release_room()
        if self._worker:
            self._worker.cancel()
        del self._parser  # it refers back to us, which would keep our buffers until a garbage collection

    def data_received(self, data: bytes) -> None:
        if self._discarding:
            return
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(refusal(400, f"this is not a valid HTTP/1.1 request: {error}"))
        if self._received > MAX_HEAD_BYTES and self._request:
            self._check_overhead(self._request)
            if self._received > _BYTES_A_TURN:
                # The event loop would go on reading from us for megabytes before it looked at anyone else.
                self._transport.pause_reading()
                self._loop.call_soon(self._read_on)

    def pause_writing(self) -> None:
        self._drained = self._loop.create_future()

    def resume_writing(self) -> None:
        if self._drained and not self._drained.done():
            self._drained.set_result(None)
        self._drained = None

    def shutdown(self) -> None:
        """Close once the request that has begun, if there is one, has its reply."""
        self._stopping = True
        if not (self._worker or self._request):
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    # Calls from the parser

    def on_message_begin(self) -> None:
        self._request = self._arriving = HttpRequest(b"", b"", {}, b"")
        self._received = 0
        self._quiet_since = self._loop.time()

    def on_url(self, part: bytes) -> None:
        self._arriving.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._arriving.method:  # a trailer must not pass for a header
            self._arriving.headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        request = self._arriving
        request.method = self._parser.get_method()
        if (length := int(request.headers.get(b"content-length", 0))) > self._max_body:
            self._refuse(error_reply(too_large(self._max_body)))
        elif (length > _SMALL_BODY_BYTES or b"transfer-encoding" in request.headers) and (
            refused := self._intake.screen(request)
        ):
            self._refuse(refused)
        elif b"expect" in request.headers and not self._worker:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        request = self._arriving
        if (size := len(request.body) + len(part)) > self._max_body:
            self._refuse(error_reply(too_large(self._max_body)))
        elif size > _SMALL_BODY_BYTES and not self._take_room(len(part)):
            self._refuse(error_reply(Overloaded("too many large requests are arriving at once (--max-queued-bytes)")))
        elif not request.body:
            request.body = part
        else:
            if type(request.body) is bytes:
                request.body = bytearray(request.body)
            request.body += part

    def on_message_complete(self) -> None:
        if not (self._discarding or self._parser.should_upgrade()):
            keep_alive = self._parser.should_keep_alive() and self._parser.get_http_version() != "1.0"
            self._enqueue(self._arriving, keep_alive)

    # Answering

    def _enqueue(self, item: HttpRequest | Reply, keep_alive: bool) -> None:
        self._request = None
        if self._held:
            self._release_room()
        self._discarding = not keep_alive
        self._waiting.append((item, keep_alive))
        if self._worker:
            self._transport.pause_reading()  # a pipelining caller is read no further until it has its replies
        else:
            self._worker = self._loop.create_task(self._answer_waiting())

    def _read_on(self) -> None:
        if not self._waiting:
            self._transport.resume_reading()

    def _refuse(self, reply: Reply) -> None:
        """Send `reply` after those that are owed, and ignore the rest of what the caller sends."""
        if not self._discarding:
            if self._request:
                self._request.body = b""
            self._enqueue(reply, keep_alive=False)

    async def _answer_waiting(self) -> None:
        while self._waiting:
            item, keep_alive = self._waiting.popleft()
            self._read_on()
            if self._drained:
                await self._drained
            if isinstance(item, Reply):
                self._send(item, True, False)
                self._half_close()
                break
            try:
                reply = await self._handler(item)
            except Exception as error:
                reply = error_reply(as_server_error(error))
            except asyncio.CancelledError:
                self.abort()
                raise
            item.body = b""
            keep_alive = keep_alive and not self._stopping
            self._send(reply, item.method != b"HEAD", keep_alive)
            if not keep_alive:
                self._transport.close()
                break
        self._worker = None

    def _send(self, reply: Reply, with_body: bool, keep_alive: bool) -> None:
        if self._transport.is_closing():
            return
        self._quiet_since = self._loop.time()
        parts = reply.parts
        self._last_reply_bytes = length = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        head = _head(reply.status, (*self._server.default_headers, *reply.headers), keep_alive) + b"%d\r\n\r\n" % length
        self._transport.writelines((head, *parts) if with_body else (head,))

    def _half_close(self) -> None:
        # Closing a socket with unread data resets it, and the caller would lose the reply.
        if self._stopping or self._transport.is_closing():
            self._transport.close()
        elif self._transport.can_write_eof():  # TLS cannot; there the caller closes, or else the timer does
            self._transport.write_eof()

    # Limits and oddities

    def _take_room(self, size: int) -> bool:
        if self._discarding or size > self._intake.room:
            return False
        self._intake.room -= size
        self._held += size
        return True

    def _release_room(self) -> None:
        self._intake.room += self._held
        self._held = 0

    def _check_overhead(self, request: HttpRequest) -> None:
        if not request.method:
            self._refuse(refusal(431, f"the request's headers are larger than the limit of {MAX_HEAD_BYTES} bytes"))
        elif self._received > 2 * self._max_body + MAX_HEAD_BYTES:  # chunk framing and trailers
            self._refuse(error_reply(too_large(self._max_body)))

    def _check_progress(self) -> None:
        """One slow timer for the connection costs nothing per request."""
        self._timer = self._loop.call_later(self._timeout / 4, self._check_progress)
        unsent = self._transport.get_write_buffer_size()
        if self._worker and not unsent:
            return
        moved = self._received if self._request else self._last_reply_bytes - unsent
        if self._loop.time() - self._quiet_since < self._timeout + moved / SLOWEST_BYTES_PER_SECOND:
            return
        if self._request and not unsent and not self._discarding:
            self._refuse(refusal(408, f"the request did not arrive within {self._timeout:g} seconds"))
        else:
            self.abort()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2. The parser then stops before the body, so start it again."""
        request = self._arriving
        if self._discarding or request.headers.pop(b"upgrade", None) is None:
            self._refuse(refusal(405, "this server is not a proxy"))
            return
        request.headers.pop(b"expect", None)
        fields = b"".join(b"%b: %b\r\n" % field for field in request.headers.items())
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (request.method, request.target, fields, rest))


@lru_cache(maxsize=64)
def _head(status: int, headers: tuple[tuple[bytes, bytes], ...], keep_alive: bool) -> bytes:
    """A reply's head as far as the value of its Content-Length."""
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), *map(b": ".join, headers)]
    if any(b"\r" in line or b"\n" in line for line in lines):
        raise ValueError("a reply's header holds a line break")
    return b"\r\n".join([*lines, *([] if keep_alive else [b"connection: close"]), b"content-length: "])
