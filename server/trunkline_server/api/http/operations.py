"""The metrics port. It has neither TLS nor keys, so that Prometheus and probes need no credentials."""

from collections.abc import Awaitable, Callable

import orjson

from trunkline_server.api.http.messages import JSON_HEADERS, HttpRequest, Reply, refusal
from trunkline_server.api.http.origins import Origins
from trunkline_server.settings import ServerSettings
from trunkline_server.telemetry import Metrics

PROBES = {b"/v2/health/live": "live", b"/v2/health/ready": "ready"}


class Operations:
    def __init__(
        self,
        settings: ServerSettings,
        render: Callable[[], Awaitable[bytes]],
        health: Callable[[], Awaitable[dict[str, bool]]],
    ) -> None:
        self._origins = Origins(settings, secured=False)
        self._render, self._health = render, health

    async def respond(self, request: HttpRequest) -> Reply:
        if probe := PROBES.get(request.path):
            verdict = (await self._health())[probe]
            return Reply(200 if verdict else 400, JSON_HEADERS, (orjson.dumps({probe: verdict}),))
        if request.path != b"/metrics":
            return refusal(404, "this port serves only /metrics, /v2/health/live and /v2/health/ready")
        self._origins.check(request.headers)
        return Reply(200, ((b"content-type", Metrics.CONTENT_TYPE.encode()),), (await self._render(),))
