"""The infer call over gRPC, unary and streamed."""

import asyncio
import time
from collections import deque
from functools import lru_cache
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from trunkline_server.api import tensors
from trunkline_server.api.core import Core
from trunkline_server.api.gate import Gate
from trunkline_server.api.tensors import shown
from trunkline_server.errors import InvalidRequest, ServerError, TooLarge, Unauthenticated, as_server_error
from trunkline_server.protos import message_class
from trunkline_server.request import DATATYPES, InferRequest, InferResponse, whole_number

INFER_REQUEST = message_class("inference.ModelInferRequest")
_Response = message_class("inference.ModelInferResponse")
_StreamResponse = message_class("inference.ModelStreamInferResponse")

_INLINE_BYTES = 1 << 20
_MAX_TENSORS = 1 << 14
# For each datatype, its field of InferTensorContents and the type of that field.
_CONTENTS: dict[str, tuple[str, type]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "INT64": ("int64_contents", np.int64),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", object),
}


async def infer(core: Core, message: Any, size: int, deadline: float | None, streamed: bool) -> bytes:
    """Answer a ModelInferRequest that took `size` bytes on the wire, with the serialised reply."""
    request = read_request(message) if size <= _INLINE_BYTES else await asyncio.to_thread(read_request, message)
    request.deadline = deadline
    response = await core.infer(request)
    if tensors.is_slow_to_encode(response.outputs.values()):
        return await asyncio.to_thread(write_response, response, streamed)
    return write_response(response, streamed)


def deadline_of(context: grpc.aio.ServicerContext) -> float | None:
    remaining = context.time_remaining()
    return None if remaining is None else time.monotonic() + remaining


def headers_of(context: grpc.aio.ServicerContext) -> dict[bytes, bytes]:
    """A call's metadata in the form of HTTP's headers, less its binary entries."""
    return {key.encode(): value.encode() for key, value in context.invocation_metadata() or () if type(value) is str}


def read_parameters(parameters: Any) -> dict[str, Any]:
    """A map of InferParameter or ModelRepositoryParameter, as plain values."""
    choices = ((key, parameters[key].WhichOneof("parameter_choice")) for key in parameters)
    values = {key: getattr(parameters[key], choice) for key, choice in choices if choice}
    tensors.refuse_shared_memory(values)
    return values


def read_request(message: Any) -> InferRequest:
    request = InferRequest(message.model_name, message.model_version, {}, id=message.id)
    # Slices, because each element read becomes a Python object, and two bytes of a message can make an element.
    inputs, outputs = message.inputs[: _MAX_TENSORS + 1], message.outputs[: _MAX_TENSORS + 1]
    if len(inputs) + len(outputs) > _MAX_TENSORS:
        raise TooLarge(f"a request may name at most {_MAX_TENSORS} inputs and outputs")
    blobs = message.raw_input_contents
    for position, tensor in enumerate(inputs):
        name, shape = tensor.name, tensor.shape[: tensors.MAX_RANK + 1]
        if name in request.inputs:
            raise InvalidRequest(f"input {shown(name)} is given more than once")
        dtype, count = tensors.dtype_of(name, tensor.datatype), tensors.element_count(name, shape)
        if len(blobs) != len(inputs):
            tensors.refuse_shared_memory(tensor.parameters)
            if blobs:
                raise InvalidRequest(f"the request has {len(inputs)} inputs but {len(blobs)} raw_input_contents")
            request.inputs[name] = _from_contents(tensor, dtype, shape, count)
        elif tensor.HasField("contents") and tensor.contents.ByteSize():
            raise InvalidRequest(f"input {shown(name)} has both contents and raw_input_contents")
        else:
            request.inputs[name] = tensors.from_raw(name, dtype, shape, count, blobs[position])
    if parameters := message.parameters:
        request.read_parameters(read_parameters(parameters))
    if outputs:
        request.outputs = tuple([output.name for output in outputs])
        for output in outputs:
            if output.parameters and (count := whole_number(read_parameters(output.parameters), "classification")):
                request.top_classes[output.name] = count
    return request


