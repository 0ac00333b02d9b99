"""One of several serving processes. The supervisor starts it with the number of its end of their link."""

import asyncio
import socket
import sys
from typing import Any

from trunkline_server.cli import process
from trunkline_server.cli.link import Link
from trunkline_server.cli.server import Server
from trunkline_server.cli.totals import add_statistics
from trunkline_server.repository import Repository, ServedModel
from trunkline_server.scheduler import Scheduler
from trunkline_server.settings import ServerSettings


class SharedRepository(Repository):
    """Sends control calls by way of the supervisor, which has every worker carry them out in one order."""

    def __init__(self, settings: ServerSettings, scheduler: Scheduler, link: Link) -> None:
        super().__init__(settings, scheduler)
        self._link = link

    async def load(self, name: str, config_json: str | None = None) -> None:
        self.check_control()
        await self._link.call("control", "load", name, config_json)

    async def unload(self, name: str, unload_dependents: bool = False) -> None:
        self.check_control()
        await self._link.call("control", "unload", name, unload_dependents)

    async def carry_out(self, action: str, name: str, detail: Any) -> None:
        await (super().load if action == "load" else super().unload)(name, detail)

    async def activity(self) -> list[dict[str, Any]]:
        return [level for levels in await self._link.call("activity") for level in levels]

    async def statistics(self, models: list[ServedModel]) -> list[dict[str, Any]]:
        everyone = [entry for entries in await self._link.call("statistics") for entry in entries]
        return [
            add_statistics(
                [entry for entry in everyone if (entry["name"], entry["version"]) == (model.name, model.version)]
            )
            or model.stats.statistics()
            for model in models
        ]


class Worker(Server):
    repository: SharedRepository

    def __init__(self, settings: ServerSettings, link: Link, first: bool) -> None:
        self._link = link
        self._first = first
        super().__init__(settings)

    def make_repository(self) -> Repository:
        return SharedRepository(self.settings, self.scheduler, self._link)

    async def start(self) -> None:
        """Only the first worker listens while it loads: any other would draw requests that its peers can answer."""
        if self._first:
            await self.listen()
        else:
            await self._link.call("warm")
        await self.load_models()
        await self._link.call("join")
        if not self._first:
            await self.listen()
        await self._link.call("serving", self.repository.ready)

    async def report_health(self) -> dict[str, bool]:
        return {"live": self.scheduler.live(), "ready": self.repository.ready}

    async def report_activity(self) -> list[dict[str, Any]]:
        return self.metrics.by_priority()["levels"]

    async def report_metrics(self) -> list[Any]:
        return list(self.metrics.registry.collect())

    async def report_statistics(self) -> list[dict[str, Any]]:
        return [model.stats.statistics() for model in self.repository.models()]


async def _main(stop: asyncio.Event) -> None:
    handlers: dict[str, Any] = {}
    link = await Link.over(socket.socket(fileno=int(sys.argv[1])), handlers)
    link.closed.add_done_callback(lambda _: stop.set())  # a worker never outlives its supervisor
    settings, first = await link.call("settings")
    process.configure_logs(settings)
    worker = Worker(settings, link, first)
    handlers.update(
        control=worker.repository.carry_out,
        metrics=worker.report_metrics,
        statistics=worker.report_statistics,
        activity=worker.report_activity,
        health=worker.report_health,
    )
    await worker.run(stop)


if __name__ == "__main__":
    process.run(_main)
