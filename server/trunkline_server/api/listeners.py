"""Opening and closing the HTTP, gRPC and metrics ports."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import grpc
import uvicorn

from trunkline_server.api.core import Core
from trunkline_server.api.gate import Gate
from trunkline_server.api.grpc.service import add_services
from trunkline_server.api.http.app import create_app
from trunkline_server.api.http.connection import Connection, Intake
from trunkline_server.api.http.front import HttpFront
from trunkline_server.api.http.messages import Handler, Screen
from trunkline_server.api.http.operations import Operations
from trunkline_server.api.tls import Tls
from trunkline_server.repository import Repository
from trunkline_server.scheduler import Scheduler
from trunkline_server.settings import ServerSettings
from trunkline_server.telemetry import Metrics

_LARGEST_GRPC_OPTION = 2**31 - 1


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

    def open_http(
        self, purpose: str, port: int, handler: Handler, screen: Screen = lambda _: None, tls: Tls | None = None
    ) -> int:
        settings = self._settings
        listener = bind(settings, purpose, port)
        intake = Intake(max(settings.max_queued_bytes, settings.max_body_bytes), screen)
        protocol: Any = partial(Connection, handler, intake, settings)
        # The protocol class calls `handler` itself, so uvicorn's application is never used.
        config = uvicorn.Config(
            handler, http=protocol, interface="asgi3", ws="none", lifespan="off", log_config=None, log_level="warning",
            server_header=False,
        )  # fmt: skip
        config.load()
        config.ssl = tls.http_context() if tls else None
        server = _EmbeddedServer(config)
        self._http.append((server, asyncio.create_task(server.serve([listener]))))
        return listener.getsockname()[1]

    async def open_grpc(self, core: Core, gate: Gate, tls: Tls | None) -> int:
        """A grpc.aio server takes in one call for each turn of the event loop, however many wait, so a small model
        would run once for each. With several servers on the port, a turn brings calls that can share a batch.
        """
        settings = self._settings
        # gRPC would join a port that is in use, or else not say why it failed, so try the port first.
        with bind(settings, "gRPC", settings.grpc_port, listen=False) as probe:
            host, port, *_ = probe.getsockname()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        servers = [grpc.aio.server(options=_grpc_options(settings)) for _ in range(settings.grpc_acceptors)]
        add_services(servers, core, gate, settings.max_stream_requests)
        for server in servers:
            if tls:
                server.add_secure_port(address, tls.grpc_credentials())
            else:
                server.add_insecure_port(address)
            await server.start()
            self._grpc.append(server)
        return port


def _grpc_options(settings: ServerSettings) -> list[tuple[str, int]]:
    options = {
        "grpc.so_reuseport": settings.workers * settings.grpc_acceptors > 1,
        "grpc.max_receive_message_length": settings.max_body_bytes,
        "grpc.max_send_message_length": -1,
        "grpc.enable_channelz": False,
        "grpc.keepalive_time_ms": settings.grpc_keepalive_secs * 1000,
        "grpc.keepalive_timeout_ms": settings.grpc_keepalive_timeout_secs * 1000,
        "grpc.http2.ping_timeout_ms": settings.grpc_keepalive_timeout_secs * 1000,
        "grpc.keepalive_permit_without_calls": True,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.http2.min_ping_interval_without_data_ms": settings.grpc_min_ping_secs * 1000,
        # With no grace period set, the calls that are open on an old connection may take as long as they need.
        "grpc.max_connection_age_ms": settings.grpc_max_connection_age_secs * 1000 or _LARGEST_GRPC_OPTION,
    }
    return [(name, min(int(value), _LARGEST_GRPC_OPTION)) for name, value in options.items()]


async def start(repository: Repository, scheduler: Scheduler, metrics: Metrics, settings: ServerSettings) -> Listeners:
    """Open every port that the settings allow, or none: an `OSError` says which could not be opened and why."""
    core, listeners = Core(repository, scheduler), Listeners(settings)
    gate, tls = Gate(settings), Tls.of(settings)

    async def render() -> bytes:
        return metrics.render()

    try:
        if settings.allow_http:
            front = HttpFront(core, create_app(core), gate, settings)
            listeners.http_port = listeners.open_http("HTTP", settings.http_port, front.respond, front.screen, tls)
        if settings.allow_metrics:
            operations = Operations(settings, render, core.health)
            listeners.metrics_port = listeners.open_http("metrics", settings.metrics_port, operations.respond)
        if settings.allow_grpc:
            listeners.grpc_port = await listeners.open_grpc(core, gate, tls)
    except OSError:
        await listeners.stop(0)
        raise
    return listeners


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