def _from_contents(tensor: Any, dtype: np.dtype, shape: list[int], count: int) -> np.ndarray:
    if tensor.datatype not in _CONTENTS:
        raise InvalidRequest(f"input {shown(tensor.name)} is {tensor.datatype}, so it must be in raw_input_contents")
    field, field_type = _CONTENTS[tensor.datatype]
    values = getattr(tensor.contents, field)
    if len(values) != count:
        raise InvalidRequest(f"{tensors.wrong_count(tensor.name, shape, len(values))}, in {field}")
    if dtype.hasobject:
        return tensors.from_texts(tensor.name, shape, count, values[:])
    return tensors.narrow(tensor.name, np.array(values, field_type), dtype).reshape(shape)


def write_response(response: InferResponse, streamed: bool) -> bytes:
    layout = tuple([(name, array.dtype, array.shape) for name, array in response.outputs.items()])
    head = _response_head(response.model, response.version, layout, streamed)
    message = (_StreamResponse if streamed else _Response).FromString(head)
    inner = message.infer_response if streamed else message
    if response.id:
        inner.id = response.id
    # Always raw: tritonclient does not read typed contents.
    inner.raw_output_contents.extend([tensors.to_raw(array) for array in response.outputs.values()])
    return message.SerializeToString()


@lru_cache(maxsize=1024)
def _response_head(model: str, version: str, layout: tuple[tuple[str, np.dtype, Any], ...], streamed: bool) -> bytes:
    """All of a reply but its id and data. Parsing this is several times faster than building it field by field."""
    outputs = [{"name": name, "datatype": DATATYPES[dtype], "shape": shape} for name, dtype, shape in layout]
    message = _Response(model_name=model, model_version=version, outputs=outputs)
    if streamed:
        message.parameters["triton_final_response"].bool_param = True
        message = _StreamResponse(infer_response=message)
    return message.SerializeToString()


class InferStream:
    """One ModelStreamInfer call. Its requests run side by side, so that they can share batches, and are answered in
    the order of arrival. With `window` of them unanswered it stops reading, and flow control holds the caller back.
    """

    def __init__(self, core: Core, gate: Gate, context: grpc.aio.ServicerContext, window: int) -> None:
        self._core = core
        self._gate = gate
        self._context = context
        self._window = window
        # A queue and a semaphore would do, at the cost of decoding a small request.
        self._unanswered: deque[asyncio.Task[bytes | ServerError]] = deque()
        self._has_work, self._has_room = asyncio.Event(), asyncio.Event()
        self._deadline = deadline_of(context)
        self._headers = headers_of(context)
        self._errors_end_it = self._headers.get(b"triton_grpc_error") == b"true"

    async def run(self) -> None:
        reader, unanswered = asyncio.create_task(self._read()), self._unanswered
        reader.add_done_callback(lambda _: self._has_work.set())
        try:
            while unanswered or not reader.done():
                if not unanswered:
                    self._has_work.clear()
                    await self._has_work.wait()
                    continue
                if isinstance(reply := await unanswered[0], ServerError):
                    raise reply
                await self._context.write(reply)
                unanswered.popleft()
                self._has_room.set()
            await reader
        finally:
            for task in reader, *unanswered:
                task.cancel()

    async def _read(self) -> None:
        create_task = asyncio.get_running_loop().create_task
        while (data := await self._context.read()) is not grpc.aio.EOF:
            self._unanswered.append(create_task(self._answer(data)))
            self._has_work.set()
            if len(self._unanswered) == self._window:
                self._has_room.clear()
                await self._has_room.wait()

    async def _answer(self, data: bytes) -> bytes | ServerError:
        """Each message is a call of its own, so a key that is withdrawn ends the streams that were opened with it."""
        message, gate = None, self._gate
        try:
            if not gate.watchful:
                return await infer(self._core, message := parse(INFER_REQUEST, data), len(data), self._deadline, True)
            with gate.attend(gate.begin(self._headers), "grpc", "ModelStreamInfer", self._headers):
                return await infer(self._core, message := parse(INFER_REQUEST, data), len(data), self._deadline, True)
        except Exception as error:
            failure = as_server_error(error)
        if self._errors_end_it or isinstance(failure, Unauthenticated):
            return failure
        inner = {"id": message.id if message else "", "parameters": {"triton_final_response": {"bool_param": True}}}
        return _StreamResponse(error_message=str(failure), infer_response=inner).SerializeToString()


def parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the message is not a valid {kind.DESCRIPTOR.name}") from None
