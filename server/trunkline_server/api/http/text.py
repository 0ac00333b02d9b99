"""The text routes: OpenAI's for embeddings, and those of Hugging Face's text-embeddings-inference."""

import asyncio
import base64
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import numpy as np
import orjson
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, field_validator

from trunkline_server.api.core import Core
from trunkline_server.api.http import json_values
from trunkline_server.api.http.routing import body_schema, read_body, route
from trunkline_server.api.text.tasks import Options, Task, TextModel
from trunkline_server.errors import InvalidRequest

# The second gives each model a base URL of its own, for clients that know of only one model.
_BASES = ("", "/v2/models/{name}")


def _as_list(texts: Any) -> Any:
    return [texts] if isinstance(texts, str) else texts


Texts = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_as_list, json_schema_input_type=str | list[str])]


class TextBody(BaseModel):
    model: str | None = Field(None, description="Needed only if several models can do this.")
    truncate: bool | None = Field(None, description="Cut text that is too long, which is otherwise refused.")
    truncation_direction: Literal["right", "Right"] = "right"
    priority: int = Field(0, ge=0, description="1 is the most urgent; 0 is the model's default.")

    @property
    def options(self) -> Options:
        return Options(bool(self.truncate), self.priority)


class EmbeddingsBody(TextBody, json_schema_extra={"example": {"input": ["A train leaves the station."]}}):
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = Field(None, description="Keep only this many leading dimensions.")

    @field_validator("input", mode="before")
    @classmethod
    def refuse_token_ids(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            raise ValueError(
                "send text: token ids usually come from another model's tokenizer "
                "(in LangChain, set check_embedding_ctx_length=False)"
            )
        return value


class EmbedBody(TextBody, json_schema_extra={"example": {"inputs": ["A train leaves the station."]}}):
    inputs: Texts
    normalize: bool = True
    dimensions: PositiveInt | None = Field(None, description="Keep only this many leading dimensions.")
    prompt_name: None = Field(None, description="Not supported: put the prompt in the text.")


class RerankBody(TextBody, json_schema_extra={"example": {"query": "When?", "texts": ["At noon.", "In Oslo."]}}):
    query: str
    texts: Texts
    raw_scores: bool = Field(False, description="Give logits in place of their sigmoid.")
    return_text: bool = False


class PredictBody(TextBody, json_schema_extra={"example": {"inputs": "What a fine day."}}):
    inputs: Any = Field(description='A text; ["a", "b"], which is one pair; or a batch such as [["a"], ["b", "c"]].')
    raw_scores: bool = Field(False, description="Give logits in place of probabilities.")


def text_router(core: Core) -> APIRouter:
    router = APIRouter(tags=["text"])

    async def find(request: Request, body: TextBody, task: Task) -> TextModel:
        return await TextModel.find(core.repository, request.path_params.get("name") or body.model or "", task)

    @route(router, "POST", _BASES, "/v1/embeddings", **body_schema(EmbeddingsBody))
    async def openai_embeddings(request: Request) -> Response:
        """Embeddings, pooled and normalised as the model's own settings say."""
        body = await read_body(request, EmbeddingsBody)
        model = await find(request, body, "embed")
        answer = await model.embed(body.input, body.options, None, body.dimensions)
        encode = _as_base64 if body.encoding_format == "base64" else _as_numbers
        items = ({"object": "embedding", "index": i, "embedding": encode(row)} for i, row in enumerate(answer.values))
        usage = {"prompt_tokens": answer.tokens, "total_tokens": answer.tokens}
        return _json({"object": "list", "model": model.served.name, "usage": usage, "data": await _in_turns(items)})

    @router.get("/v1/models")
    async def openai_models() -> Response:
        """The loaded models that take text."""
        names = sorted({model.name for model in core.repository.models() if model.text})
        entries = [{"id": name, "object": "model", "created": 0, "owned_by": "trunkline"} for name in names]
        return _json({"object": "list", "data": entries})

    @route(router, "POST", _BASES, "/embed", **body_schema(EmbedBody))
    async def embed(request: Request) -> Response:
        """One vector for each text."""
        body = await read_body(request, EmbedBody)
        model = await find(request, body, "embed")
        answer = await model.embed(body.inputs, body.options, body.normalize, body.dimensions)
        return _json(await _in_turns(map(_as_numbers, answer.values)))

    @route(router, "POST", _BASES, "/rerank", **body_schema(RerankBody))
    async def rerank(request: Request) -> Response:
        """The texts' indices and scores, the most relevant to the query first."""
        body = await read_body(request, RerankBody)
        model = await find(request, body, "rerank")
        scores = await model.score([(body.query, text) for text in body.texts], body.options, body.raw_scores)
        return _json(_ranking(model, scores, body))

    @route(router, "POST", _BASES, "/predict", **body_schema(PredictBody))
    @route(router, "POST", _BASES, "/classify", **body_schema(PredictBody))
    async def classify(request: Request) -> Response:
        """Each class's label and score, the likeliest first. `/predict` and `/classify` are the same."""
        body = await read_body(request, PredictBody)
        rows, is_batch = _predict_rows(body.inputs)
        model = await find(request, body, "classify")
        scores = await model.score(rows, body.options, body.raw_scores)
        return _json(
            await _in_turns(_classes(model, row) for row in scores) if is_batch else _classes(model, scores[0])
        )

    return router


def _predict_rows(inputs: Any) -> tuple[list[tuple[str, ...]], bool]:
    is_batch = isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], list)
    rows = [_as_list(row) for row in (inputs if is_batch else [inputs])]
    if not all(isinstance(row, list) and len(row) in (1, 2) and set(map(type, row)) == {str} for row in rows):
        raise InvalidRequest('\'inputs\' must be a text, one pair ["a", "b"], or a batch such as [["a"], ["b"], ["c"]]')
    return [tuple(row) for row in rows], is_batch


def _best_first(scores: np.ndarray) -> list[int]:
    return np.argsort(-scores, kind="stable").tolist()


def _ranking(model: TextModel, scores: np.ndarray, body: RerankBody) -> list[dict[str, Any]]:
    if scores.shape[1] != 1:
        raise InvalidRequest(f"model '{model.served.name}' cannot rerank: it gives {scores.shape[1]} scores for a pair")
    return [
        {"index": index, "score": scores[index, 0]} | ({"text": body.texts[index]} if body.return_text else {})
        for index in _best_first(scores[:, 0])
    ]


def _classes(model: TextModel, scores: np.ndarray) -> list[dict[str, Any]]:
    labels = model.labels if len(model.labels) == len(scores) else [f"LABEL_{i}" for i in range(len(scores))]
    return [{"label": labels[index], "score": scores[index]} for index in _best_first(scores)]


def _as_base64(vector: np.ndarray) -> str:
    return base64.b64encode(vector.tobytes()).decode()


def _as_numbers(vector: np.ndarray) -> orjson.Fragment:
    return orjson.Fragment(json_values.from_array(vector))


async def _in_turns(items: Iterable[Any]) -> list[orjson.Fragment]:
    """Encode a long list, letting other callers in between."""
    encoded = []
    for item in items:
        encoded.append(orjson.Fragment(orjson.dumps(item, option=orjson.OPT_SERIALIZE_NUMPY)))
        if len(encoded) % 8 == 0:
            await asyncio.sleep(0)
    return encoded


def _json(value: Any) -> Response:
    return Response(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json")
