"""The console's routes. Its files hold no data, so they need no key; the others do."""

import time
from importlib.resources import files
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from trunkline.version import __version__
from trunkline_server.api.core import Core
from trunkline_server.api.http.examples import example_request
from trunkline_server.repository import ServedModel
from trunkline_server.telemetry.stats import SECONDS_BOUNDS

_SCRIPTS = ("main", "page", "traffic", "chart", "models", "trial")
FILES = {
    "/console": ("index.html", "text/html"),
    "/console/style.css": ("style.css", "text/css"),
    "/console/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/console/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
# Even if a model's text did reach the page as markup, the browser would neither run it nor fetch anything for it.
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def console_router(core: Core) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    async def file(request: Request) -> Response:
        if request.scope["raw_path"].endswith(b"/"):  # the page's links are relative to /console
            return RedirectResponse("../console")
        name, kind = FILES[request.scope["route"].path]
        return Response(files(__package__).joinpath("static", name).read_bytes(), 200, _HEADERS, kind)

    for path in FILES:
        router.add_api_route(path, file)

    @router.get("/console/state")
    async def state() -> Response:
        """The page polls this, and takes rates from the differences."""
        return _json(_overview(core) | {"levels": await core.repository.activity(), "time": time.monotonic()})

    @router.get("/console/example")
    async def example(model: str, version: str = "") -> Response:
        return _json(example_request(await core.repository.resolve(model, version)))

    return router


def _overview(core: Core) -> dict[str, Any]:
    repository = core.repository
    served = {(model.name, model.version): _details(model) for model in repository.models()}
    sharing = repository.metrics.sharing()
    return {
        "version": __version__,
        "live": core.live(),
        "ready": core.ready(),
        "draining": repository.draining,
        "models": [entry | served.get((entry["name"], entry.get("version", "")), {}) for entry in core.index(False)],
        "weights": [{"models": members, "bytes": size} for members, size in sharing.groups.most_common()],
        "latency_bounds": SECONDS_BOUNDS,
    }


def _details(model: ServedModel) -> dict[str, Any]:
    return {
        "ensemble": bool(model.config.steps),
        "unbatched_because": model.stats.unbatched_because,
        "warnings": model.warnings,
    }


def _json(value: Any) -> Response:
    return Response(orjson.dumps(value), 200, _HEADERS, "application/json")
