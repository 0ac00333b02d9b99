"""An entry in the OpenAPI document for each loaded model, with a request that can be sent as it is."""

import math
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI

from trunkline_server.repository import Repository, ServedModel
from trunkline_server.request import TensorSpec

_MAX_EXAMPLE_ELEMENTS = 1 << 18  # room for one image of the usual size
_USUAL_IMAGE = (1, 3, 224, 224)
_USUAL_LENGTH = 4


def add_model_examples(app: FastAPI, repository: Repository) -> None:
    general_document = app.openapi

    def document() -> dict[str, Any]:
        general = general_document()
        infer = general["paths"]["/v2/models/{name}/infer"]["post"]
        # Versions come oldest first, so the newest, which the path names, is the one that stays.
        paths = {f"/v2/models/{quote(model.name)}/infer": _operation(infer, model) for model in repository.models()}
        return general | {"paths": paths | general["paths"]}

    app.openapi = document  # type: ignore[method-assign]


def _operation(general: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    content = general["requestBody"]["content"]["application/json"] | {"example": example_request(model)}
    own = {"tags": ["try a model"], "summary": model.name, "operationId": f"infer_{model.name}", "parameters": []}
    return {"post": general | own | {"requestBody": {"content": {"application/json": content}}}}


def example_request(model: ServedModel) -> dict[str, Any]:
    return {"inputs": [_example_input(spec) for spec in model.inputs.values() if not spec.optional]}


def _example_input(spec: TensorSpec) -> dict[str, Any]:
    declared = (1,) if spec.shape is None else spec.shape
    usual = _USUAL_IMAGE if len(declared) == len(_USUAL_IMAGE) else (1, *[_USUAL_LENGTH] * len(declared))
    shape = [guess if size == -1 else size for size, guess in zip(declared, usual)]
    # 0 is a valid index into anything, but a mask of zeros would leave the model nothing to read.
    value = {"BYTES": "example", "BOOL": True}.get(spec.datatype, int("mask" in spec.name))
    count = math.prod(shape)
    data = [value] * count if count <= _MAX_EXAMPLE_ELEMENTS else [f"replace this with {count} values"]
    return {"name": spec.name, "datatype": spec.datatype, "shape": shape, "data": data}
