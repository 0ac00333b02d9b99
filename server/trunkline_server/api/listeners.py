"""Opening and closing the HTTP, gRPC and metrics ports."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, cast

import grpc
import uvicorn

from trunkline_server.api.core import Core
from trunkline_server.api.grpc.service import add_services
from trunkline_server.api.http.app import create_app
from trunkline_server.api.http.connection import Connection
from trunkline_server.api.http.front import HttpFront
from trunkline_server.api.http.messages import Handler, HttpRequest, Reply, refusal
from trunkline_server.repository import Repository
from trunkline_server.scheduler import Scheduler
from trunkline_server.settings import ServerSettings
from trunkline_server.telemetry import Metrics

_LARGEST_GRPC_MESSAGE = 2**31 - 1


class Listeners:
    """The open ports. One that is switched off has the number None."""

    def __init__(self, settings: ServerSettings) -> None:
        self.http_port: int | None = None
        self.grpc_port: int | None = None
        self.metrics_port: int | None = None
        self._settings = settings
        self._http: list[tuple[uvicorn.Server, asyncio.Task[None]]] = []
        self._grpc: list[grpc.aio.Server] = []

    async def stop(self, grace_seconds: float) -> None:
        """Take no more requests, and give those that have begun this long to finish."""
        for server, _ in self._http:
            server.config.timeout_graceful_shutdown = grace_seconds  # type: ignore[assignment]
            server.should_exit = True
        await asyncio.gather(*(task for _, task in self._http), *(server.stop(grace_seconds) for server in self._grpc))
        for server, _ in self._http:
            for connection in list(server.server_state.connections):
                cast(Connection, connection).abort()

    def open_http(self, purpose: str, port: int, handler: Handler) -> int:
        listener = bind(self._settings, purpose, port)
        protocol: Any = partial(Connection, handler, self._settings)
        # The protocol class calls `handler` itself, so uvicorn's application is never used.
        config = uvicorn.Config(
            handler, http=protocol, interface="asgi3", ws="none", lifespan="off", log_config=None, log_level="warning",
            server_header=False,
        )  # fmt: skip
        server = _EmbeddedServer(config)
        self._http.append((server, asyncio.create_task(server.serve([listener]))))
        return listener.getsockname()[1]

    async def open_grpc(self, core: Core) -> int:
        """A grpc.aio server takes in one call for each turn of the event loop, however many wait, so a small model
        would run once for each. With several servers on the port, a turn brings calls that can share a batch.
        """
        settings = self._settings
        # gRPC would join a port that is in use, or else not say why it failed, so try the port first.
        with bind(settings, "gRPC", settings.grpc_port, listen=False) as probe:
            host, port, *_ = probe.getsockname()
        options = {
            "grpc.so_reuseport": int(settings.workers * settings.grpc_acceptors > 1),
            "grpc.max_receive_message_length": min(settings.max_body_bytes, _LARGEST_GRPC_MESSAGE),
            "grpc.max_send_message_length": -1,
            "grpc.enable_channelz": 0,
        }
        servers = [grpc.aio.server(options=list(options.items())) for _ in range(settings.grpc_acceptors)]
        add_services(servers, core, settings.max_stream_requests)
        for server in servers:
            server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
            await server.start()
            self._grpc.append(server)
        return port


async def start(repository: Repository, scheduler: Scheduler, metrics: Metrics, settings: ServerSettings) -> Listeners:
    """Open every port that the settings allow, or none: an `OSError` says which could not be opened and why."""
    core, listeners = Core(repository, scheduler), Listeners(settings)

    async def render() -> bytes:
        return metrics.render()

    try:
        if settings.allow_http:
            front = HttpFront(core, create_app(core), settings.max_body_bytes)
            listeners.http_port = listeners.open_http("HTTP", settings.http_port, front.respond)
        if settings.allow_metrics:
            listeners.metrics_port = listeners.open_http("metrics", settings.metrics_port, partial(scrape, render))
        if settings.allow_grpc:
            listeners.grpc_port = await listeners.open_grpc(core)
    except OSError:
        await listeners.stop(0)
        raise
    return listeners


async def scrape(render: Callable[[], Awaitable[bytes]], request: HttpRequest) -> Reply:
    if request.target.partition(b"?")[0].rstrip(b"/") != b"/metrics":
        return refusal(404, "this port serves only /metrics")
    return Reply(200, ((b"content-type", Metrics.CONTENT_TYPE.encode()),), (await render(),))


def bind(settings: ServerSettings, purpose: str, port: int, listen: bool = True) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(settings.host, port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, settings.workers > 1)
            listener.bind(address)
            if listen:
                listener.listen(socket.SOMAXCONN)
            on_failure.pop_all()
    except OSError as error:
        raise OSError(f"cannot listen for {purpose} on {settings.host}:{port}: {error.strerror}") from None
    return listener


class _EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the command line, which drains every listener together."""
        yield
