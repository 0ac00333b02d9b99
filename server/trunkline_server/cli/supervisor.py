"""`--workers N`: starts the serving processes, replaces those that die, and keeps them one server."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from prometheus_client import Metric, generate_latest

import trunkline as rt
from trunkline.weights import mapped
from trunkline_server.api import Listeners
from trunkline_server.api.http.operations import Operations
from trunkline_server.api.listeners import bind
from trunkline_server.cli.link import Handlers, Link, LinkClosed
from trunkline_server.cli.process import StartupError, announce
from trunkline_server.cli.totals import Series, add_metrics, counted
from trunkline_server.errors import NotFound, ServerError
from trunkline_server.settings import ServerSettings

logger = logging.getLogger("trunkline")

_REPORT_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 30.0
_EXIT_MARGIN_SECONDS = 5.0

Command = tuple[str, str, Any]
"""Load or unload, the model's name, and the call's one parameter."""


@dataclass(eq=False)
class _Child:
    process: asyncio.subprocess.Process
    link: Link = field(init=False)
    joined: bool = False
    """Whether it has caught up with the control calls, and so gets the new ones."""
    serving: asyncio.Event = field(default_factory=asyncio.Event)
    last_metrics: list[Metric] = field(default_factory=list)
    silent_since: float = math.inf


class Supervisor:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._children: set[_Child] = set()
        self._journal: list[Command] = []
        self._controlling = asyncio.Lock()
        self._departed: Counter[Series] = Counter()
        self._warm = asyncio.Event()

    async def run(self, stop: asyncio.Event) -> None:
        listeners = Listeners(self._settings)
        with contextlib.ExitStack() as reservations:
            try:
                ports = {kind: self._reserve(kind, reservations) for kind in ("http", "grpc", "metrics")}
                if ports["metrics"] is not None:
                    operations = Operations(self._settings, self._render_metrics, partial(self._health, stop))
                    listeners.open_http("metrics", ports["metrics"], operations.respond)
            except OSError as error:
                raise StartupError(str(error)) from None
            announce(self._settings, ports)
            keepers = [
                asyncio.create_task(self._keep(slot, each, stop)) for slot, each in enumerate(self._shares(ports))
            ]
            try:
                ended, _ = await asyncio.wait(
                    [*keepers, asyncio.create_task(stop.wait())], return_when=asyncio.FIRST_COMPLETED
                )
                for task in ended:
                    task.result()
            finally:
                stop.set()
                await self._stop_children()
                await listeners.stop(0)

    def _reserve(self, kind: str, reservations: contextlib.ExitStack) -> int | None:
        """Sharing a port would hide that another server has it, so first bind it alone."""
        settings = self._settings
        if not getattr(settings, f"allow_{kind}"):
            return None
        purpose = {"http": "HTTP", "grpc": "gRPC"}.get(kind, kind)
        with bind(settings.model_copy(update={"workers": 1}), purpose, getattr(settings, f"{kind}_port")) as alone:
            port = alone.getsockname()[1]
        reservations.enter_context(bind(settings, purpose, port, listen=False))
        return port

    def _shares(self, ports: dict[str, int | None]) -> Iterator[ServerSettings]:
        settings = self._settings
        each, spare = divmod(settings.threads or rt.default_thread_count(), settings.workers)
        if not each:
            logger.warning("there are more workers than cores, so an urgent request may wait for another worker's run")
        common = {
            "http_port": ports["http"] or 0,
            "grpc_port": ports["grpc"] or 0,
            "allow_metrics": False,
            "max_queued_bytes": settings.max_queued_bytes // settings.workers,
        }
        for slot in range(settings.workers):
            yield settings.model_copy(update=common | {"threads": max(each + (slot < spare), 1)})

    async def _keep(self, slot: int, settings: ServerSettings, stop: asyncio.Event) -> None:
        """Keep one worker alive. The first loads alone, filling the caches that the others then use."""
        pause = 0.0
        while not stop.is_set():
            child = await self._spawn(settings, first=slot == 0 and not self._warm.is_set())
            if stop.is_set():
                child.process.terminate()
            status = await child.process.wait()
            self._children.discard(child)
            self._departed.update(counted(child.last_metrics))
            if stop.is_set():
                return
            if not self._warm.is_set():
                raise StartupError(f"a worker stopped during start-up, with status {status}")
            pause = 0.0 if child.serving.is_set() else min(2 * pause + 0.5, _LONGEST_PAUSE_SECONDS)
            logger.error("worker stopped with status %d; starting another", status, extra={"pid": child.process.pid})
            await asyncio.sleep(pause)

    async def _spawn(self, settings: ServerSettings, first: bool) -> _Child:
        ours, theirs = socket.socketpair()
        with theirs:
            # Spawned, since gRPC does not survive a fork; in a session of its own, so that Ctrl-C reaches only us.
            command = [sys.executable, "-P", "-m", "trunkline_server.cli.worker", str(theirs.fileno())]
            environment = {mapped.SWITCH: "1", **os.environ}  # one copy of the weights, unless the operator says no
            process = await asyncio.create_subprocess_exec(
                *command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
            )
        child = _Child(process)

        async def tell_settings() -> tuple[ServerSettings, bool]:
            return settings, first

        handlers: Handlers = {
            "settings": tell_settings,
            "warm": self._warm.wait,
            "join": partial(self._join, child),
            "serving": partial(self._on_serving, child),
            "control": self._control,
            "statistics": partial(self._ask_all, "statistics"),
            "activity": partial(self._ask_all, "activity"),
        }
        child.link = await Link.over(ours, handlers)
        self._children.add(child)
        return child

    async def _join(self, child: _Child) -> None:
        async with self._controlling:
            for command in self._journal:
                with contextlib.suppress(ServerError):  # the worker has logged it, and its index shows it
                    await child.link.call("control", *command)
            child.joined = True

    async def _on_serving(self, child: _Child, ready: bool) -> None:
        child.serving.set()
        self._warm.set()
        logger.info("worker serving", extra={"pid": child.process.pid})
        if ready and sum(each.serving.is_set() for each in self._children) == self._settings.workers:
            logger.info("ready", extra={"workers": self._settings.workers})

    async def _control(self, *command: Any) -> None:
        """One worker after another: the first fills the caches, and only one at a time is busy loading."""
        async with self._controlling:
            failure = None
            for child in [child for child in self._children if child.joined]:
                try:
                    await child.link.call("control", *command)
                except LinkClosed:
                    continue  # its replacement reads the journal
                except NotFound:
                    raise
                except ServerError as error:
                    failure = error
            if failure:
                raise failure
            self._journal = [*(earlier for earlier in self._journal if earlier[:2] != command[:2]), command]

    async def _ask(self, child: _Child, what: str) -> Any:
        with contextlib.suppress(LinkClosed, TimeoutError):
            return await asyncio.wait_for(child.link.call(what), _REPORT_SECONDS)
        return None

    async def _ask_all(self, what: str) -> list[Any]:
        answers = await asyncio.gather(*(self._ask(child, what) for child in self._children if child.joined))
        return [answer for answer in answers if answer is not None]

    async def _health(self, stop: asyncio.Event) -> dict[str, bool]:
        """A worker that is slow to answer may only be busy; one that stays silent is hung."""
        children, live = [child for child in self._children if child.joined], True
        reports = await asyncio.gather(*(self._ask(child, "health") for child in children))
        for child, report in zip(children, reports):
            child.silent_since = math.inf if report else min(child.silent_since, time.monotonic())
            live &= report["live"] if report else time.monotonic() - child.silent_since < self._settings.hang_secs
        return {"live": live, "ready": not stop.is_set() and any(report and report["ready"] for report in reports)}

    async def _render_metrics(self) -> bytes:
        children = [child for child in self._children if child.joined]
        for child, report in zip(children, await asyncio.gather(*(self._ask(child, "metrics") for child in children))):
            child.last_metrics = report or child.last_metrics
        workers = Metric("trunkline_workers", "Worker processes that take requests", "gauge")
        workers.add_sample("trunkline_workers", {}, sum(child.serving.is_set() for child in self._children))
        families = add_metrics([child.last_metrics for child in self._children], self._departed)
        return generate_latest(_Families([*families, workers]))

    async def _stop_children(self) -> None:
        processes = [child.process for child in self._children]
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
        allowed = self._settings.shutdown_delay_secs + self._settings.exit_timeout_secs + _EXIT_MARGIN_SECONDS
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(process.wait() for process in processes)), allowed)
        for process in processes:
            if process.returncode is None:
                process.kill()


@dataclass
class _Families:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families
