"""The gRPC services: inference, health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from trunkline_server import protos
from trunkline_server.api import tensors
from trunkline_server.api.core import Core
from trunkline_server.api.gate import REQUEST_ID, Gate
from trunkline_server.api.grpc.infer import (
    INFER_REQUEST,
    InferStream,
    deadline_of,
    headers_of,
    infer,
    parse,
    read_parameters,
)
from trunkline_server.errors import Unsupported, as_server_error

Context: TypeAlias = grpc.aio.ServicerContext
Call: TypeAlias = Callable[[Any, Context], Awaitable[bytes | None]]

_SERVICE = protos.POOL.FindServiceByName("inference.GRPCInferenceService")
_MAX_DETAILS = 2000  # they travel in a header, which clients limit to 8 KiB
_HEALTH_WATCH_SECONDS = 0.5
_PROBES = ("ServerLive", "ServerReady")


def add_services(servers: list[grpc.aio.Server], core: Core, gate: Gate, stream_window: int) -> None:
    async def model_infer(data: bytes, context: Context) -> bytes:
        return await infer(core, parse(INFER_REQUEST, data), len(data), deadline_of(context), streamed=False)

    async def model_stream_infer(_: Any, context: Context) -> None:
        if gate.keys:
            gate.keys.identify(headers_of(context))
        await InferStream(core, gate, context, stream_window).run()

    calls = {"ModelInfer": model_infer} | _small_calls(core) | _refusals()
    if gate.watchful:
        calls = {name: _attended(gate, name, call) for name, call in calls.items()}
    handlers = {name: grpc.unary_unary_rpc_method_handler(_entry(call)) for name, call in calls.items()}
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(_entry(model_stream_infer))
    names, pool = _reflected_services()
    for server in servers:
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(_Health(core), server)
        reflection.enable_server_reflection(names, server, pool)


def _entry(call: Call) -> Call:
    """Where every call of the inference service enters, and where its failure becomes a status."""

    async def handle(request: Any, context: Context) -> bytes | None:
        try:
            return await call(request, context)
        except Exception as error:
            failure = as_server_error(error)
        await context.abort(grpc.StatusCode[failure.grpc_status], str(failure)[:_MAX_DETAILS])
        return None

    return handle


def _attended(gate: Gate, name: str, answer: Call) -> Call:
    async def handle(request: Any, context: Context) -> bytes | None:
        call = gate.begin(headers := headers_of(context))
        context.set_trailing_metadata(((REQUEST_ID.decode(), call.request_id),))
        with gate.attend(call, "grpc", name, headers, public=name in _PROBES):
            return await answer(request, context)

    return handle


def _small_calls(core: Core) -> dict[str, Call]:
    """Each takes its request message and gives the fields of its reply."""

    async def model_config(request: Any) -> dict[str, Any]:
        return {"config": await core.model_config(request.name, request.version)}

    # KServe's client has the model's name where Triton's has the repository's.
    async def load(request: Any) -> dict[str, Any]:
        await core.load(name := request.model_name or request.repository_name, read_parameters(request.parameters))
        return {"model_name": name, "is_loaded": True}

    async def unload(request: Any) -> dict[str, Any]:
        await core.unload(name := request.model_name or request.repository_name, read_parameters(request.parameters))
        return {"model_name": name, "is_unloaded": True}

    answers: dict[str, Callable[[Any], Any]] = {
        "ServerLive": lambda _: {"live": core.live()},
        "ServerReady": lambda _: {"ready": core.ready()},
        "ServerMetadata": lambda _: core.server_metadata(),
        "ModelReady": lambda request: {"ready": core.model_ready(request.name, request.version)},
        "ModelMetadata": lambda request: core.model_metadata(request.name, request.version),
        "ModelConfig": model_config,
        "ModelStatistics": lambda request: core.statistics(request.name, request.version),
        "RepositoryIndex": lambda request: {"models": core.index(request.ready)},
        "RepositoryModelLoad": load,
        "RepositoryModelUnload": unload,
        "SystemSharedMemoryStatus": lambda _: {},
        "CudaSharedMemoryStatus": lambda _: {},
    }
    return {name: _translated(name, answer) for name, answer in answers.items()}


def _translated(method_name: str, answer: Callable[[Any], Any]) -> Call:
    method = _SERVICE.methods_by_name[method_name]
    request_kind = protos.message_class(method.input_type.full_name)
    reply_kind = protos.message_class(method.output_type.full_name)

    async def call(data: bytes, _: Context) -> bytes:
        fields = answer(parse(request_kind, data))
        if not isinstance(fields, dict):
            fields = await fields
        return json_format.ParseDict(fields, reply_kind(), ignore_unknown_fields=True).SerializeToString()

    return call


def _refusals() -> dict[str, Call]:
    """Triton's calls that this server lacks, answered with the reason in place of gRPC's "Method not found"."""

    async def shared_memory(*_: Any) -> None:
        raise tensors.shared_memory_refusal()

    async def remote_settings(*_: Any) -> None:
        raise Unsupported("logging and tracing are set when the server starts, not through the protocol")

    names = [f"{kind}SharedMemory{action}" for kind in ("System", "Cuda") for action in ("Register", "Unregister")]
    return {**dict.fromkeys(names, shared_memory), "TraceSetting": remote_settings, "LogSettings": remote_settings}


class _Health(health_pb2_grpc.HealthServicer):
    """Readiness under any service name, as in Triton; and liveness under the name "liveness"."""

    def __init__(self, core: Core) -> None:
        self._core = core

    async def Check(self, request: Any, context: Context) -> Any:
        healthy = self._core.live() if request.service == "liveness" else self._core.ready()
        return health_pb2.HealthCheckResponse(status="SERVING" if healthy else "NOT_SERVING")

    async def Watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        told = None
        while True:
            if (status := await self.Check(request, context)) != told:
                yield (told := status)
            if self._core.repository.draining:
                return  # an open watch would hold up the shutdown
            await asyncio.sleep(_HEALTH_WATCH_SECONDS)


def _reflected_services() -> tuple[list[str], descriptor_pool.DescriptorPool]:
    pool = descriptor_pool.DescriptorPool()
    files = [*_SERVICE.file.dependencies, _SERVICE.file, health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR]
    for file in files:
        pool.Add(descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb))
    return [service.full_name for file in files for service in file.services_by_name.values()], pool
