"""What the FastAPI routes share."""

from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from trunkline_server.api.http import json_values
from trunkline_server.api.http.messages import Reply
from trunkline_server.errors import InvalidRequest
from trunkline_server.settings import explain

Body = TypeVar("Body", bound=BaseModel)
Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


def route(router: APIRouter, method: str, prefixes: tuple[str, str], suffix: str = "", **options: Any) -> Any:
    """Register an endpoint under a plain prefix, which the docs show, and under its longer variant."""

    def register(endpoint: Endpoint) -> Endpoint:
        for prefix in prefixes:
            listed = prefix == prefixes[0]
            router.api_route(prefix + suffix, methods=[method], include_in_schema=listed, **options)(endpoint)
        return endpoint

    return register


async def read_body(request: Request, kind: type[Body]) -> Body:
    """Unlike FastAPI's own reading, this needs no Content-Type, which tritonclient and a plain `curl -d` get wrong."""
    try:
        return kind.model_validate(json_values.parse((await request.body()).strip() or b"{}"))
    except ValidationError as error:
        raise InvalidRequest(explain(error)[:500]) from None


def body_schema(kind: type[BaseModel]) -> dict[str, Any]:
    """Options for a route that describe the body which its endpoint reads for itself."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items()}

    return {"openapi_extra": {"requestBody": {"content": {"application/json": {"schema": inline(schema)}}}}}


def as_response(reply: Reply) -> Response:
    headers = {name.decode(): value.decode() for name, value in reply.headers}
    return Response(b"".join(reply.parts), reply.status, headers)
