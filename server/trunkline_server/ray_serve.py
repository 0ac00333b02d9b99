"""Trunkline's HTTP routes as a Ray Serve deployment. Each replica is a whole server, less its sockets.

serve run trunkline_server.ray_serve:application model_repository=/models replicas=2 threads=4
"""

from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from trunkline_server.api.core import Core
from trunkline_server.api.gate import Gate
from trunkline_server.api.http.app import create_app
from trunkline_server.api.http.front import HttpFront
from trunkline_server.api.http.messages import HttpRequest, Reply, error_reply, too_large
from trunkline_server.api.http.routing import as_response
from trunkline_server.cli.options import SettingsError, read_settings
from trunkline_server.cli.server import Server
from trunkline_server.errors import as_server_error
from trunkline_server.settings import ServerSettings


# Ray holds back requests past this number. Batching and priorities need the queue to be ours.
@serve.deployment(name="trunkline", max_ongoing_requests=1024)
class Replica:
    async def __init__(self, settings: ServerSettings) -> None:  # type: ignore[misc]
        self._server = server = Server(settings)
        core = Core(server.repository, server.scheduler)
        self._front = HttpFront(core, create_app(core), Gate(settings), settings)
        await server.load_models()
        if not server.repository.ready:
            raise RuntimeError(f"failed to load: {server.repository.failures()}")

    async def __call__(self, request: Request) -> Response:
        try:
            return as_response(await self._answer(request))
        except Exception as error:
            return as_response(error_reply(as_server_error(error)))

    async def _answer(self, request: Request) -> Reply:
        scope, limit = request.scope, self._server.settings.max_body_bytes
        target = scope["raw_path"].removeprefix(scope["root_path"].encode()) + b"?" + scope["query_string"]
        http = HttpRequest(request.method.encode(), target, dict(request.headers.raw), bytearray())
        if refused := self._front.screen(http) if request.method == "POST" else None:
            return refused
        async for part in request.stream():
            http.body += part
            if len(http.body) > limit:
                raise too_large(limit)
        return await self._front.respond(http)

    async def check_health(self) -> None:
        if not self._server.scheduler.live():
            raise RuntimeError("the engine hangs")

    async def __del__(self) -> None:
        await self._server.drain()


def application(arguments: dict[str, Any]) -> serve.Application:
    """Takes `replicas`, `gpus` for each, and any of the server's settings. Ray reserves a core for each thread."""
    # Ray's proxy owns the address, so clients may know the server by any name.
    given = {"host": "0.0.0.0"} | arguments
    replicas, gpus = int(given.pop("replicas", 1)), float(given.pop("gpus", 0))
    settings = read_settings(given)
    if settings.allow_remote_control:
        raise SettingsError("model_control_mode=explicit would control one replica only; use poll")
    if settings.tls_cert_file or settings.workers > 1:
        raise SettingsError("TLS and the number of processes are Ray's to set")
    settings.threads = settings.threads or 1
    resources = {"num_cpus": settings.threads, "num_gpus": gpus}
    return Replica.options(num_replicas=replicas, ray_actor_options=resources).bind(settings)  # type: ignore[attr-defined]
