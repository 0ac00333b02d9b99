"""Whole HTTP requests and replies, and their compression."""

import asyncio
import math
import re
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import orjson

from trunkline_server.api.tensors import Buffer, shown
from trunkline_server.errors import InvalidRequest, Overloaded, ServerError, TooLarge, Unauthenticated, Unsupported

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]
JSON_HEADERS: Headers = ((b"content-type", b"application/json"),)

_WINDOW_BITS = {b"gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}
_REFUSED_CODING = re.compile(rb"\s*q=0(\.0*)?\s*")
# Smaller replies fit one packet anyway, and tritonclient refuses to expand larger ones.
COMPRESSED_SIZES = range(1024, 32 << 20)


@dataclass(slots=True)
class HttpRequest:
    method: bytes
    target: bytes
    """The path and query as sent, still percent-encoded."""
    headers: dict[bytes, bytes]
    """By lower-case name."""
    body: bytes | bytearray

    @property
    def path(self) -> bytes:
        return self.target.partition(b"?")[0].rstrip(b"/")


@dataclass(slots=True)
class Reply:
    status: int
    headers: Headers
    """Without Content-Length, which the sender adds."""
    parts: Sequence[Buffer]
    """The body, in pieces, so that a large one is never copied just to join it."""


Handler: TypeAlias = Callable[[HttpRequest], Awaitable[Reply]]
Screen: TypeAlias = Callable[[HttpRequest], Reply | None]
"""Judges a request by its head, and may refuse it before its body comes."""


def error_reply(error: ServerError) -> Reply:
    reply = refusal(error.http_status, str(error))
    if isinstance(error, Overloaded):
        reply.headers = (*reply.headers, (b"retry-after", b"%d" % math.ceil(error.retry_after)))
    elif isinstance(error, Unauthenticated):
        reply.headers = (*reply.headers, (b"www-authenticate", b"Bearer"))
    return reply


def refusal(status: int, text: str) -> Reply:
    return Reply(status, JSON_HEADERS, (orjson.dumps({"error": text}),))


def too_large(limit: int, when: str = "") -> TooLarge:
    return TooLarge(f"the request's body{when} is larger than this server's limit of {limit} bytes (--max-body-bytes)")


async def decompress(request: HttpRequest, limit: int) -> None:
    """Undo the request's Content-Encoding, without ever holding more than `limit` bytes of the result."""
    coding = request.headers.pop(b"content-encoding").lower()
    if coding in (b"identity", b"") or not request.body:
        return
    if coding not in _WINDOW_BITS:
        raise Unsupported(f"Content-Encoding {shown(coding.decode('latin-1'))} is not supported; use gzip or deflate")
    stream = zlib.decompressobj(_WINDOW_BITS[coding])
    try:
        body = await asyncio.to_thread(stream.decompress, request.body, limit + 1)
    except zlib.error as error:
        raise InvalidRequest(f"the request's body is not valid {coding.decode()} data: {error}") from None
    if len(body) > limit:
        raise too_large(limit, ", once decompressed,")
    if not stream.eof or stream.unused_data:
        raise InvalidRequest(f"the request's body is not one whole {coding.decode()} stream")
    request.body = body


async def compress(reply: Reply, accept_encoding: bytes) -> Reply:
    """Compress with the first coding that the caller accepts and we have, if there is one."""
    for choice in accept_encoding.lower().split(b","):
        coding, _, weight = choice.partition(b";")
        if (coding := coding.strip()) in _WINDOW_BITS and not _REFUSED_CODING.fullmatch(weight):
            parts = await asyncio.to_thread(_compress_parts, reply.parts, _WINDOW_BITS[coding])
            return Reply(reply.status, (*reply.headers, (b"content-encoding", coding)), parts)
    return reply


def _compress_parts(parts: Sequence[Buffer], window_bits: int) -> list[bytes]:
    # Tensors hardly shrink more at higher levels, which are several times slower.
    stream = zlib.compressobj(1, wbits=window_bits)
    return [*map(stream.compress, parts), stream.flush()]
