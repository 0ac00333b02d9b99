"""HTTP/1.1 on real sockets, with a handler that the test controls."""

import asyncio
import socket

import pytest
import uvloop

from tests.server.support import PATIENCE
from trunkline_server.api import Listeners
from trunkline_server.api.http.messages import Reply
from trunkline_server.settings import ServerSettings


class Harness:
    """Echoes bodies. A request for /wait is held until `release` is set; /big gets 32 MiB."""

    def __init__(self, **settings):
        self.listeners = Listeners(ServerSettings(max_body_bytes=1000, **settings))
        self.port = self.listeners.open_http("HTTP", 0, self.handle)
        self.entered, self.release, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.writers = []

    async def handle(self, request):
        if request.target == b"/fault":
            raise KeyError("/secret/path")
        if request.target == b"/wait":
            self.entered.set()
            try:
                await self.release.wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                raise
        return Reply(200, [], [bytes(32 << 20) if request.target == b"/big" else request.body])

    async def send(self, data):
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers.append(self.writer)
        self.writer.write(data)

    async def reply(self):
        head = await self.reader.readuntil(b"\r\n\r\n")
        length = int(head.partition(b"content-length: ")[2] or 0)
        return int(head.split()[1]), await self.reader.readexactly(length)


def with_harness(**settings):
    def decorate(test):
        async def run():
            harness = Harness(**settings)
            try:
                await asyncio.wait_for(test(harness), PATIENCE)
            finally:
                for writer in harness.writers:
                    writer.close()
                await harness.listeners.stop(0)

        return lambda: uvloop.run(run())

    return decorate


def post(body, target=b"/", fields=b""):
    return b"POST %b HTTP/1.1\r\nHost: a\r\n%bContent-Length: %d\r\n\r\n%b" % (target, fields, len(body), body)


CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


@with_harness()
async def test_pipelined_requests_are_answered_in_order(http):
    await http.send(post(b"one", b"/wait") + CHUNKED + b"1\r\nt\r\n2\r\nwo\r\n0\r\n\r\n" + post(b"3") + b"nonsense\r\n")
    await http.entered.wait()
    http.release.set()
    assert [await http.reply() for _ in range(3)] == [(200, b"one"), (200, b"two"), (200, b"3")]
    assert (await http.reply())[0] == 400
    assert await http.reader.read() == b""


@with_harness()
async def test_a_request_may_arrive_a_byte_at_a_time(http):
    await http.send(b"")
    for byte in post(b"slow"):
        http.writer.write(bytes([byte]))
        await asyncio.sleep(0.001)
    assert await http.reply() == (200, b"slow")


@with_harness()
async def test_expect_upgrade_and_close(http):
    await http.send(post(b"body", fields=b"Expect: 100-continue\r\n")[:-4])
    assert await http.reply() == (100, b"")
    http.writer.write(b"body" + post(b"java", fields=b"Connection: Upgrade\r\nUpgrade: h2c\r\n"))
    assert [await http.reply(), await http.reply()] == [(200, b"body"), (200, b"java")]
    http.writer.write(post(b"last", fields=b"Connection: close\r\n"))
    assert await http.reply() == (200, b"last")
    assert await http.reader.read() == b""


@with_harness()
async def test_hanging_up_cancels_the_work(http):
    await http.send(post(b"", b"/wait"))
    await http.entered.wait()
    assert not http.cancelled.is_set()
    http.writer.close()
    await http.cancelled.wait()


@with_harness()
async def test_size_limits(http):
    for request, status in [
        (post(bytes(1000)), 200),
        (post(bytes(1001))[:-1001], 413),  # before any of the body
        (post(bytes(4 << 20)), 413),
        (CHUNKED + (b"100\r\n" + bytes(256) + b"\r\n") * 4, 413),
        (CHUNKED + b"0\r\nTrailer: " + b"a" * (1 << 20), 413),
        (b"GET / HTTP/1.1\r\nLong: " + b"a" * (1 << 20), 431),
        (post(b"a", fields=b"Transfer-Encoding: chunked\r\n"), 400),
    ]:
        await http.send(request)
        assert (await http.reply())[0] == status


@with_harness(http_timeout_secs=0.2)
async def test_stalled_and_idle_callers_are_dropped_but_waiting_ones_are_not(http):
    await http.send(post(b"patient", b"/wait"))
    patient = http.reader
    await http.entered.wait()
    await http.send(b"")
    assert await http.reader.read() == b""
    await http.send(post(b"stalled")[:-2])
    assert (await http.reply())[0] == 408
    http.release.set()
    http.reader = patient
    assert await http.reply() == (200, b"patient")


@with_harness()
async def test_a_fault_reveals_nothing_and_keeps_the_connection(http):
    await http.send(post(b"", b"/fault") + post(b"", b"/big") + post(b"next"))
    status, body = await http.reply()
    assert status == 500 and b"secret" not in body
    assert await http.reply() == (200, bytes(32 << 20))
    assert await http.reply() == (200, b"next")


@with_harness()
async def test_stopping_finishes_what_has_begun(http):
    await http.send(b"")
    idle = http.reader
    await http.send(post(b"begun", b"/wait"))
    await http.entered.wait()
    stopping = asyncio.create_task(http.listeners.stop(PATIENCE))
    assert await idle.read() == b""
    http.release.set()
    assert await http.reply() == (200, b"begun")
    await stopping


@with_harness()
async def test_a_port_in_use_is_named(http):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=rf"gRPC on 127\.0\.0\.1:{port}: Address already in use"):
            await Listeners(ServerSettings(grpc_port=port)).open_grpc(None, None, None)
