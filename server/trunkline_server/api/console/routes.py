"""The routes of the console and the API docs. Their files hold no data, so they need no key; the others do."""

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

_OURS, _SWAGGER = (files(package) / "static" for package in (__package__, "fastapi_offline"))
_SCRIPTS = ("main", "page", "traffic", "chart", "models", "trial", "docs")
FILES = {
    "/console": (_OURS / "index.html", "text/html"),
    "/console/style.css": (_OURS / "style.css", "text/css"),
    "/console/icon.svg": (_OURS / "icon.svg", "image/svg+xml"),
    **{f"/console/{name}.js": (_OURS / f"{name}.js", "text/javascript") for name in _SCRIPTS},
    "/docs": (_OURS / "docs.html", "text/html"),
    "/docs/swagger-ui.css": (_SWAGGER / "swagger-ui.css", "text/css"),
    "/docs/swagger-ui-bundle.js": (_SWAGGER / "swagger-ui-bundle.js", "text/javascript"),
}
# Even if a model's text did reach the page as markup, the browser would neither run it nor fetch anything for it.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": f"{_POLICY}; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_DOCS_HEADERS = _HEADERS | {"content-security-policy": _POLICY}  # Swagger UI writes its Markdown as HTML


def console_router(core: Core) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    async def file(request: Request) -> Response:
        path = request.scope["route"].path
        if request.scope["raw_path"].endswith(b"/"):  # a page's links are relative to its path without the slash
            return RedirectResponse(f"../{path.rpartition('/')[2]}")
        source, kind = FILES[path]
        return Response(source.read_bytes(), 200, _DOCS_HEADERS if path == "/docs" else _HEADERS, kind)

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
