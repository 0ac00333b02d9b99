"""The protocol's calls, free of any transport. HTTP and gRPC only translate to and from these."""

import asyncio
from collections.abc import Mapping
from typing import Any

from trunkline.version import __version__
from trunkline_server.api.classification import top_classes
from trunkline_server.api.signature import conform
from trunkline_server.calls import require
from trunkline_server.errors import InvalidRequest, Unsupported
from trunkline_server.repository import Repository, ServedModel
from trunkline_server.request import InferRequest, InferResponse, Tensors, TensorSpec
from trunkline_server.scheduler import Scheduler

EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "statistics",
)


class Core:
    """Calls other than `infer` return the protocol's JSON form, whose keys are also its protobuf field names."""

    def __init__(self, repository: Repository, scheduler: Scheduler) -> None:
        self.repository = repository
        self._scheduler = scheduler

    async def infer(self, request: InferRequest) -> InferResponse:
        """Cancelling this call withdraws the request from the queue, or stops its compute."""
        model = await self.repository.resolve(request.model, request.version)
        try:
            conform(request, model)
        except InvalidRequest:
            model.stats.count_failure()
            raise
        outputs = await model.infer(request)
        if request.top_classes:
            outputs = await asyncio.to_thread(_classify, outputs, request.top_classes, model)
        return InferResponse(model.name, model.version, outputs, request.id)

    def live(self) -> bool:
        return self._scheduler.live()

    def ready(self) -> bool:
        return self.repository.ready

    async def health(self) -> dict[str, bool]:
        return {"live": self.live(), "ready": self.ready()}

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "trunkline", "version": __version__, "extensions": list(EXTENSIONS)}

    def model_ready(self, name: str, version: str) -> bool:
        return self.repository.is_ready(name, version)

    async def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        model = await self.repository.resolve(name, version)
        return {
            "name": model.name,
            "versions": [version] if version else self.repository.versions(name) or [model.version],
            "platform": model.platform,
            "inputs": [_describe(spec) for spec in model.inputs.values()],
            "outputs": [_describe(spec) for spec in model.outputs.values()],
        }

    async def model_config(self, name: str, version: str) -> dict[str, Any]:
        return (await self.repository.resolve(name, version)).triton_config()

    async def statistics(self, name: str, version: str) -> dict[str, Any]:
        if not name:
            models = self.repository.models()
        else:
            versions = [version] if version else self.repository.versions(name) or [""]
            models = [self.repository.get(name, each) for each in versions]
        return {"model_stats": await self.repository.statistics(models)}

    def index(self, only_ready: bool) -> list[dict[str, Any]]:
        return [
            {"name": entry.name, "state": entry.state, "reason": entry.reason}
            | ({"version": entry.version} if entry.version else {})
            for entry in self.repository.index()
            if entry.state == "READY" or not only_ready
        ]

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        require("admin", "loading a model")
        if any(key.startswith("file:") for key in parameters):
            raise Unsupported("uploading model files is not supported; put them in the repository, then ask to load")
        config = parameters.get("config")
        if config is not None and not isinstance(config, str):
            raise InvalidRequest("parameter 'config' must be a string that holds the model's configuration as JSON")
        await self.repository.load(name, config)

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        require("admin", "unloading a model")
        await self.repository.unload(name, parameters.get("unload_dependents") is True)


def _describe(spec: TensorSpec) -> dict[str, Any]:
    described = {"name": spec.name, "datatype": spec.datatype, "shape": [-1] if spec.shape is None else [*spec.shape]}
    return described | ({"labels": list(spec.labels)} if spec.labels else {})


def _classify(outputs: Tensors, counts: Mapping[str, int], model: ServedModel) -> Tensors:
    return outputs | {
        name: top_classes(name, outputs[name], count, model.outputs[name].labels, model.has_batch_axis)
        for name, count in counts.items()
    }
