"""The infer call over HTTP, with JSON and binary tensors."""

import asyncio
import math
from collections.abc import Container
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from trunkline_server.api import tensors
from trunkline_server.api.core import Core
from trunkline_server.api.http import json_values
from trunkline_server.api.http.large_json import NumberArray, parse_leaving_arrays
from trunkline_server.api.http.messages import COMPRESSED_SIZES, JSON_HEADERS, HttpRequest, Reply, compress
from trunkline_server.api.tensors import Buffer, shown
from trunkline_server.errors import InvalidRequest
from trunkline_server.repository import ServedModel
from trunkline_server.request import DATATYPES, DTYPES, InferRequest, InferResponse, whole_number

JSON_LENGTH = b"inference-header-content-length"
# Past these sizes, decoding on the event loop would cost other callers more than a thread costs this one.
_INLINE_JSON_BYTES = 32 << 10
_INLINE_BODY_BYTES = 1 << 20


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


async def infer(core: Core, model: str, version: str, http: HttpRequest) -> Reply:
    body, request = http.body, InferRequest(model, version, {})
    json_length = _json_length(http) if JSON_LENGTH in http.headers else len(body)
    binary_outputs: Container[str]
    if body and not json_length:
        _read_bare_tensor(request, body, await core.repository.resolve(model, version))
        binary_outputs = _Everything()
    elif json_length <= _INLINE_JSON_BYTES and len(body) <= _INLINE_BODY_BYTES:
        binary_outputs = read_request(request, body, json_length)
    else:
        binary_outputs = await asyncio.to_thread(read_request, request, body, json_length)

    response = await core.infer(request)
    reply = (not binary_outputs and _write_short_json(response)) or await write_response(response, binary_outputs)
    if b"accept-encoding" in http.headers and sum(map(len, reply.parts)) in COMPRESSED_SIZES:
        return await compress(reply, http.headers[b"accept-encoding"])
    return reply


def _json_length(http: HttpRequest) -> int:
    text = http.headers[JSON_LENGTH]
    if not (text.isdigit() and len(text) < 20 and int(text) <= len(http.body)):
        raise InvalidRequest(f"Inference-Header-Content-Length must be from 0 to the body's {len(http.body)} bytes")
    return int(text)


def read_request(request: InferRequest, body: bytes | bytearray, json_length: int) -> Container[str]:
    """Fill `request` from the body, and return the names of the outputs that the caller wants as binary data."""
    view = memoryview(body)
    if json_length > _INLINE_JSON_BYTES:
        document = parse_leaving_arrays(body, json_length)
    else:
        document = json_values.parse(view[:json_length])
    if type(document) is not dict or type(inputs := document.get("inputs")) is not list:
        raise InvalidRequest("the request must be a JSON object with a list of 'inputs'")

    blobs = view[json_length:]
    for tensor in inputs:
        blobs = _read_input(request, tensor, blobs)
    if blobs:
        raise InvalidRequest(f"the body ends with {len(blobs)} bytes that no input's 'binary_data_size' accounts for")

    if (request_id := document.get("id")) is not None:
        if type(request_id) not in (str, int):
            raise InvalidRequest(f"'id' must be a string, not {shown(request_id)}")
        request.id = str(request_id)
    all_binary = False
    if "parameters" in document:
        request.read_parameters(parameters := _parameters(document))
        all_binary = _flag(parameters, "binary_data_output", False)
    if outputs := document.get("outputs"):
        return _read_outputs(request, outputs, all_binary)
    return _Everything() if all_binary else ()


def _read_input(request: InferRequest, tensor: Any, blobs: memoryview) -> memoryview:
    """Add one input to `request`, and return the binary data that is left."""
    if type(tensor) is not dict or type(name := tensor.get("name")) is not str:
        raise InvalidRequest("each of 'inputs' must be an object with a 'name', a 'datatype', a 'shape' and 'data'")
    if name in request.inputs:
        raise InvalidRequest(f"input {shown(name)} is given more than once")
    dtype = tensors.dtype_of(name, tensor.get("datatype"))
    shape: Any = tensor.get("shape")
    count = tensors.element_count(name, shape)
    data = tensor.get("data")

    if "parameters" in tensor and "binary_data_size" in (parameters := _parameters(tensor)):
        size = whole_number(parameters, "binary_data_size")
        if data is not None:
            raise InvalidRequest(f"input {shown(name)} has both 'data' and 'binary_data_size'")
        if size > len(blobs):
            raise InvalidRequest(
                f"input {shown(name)} has a 'binary_data_size' of {size}, but only {len(blobs)} bytes are left "
                "after the JSON, whose length the header Inference-Header-Content-Length gives"
            )
        request.inputs[name] = tensors.from_raw(name, dtype, shape, count, blobs[:size])
        return blobs[size:]
    if data is None:
        raise InvalidRequest(f"input {shown(name)} has no 'data'")
    if type(data) is NumberArray:
        request.inputs[name] = data.to_array(name, dtype, shape, count)
    else:
        request.inputs[name] = json_values.to_array(name, dtype, shape, count, data)
    return blobs


