"""The FastAPI application: every HTTP route, with its OpenAPI description."""

from typing import Any

import orjson
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException

from trunkline.version import __version__
from trunkline_server.api import tensors
from trunkline_server.api.console import console_router
from trunkline_server.api.core import Core
from trunkline_server.api.http import schemas
from trunkline_server.api.http.examples import add_model_examples
from trunkline_server.api.http.infer import infer
from trunkline_server.api.http.messages import HttpRequest, error_reply, refusal
from trunkline_server.api.http.routing import as_response, body_schema, read_body, route
from trunkline_server.api.http.text import text_router
from trunkline_server.calls import CALL
from trunkline_server.errors import ServerError, Unsupported, as_server_error

_MODEL = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_REPOSITORY = ("/v2/repository", "/v2/repository/{repository}")


def create_app(core: Core) -> FastAPI:
    app = FastAPI(
        title="Trunkline",
        version=__version__,
        summary="The Open Inference Protocol v2, with Triton's extensions.",
        docs_url=None,  # FastAPI's own page takes its scripts from a CDN, and cannot send a key
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"model": schemas.Error, "description": "What went wrong."}},
    )
    app.add_exception_handler(ServerError, _server_error)
    app.add_exception_handler(HTTPException, _routing_error)
    for router in (
        _health(core),
        _models(core),
        text_router(core),
        _repository(core),
        _refusals(),
        console_router(core),
    ):
        app.include_router(router)
    app.add_api_route("/", lambda: RedirectResponse("console"), include_in_schema=False)
    add_model_examples(app, core.repository)
    return app


async def _server_error(request: Request, error: Exception) -> Response:
    failure = as_server_error(error)
    if call := CALL.get():
        call.failure = failure
    reply = error_reply(failure)
    if request.scope["path"].endswith("/v1/embeddings"):  # OpenAI's clients show the text only from their own form
        kind = "invalid_request_error" if failure.http_status < 500 else "server_error"
        reply.parts = [orjson.dumps({"error": {"message": str(failure), "type": kind, "param": None, "code": None}})]
    return as_response(reply)


async def _routing_error(request: Request, error: Any) -> Response:
    route = tensors.shown(f"{request.method} {request.scope['path']}")
    response = as_response(refusal(error.status_code, f"{error.detail}: {route}; /docs lists the routes"))
    response.headers.update(error.headers or {})
    return response


def _verdict(key: str, value: bool) -> Response:
    # KServe's client reads the body; Triton's and Kubernetes read the status.
    return JSONResponse({key: value}, 200 if value else 400)


def _version(request: Request) -> str:
    return request.path_params.get("version", "")


def _health(core: Core) -> APIRouter:
    router = APIRouter(tags=["server"])

    @router.get("/v2")
    async def server_metadata() -> dict[str, Any]:
        """The server's name, its version and the protocol extensions that it has."""
        return core.server_metadata()

    @router.get("/v2/health/live")
    async def server_live() -> Response:
        """200 unless the engine hangs."""
        return _verdict("live", core.live())

    @router.get("/v2/health/ready")
    async def server_ready() -> Response:
        """200 once the start-up models are loaded and warm, until shutdown begins."""
        return _verdict("ready", core.ready())

    return router


def _models(core: Core) -> APIRouter:
    router = APIRouter(tags=["models"])

    @router.get("/v2/models")
    async def list_models() -> dict[str, list[str]]:
        """The names of the models that are ready."""
        return {"models": sorted({entry["name"] for entry in core.index(only_ready=True)})}

    @router.get("/v2/models/stats")
    async def all_statistics() -> Response:
        """Cumulative counts and durations for every model."""
        return JSONResponse(await core.statistics("", ""))

    @route(router, "GET", _MODEL)
    async def model_metadata(name: str, request: Request) -> Response:
        """Inputs and outputs. On this and the routes below, `/versions/N` after the name picks a version."""
        return JSONResponse(await core.model_metadata(name, _version(request)))

    @route(router, "GET", _MODEL, "/ready")
    async def model_ready(name: str, request: Request) -> Response:
        return _verdict("ready", core.model_ready(name, _version(request)))

    @route(router, "GET", _MODEL, "/config")
    async def model_config(name: str, request: Request) -> Response:
        """The model's settings in the form of Triton's ModelConfig."""
        return JSONResponse(await core.model_config(name, _version(request)))

    @route(router, "GET", _MODEL, "/stats")
    async def model_statistics(name: str, request: Request) -> Response:
        return JSONResponse(await core.statistics(name, _version(request)))

    # `HttpFront` takes a short cut to `infer`. This route serves an application that is mounted in another server.
    @route(router, "POST", _MODEL, "/infer", response_model=schemas.InferReply, **body_schema(schemas.InferBody))
    async def model_infer(name: str, request: Request) -> Response:
        """Run the model. For binary tensors, set the header `Inference-Header-Content-Length`."""
        http = HttpRequest(b"POST", b"", dict(request.headers.raw), await request.body())
        return as_response(await infer(core, name, _version(request), http))

    return router


def _repository(core: Core) -> APIRouter:
    router = APIRouter(tags=["repository"])

    @route(router, "POST", _REPOSITORY, "/index", **body_schema(schemas.IndexBody))
    async def repository_index(request: Request) -> Response:
        """Every model, loaded or not, with its state."""
        return JSONResponse(core.index((await read_body(request, schemas.IndexBody)).ready))

    @route(router, "POST", _REPOSITORY, "/models/{name}/load", **body_schema(schemas.ControlBody))
    async def load_model(name: str, request: Request) -> dict[str, Any]:
        """Load or reload a model. Needs `--model-control-mode explicit`."""
        await core.load(name, (await read_body(request, schemas.ControlBody)).parameters)
        return {"name": name, "load": True}

    @route(router, "POST", _REPOSITORY, "/models/{name}/unload", **body_schema(schemas.ControlBody))
    async def unload_model(name: str, request: Request) -> dict[str, Any]:
        """Unload a model once its accepted requests finish. Needs `--model-control-mode explicit`."""
        await core.unload(name, (await read_body(request, schemas.ControlBody)).parameters)
        return {"name": name, "unload": True}

    return router


def _refusals() -> APIRouter:
    """Triton's extensions that this server lacks answer as they do in a Triton that has them switched off."""
    router = APIRouter(include_in_schema=False)

    @router.api_route("/v2/systemsharedmemory/{rest:path}", methods=["GET", "POST"])
    @router.api_route("/v2/cudasharedmemory/{rest:path}", methods=["GET", "POST"])
    async def shared_memory(rest: str) -> Response:
        if rest == "status":
            return JSONResponse([])
        raise tensors.shared_memory_refusal()

    @router.api_route("/v2/logging", methods=["GET", "POST"])
    @router.api_route("/v2/trace/setting", methods=["GET", "POST"])
    @router.api_route("/v2/models/{name}/trace/setting", methods=["GET", "POST"])
    async def remote_settings() -> Response:
        raise Unsupported("logging and tracing are set when the server starts, not through the protocol")

    return router
