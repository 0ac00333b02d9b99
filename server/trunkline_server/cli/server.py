"""One serving process, from opening its ports to draining them."""

import asyncio
import contextlib
import gc
import logging

from prometheus_client import Gauge

from trunkline_server import api
from trunkline_server.cli.process import StartupError, announce
from trunkline_server.repository import Repository, RepositoryError
from trunkline_server.repository.memory import fit_tensor_limit, keep_request_memory
from trunkline_server.scheduler import Scheduler, SchedulerLimits
from trunkline_server.settings import ServerSettings, memory_limit
from trunkline_server.telemetry import Metrics

logger = logging.getLogger("trunkline")

_CANCELLATION_SECONDS = 2.0
_YOUNG_OBJECTS = 10_000
"""At Python's 700, one batch of waiting requests sets off a garbage collection, which finds nothing to free."""


class Server:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        limits = SchedulerLimits(
            threads=settings.threads,
            max_queued_seconds=settings.max_queued_secs,
            max_queued_bytes=settings.max_queued_bytes,
            guaranteed_share=settings.guaranteed_share,
            hang_seconds=settings.hang_secs,
        )
        self.scheduler = Scheduler(self.metrics, limits)
        self.repository = self.make_repository()
        self.repository.preparations.append(api.TextModel.prepare)
        self.listeners: api.Listeners | None = None
        fit_tensor_limit()
        self._publish_health()

    def _publish_health(self) -> None:
        for name, text, read in (
            ("ready", "1 if the readiness check passes", lambda: self.repository.ready),
            ("hung", "1 if the liveness check fails", lambda: not self.scheduler.live()),
            ("failed_models", "Models whose last load failed", lambda: len(self.repository.failures())),
            ("memory_limit_bytes", "The container's memory, or else the host's", memory_limit),
        ):
            Gauge(f"trunkline_{name}", text, registry=self.metrics.registry).set_function(read)

    def make_repository(self) -> Repository:
        return Repository(self.settings, self.scheduler)

    async def run(self, stop: asyncio.Event) -> None:
        # What the imports made lives for ever; this keeps it out of the collections that pause requests.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        starting = asyncio.create_task(self.start())
        stopping = asyncio.create_task(stop.wait())
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
        keeping = asyncio.create_task(keep_request_memory(self.metrics))  # not sooner, or it keeps what loading freed
        await stopping
        keeping.cancel()
        await self.drain()

    async def start(self) -> None:
        """The ports open first: a taken one is found at once, and liveness answers while models compile."""
        listeners = await self.listen()
        ports = {"http": listeners.http_port, "grpc": listeners.grpc_port, "metrics": listeners.metrics_port}
        announce(self.settings, ports)
        await self.load_models()
        if self.repository.ready:
            logger.info("ready", extra={"models": len({model.name for model in self.repository.models()})})

    async def listen(self) -> api.Listeners:
        try:
            self.listeners = await api.start(self.repository, self.scheduler, self.metrics, self.settings)
        except OSError as error:
            raise StartupError(str(error)) from None
        return self.listeners

    async def load_models(self) -> None:
        repository = self.repository
        try:
            await repository.start()
        except RepositoryError as error:
            raise StartupError(str(error)) from None
        failed = ", ".join(repository.failures())
        if failed and self.settings.exit_on_error:
            raise StartupError(f"failed to load: {failed}")
        if not repository.index():
            logger.warning("found no model: a folder holds NAME.onnx, NAME/model.onnx or NAME/VERSION/model.onnx")
        if failed and not repository.ready:
            logger.warning("serving the other models, but not ready until these load or are removed: %s", failed)

    async def drain(self) -> None:
        self.repository.draining = True
        if self.listeners is not None:
            logger.info("shutting down")
            # A load balancer needs a moment to see that readiness has dropped.
            await asyncio.sleep(self.settings.shutdown_delay_secs)
            await self.listeners.stop(self.settings.exit_timeout_secs)
        await self.repository.close()
        with contextlib.suppress(TimeoutError):  # whatever still runs has lost its caller
            await asyncio.wait_for(self.scheduler.close(), _CANCELLATION_SECONDS)