def _read_outputs(request: InferRequest, outputs: Any, all_binary: bool) -> set[str]:
    if type(outputs) is not list or not all(type(each) is dict and type(each.get("name")) is str for each in outputs):
        raise InvalidRequest("'outputs' must be a list of objects, each with a 'name'")
    request.outputs = tuple(output["name"] for output in outputs)
    binary = set()
    for output in outputs:
        parameters = _parameters(output)
        if count := whole_number(parameters, "classification"):
            request.top_classes[output["name"]] = count
        if _flag(parameters, "binary_data", all_binary):
            binary.add(output["name"])
    return binary


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    parameters = holder.get("parameters") or {}
    if type(parameters) is not dict:
        raise InvalidRequest(f"'parameters' must be an object, not {shown(parameters)}")
    # Clients that serialise a typed object write null for what is not set.
    parameters = {key: value for key, value in parameters.items() if value is not None}
    tensors.refuse_shared_memory(parameters)
    return parameters


def _flag(parameters: dict[str, Any], key: str, default: bool) -> bool:
    if type(value := parameters.get(key, default)) is not bool:
        raise InvalidRequest(f"parameter '{key}' must be true or false, not {shown(value)}")
    return value


def _read_bare_tensor(request: InferRequest, body: Buffer, model: ServedModel) -> None:
    """A JSON length of 0 means that the whole body is the model's one input, as a batch of one."""
    spec, *others = model.inputs.values()
    shape = [-1] if spec.shape is None else list(spec.shape)
    if shape.count(-1) > 1 and shape[0] == -1:
        shape[0] = 1
    if others or shape.count(-1) > 1:
        raise InvalidRequest("a body with no JSON needs a model with one input that has at most one free dimension")
    dtype = DTYPES[spec.datatype]
    if dtype.hasobject:
        shape = [abs(size) for size in shape]
        request.inputs[spec.name] = tensors.from_texts(spec.name, shape, math.prod(shape), [body])
        return
    free_size = len(body) // (dtype.itemsize * abs(math.prod(shape)) or 1)
    shape = [free_size if size == -1 else size for size in shape]
    request.inputs[spec.name] = tensors.from_raw(spec.name, dtype, shape, math.prod(shape), body)


def _write_short_json(response: InferResponse) -> Reply | None:
    """The usual reply, made by filling in a form. None if an output is long."""
    layout, texts = [], []
    for name, array in response.outputs.items():
        if array.size > json_values.PIECE:
            return None
        layout.append((name, array.dtype, array.shape))
        texts.append(json_values.from_array(array))
    texts.append(b',"id":' + orjson.dumps(response.id) if response.id else b"")
    return Reply(200, JSON_HEADERS, (_form(response.model, response.version, *layout) % tuple(texts),))


@lru_cache(maxsize=1024)
def _form(model: str, version: str, *layout: tuple[str, np.dtype, tuple[int, ...]]) -> bytes:
    """A reply's text, with %b for each output's data and then for the id."""
    outputs = [_describe(*output) | {"data": _GAP} for output in layout]
    text = orjson.dumps({"model_name": model, "model_version": version, "outputs": outputs})
    return text.replace(b"%", b"%%").replace(b"\0", b"%b")[:-1] + b"%b}"


def _describe(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"name": name, "datatype": DATATYPES[dtype], "shape": shape}


async def write_response(response: InferResponse, binary_outputs: Container[str]) -> Reply:
    outputs: list[dict[str, Any]] = []
    blobs: list[Buffer] = []
    long_arrays: list[np.ndarray] = []
    for name, array in response.outputs.items():
        output = _describe(name, array.dtype, array.shape)
        if name in binary_outputs:
            slow = tensors.is_slow_to_encode((array,))
            blobs.append(await asyncio.to_thread(tensors.to_raw, array) if slow else tensors.to_raw(array))
            output["parameters"] = {"binary_data_size": len(blobs[-1])}
        elif array.size <= json_values.PIECE:
            output["data"] = orjson.Fragment(json_values.from_array(array))
        else:
            output["data"] = _GAP
            long_arrays.append(array)
        outputs.append(output)

    document = {"model_name": response.model, "model_version": response.version, "outputs": outputs}
    if response.id:
        document["id"] = response.id
    text = orjson.dumps(document)
    parts = await _fill_gaps(text, long_arrays) if long_arrays else [text]
    if not blobs:
        return Reply(200, JSON_HEADERS, parts)
    headers = ((b"content-type", b"application/octet-stream"), (JSON_LENGTH, b"%d" % sum(map(len, parts))))
    return Reply(200, headers, [*parts, *blobs])


_GAP = orjson.Fragment(b"\0")  # a byte that JSON text never holds


async def _fill_gaps(text: bytes, arrays: list[np.ndarray]) -> list[bytes]:
    """Encode in turns on the event loop. A thread would be worse for other callers, as it would hold the GIL."""
    first, *rest = text.split(b"\0")
    parts = [first]
    for array, after in zip(arrays, rest):
        for piece in json_values.pieces_from_array(array):
            parts.append(piece)
            await asyncio.sleep(0)
        parts.append(after)
    return parts
