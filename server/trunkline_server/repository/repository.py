"""The models of a server: look-up for requests, control for operators, and following the files."""

import asyncio
import importlib
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from trunkline_server.errors import InvalidRequest, NotFound, Unavailable
from trunkline_server.repository.config import StepConfig
from trunkline_server.repository.discovery import ModelSource, Root, discover
from trunkline_server.repository.ensemble import group_label
from trunkline_server.repository.errors import RepositoryError
from trunkline_server.repository.files import Stamps, stamps
from trunkline_server.repository.fleet import WHOLE_MODEL, Entry, Fleet
from trunkline_server.repository.model import ServedModel
from trunkline_server.repository.stores import Store, open_store
from trunkline_server.scheduler import Scheduler
from trunkline_server.settings import ServerSettings

logger = logging.getLogger("trunkline")

T = TypeVar("T")
MAX_GROUPS = 32
MAX_GROUP_SIZE = 128


@dataclass(frozen=True)
class IndexEntry:
    name: str
    version: str
    state: str
    reason: str = ""


@dataclass(frozen=True)
class _Sighting:
    """A model's files at one look; no source means that they are gone."""

    source: ModelSource | None
    files: Stamps


class Repository:
    """Use it on one event loop. Look-ups never wait; changes run one at a time, and load in a thread."""

    def __init__(self, settings: ServerSettings, scheduler: Scheduler) -> None:
        self.settings = settings
        self.metrics = scheduler.metrics
        self.draining = False
        self.listeners: list[Callable[[], None]] = []
        self._stores: list[Store] = []
        self._fleet = Fleet(settings, scheduler, self._notify)
        self._entries = self._fleet.entries
        self.preparations = self._fleet.preparations
        self._started = False
        self._changing = asyncio.Lock()
        self._scanning = asyncio.Lock()
        self._unsettled: dict[str, _Sighting] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    # Life cycle

    async def start(self) -> None:
        """Load the start-up models. One that fails is logged, and holds back strict readiness."""
        for module in self.settings.operator_modules:
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise RepositoryError(f"cannot import the operator module '{module}': {error}") from None
        self._stores = [open_store(address, self.settings) for address in self.settings.model_repository]
        sources = await self._scan()
        for name in set(self.settings.load_model) - {"*"} - sources.keys():
            raise RepositoryError(f"there is no model '{name}' to load; the repository has: {', '.join(sources)}")
        async with self._changing:
            for source in sources.values():
                entry = self._add(source)
                entry.awaited = entry.wanted
            await self._fleet.settle()
        self._started = True
        self._notify()
        if self.settings.model_control_mode != "none":
            self._spawn(self._keep_polling())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._fleet.close()

    @property
    def ready(self) -> bool:
        if self.draining or not self._started:
            return False
        return not (self.settings.strict_readiness and any(entry.awaited for entry in self._entries.values()))

    # Look-up

    def get(self, name: str, version: str = "") -> ServedModel:
        entry = self._entries.get(name)
        model = entry.pick(version) if entry else None
        if entry is None or model is None:
            raise self._absence(entry, name, version)
        entry.last_used = time.monotonic()
        return model

    async def resolve(self, name: str, version: str = "") -> ServedModel:
        """`get`, after loading the model if it loads on first use, or composing it if `name` is a list: a,b,c."""
        entry = self._entries.get(name)
        if entry is None and "," in name and self._started:
            return await self._resolve_group(name, version)
        if entry and not entry.served and (entry.group or self.settings.load_on_demand) and not entry.failures:
            return await self._change(self._load_for_request(entry, version))
        return self.get(name, version)

    def is_ready(self, name: str, version: str = "") -> bool:
        """Whether a request would be answered, if need be after a load."""
        entry = self._entries.get(name)
        if entry is None:
            return "," in name and all(self.is_ready(*part.partition(":")[::2]) for part in name.split(","))
        if self.settings.load_on_demand and not entry.served and not entry.failures:
            return not version or version in map(str, entry.source.versions)
        return entry.pick(version) is not None

    def versions(self, name: str) -> list[str]:
        return list(self._entries[name].served) if name in self._entries else ["1"] if "," in name else []

    def models(self) -> list[ServedModel]:
        return [model for entry in self._listed() for model in entry.served.values()]

    def index(self) -> list[IndexEntry]:
        rows = []
        for entry in self._listed():
            failures = dict(entry.failures)
            for version in entry.served:
                failure = failures.pop(version, "") or entry.failures.get(WHOLE_MODEL, "")
                rows.append(IndexEntry(entry.name, version, "READY", failure and f"not reloaded: {failure}"))
            if entry.served:
                failures.pop(WHOLE_MODEL, None)
            elif entry.due or entry.loading:
                rows.append(IndexEntry(entry.name, "", "LOADING"))
                continue
            elif not failures:
                failures[WHOLE_MODEL] = "loads on first use" if self.settings.load_on_demand else "unloaded"
            rows.extend(IndexEntry(entry.name, version, "UNAVAILABLE", why) for version, why in failures.items())
        return rows

    async def statistics(self, models: list[ServedModel]) -> list[dict[str, Any]]:
        """Their entries in the statistics extension. A worker's repository adds those of its peers."""
        return [model.stats.statistics() for model in models]

    async def activity(self) -> list[dict[str, Any]]:
        """Cumulative counts by model and priority. A worker's repository lists those of its peers too."""
        return self.metrics.by_priority()["levels"]

    def failures(self) -> dict[str, str]:
        return {entry.name: entry.failure() for entry in self._listed() if entry.failures}

    def _listed(self) -> list[Entry]:
        return [entry for _, entry in sorted(self._entries.items()) if not entry.group]

    def _absence(self, entry: Entry | None, name: str, version: str) -> Exception:
        if entry is None and not self._started:
            return Unavailable("the server is still starting")
        if entry is None:
            return NotFound(f"Request for unknown model: {name[:200]!r} is not found")
        if version in entry.failures or not (
            entry.served or (version and version not in map(str, entry.source.versions))
        ):
            why = "it is loading" if entry.due or entry.loading else entry.failure() or "it is not loaded"
            return Unavailable(f"model '{name}' is not ready: {why}")
        return NotFound(f"Request for unknown model: '{name}' version {version[:40]!r} is not found")

    # Loads that a request causes

    async def _load_for_request(self, entry: Entry, version: str) -> ServedModel:
        if not entry.served and not entry.failures and self._entries.get(entry.name) is entry:
            self._fleet.want(entry)
            await self._fleet.settle()
        if entry.group and entry.failures:
            raise InvalidRequest(f"cannot ask '{entry.name}' together: {entry.failure()}")
        return self.get(entry.name, version)

    async def _resolve_group(self, name: str, version: str) -> ServedModel:
        parts = sorted({part.strip() for part in name.split(",", MAX_GROUP_SIZE)})
        if name.count(",") >= MAX_GROUP_SIZE:
            raise InvalidRequest(f"a request can name at most {MAX_GROUP_SIZE} models")
        # One spelling for each set of models, so that callers cannot mint names and metric labels at will.
        if (entry := self._entries.get(",".join(parts))) and entry.served:
            return self.get(entry.name, version)
        steps = tuple([await self._group_step(part) for part in parts])
        if len(steps) == 1:
            raise InvalidRequest(f"{name[:200]!r} names only one model")
        return await self._change(self._compose_group(steps, version))

    async def _group_step(self, part: str) -> StepConfig:
        name, _, version = (part, "", "") if part in self._entries else part.partition(":")
        model = await self.resolve(name, version)
        return StepConfig(model=model.name, version=int(model.version) if version else None)

    async def _compose_group(self, steps: tuple[StepConfig, ...], version: str) -> ServedModel:
        name = ",".join(map(group_label, steps))
        if name not in self._entries:
            groups = [entry for entry in self._entries.values() if entry.group]
            if len(groups) >= MAX_GROUPS:
                self._fleet.unload(min(groups, key=lambda entry: entry.last_used), "evicted")
            self._entries[name] = Entry(ModelSource(name, Path(), Path(), {1: Path()}), group=steps)
        entry = self._entries[name]
        try:
            return await self._load_for_request(entry, version)
        finally:
            if not entry.served:
                self._fleet.unload(entry, "unloaded")

    # Control

    async def load(self, name: str, config_json: str | None = None) -> None:
        """Load a model, or reload what has changed of it. `config_json` stands in for its configuration file."""
        self.check_control()
        try:
            sources = await self._scan()
        except RepositoryError as error:
            logger.error("%s", error)
            raise Unavailable("the model repository cannot be read; the server's log has the details") from None
        if name not in sources:
            raise NotFound(f"failed to load {name[:200]!r}: no such model in the repository")
        await self._change(self._load_explicitly(name, config_json, sources))

    async def _load_explicitly(self, name: str, config_json: str | None, sources: dict[str, ModelSource]) -> None:
        self._refresh_idle(sources)
        entry = self._entries[name]
        entry.source, entry.override = sources[name], config_json
        self._fleet.want(entry)
        for member in self._listed():
            if member.name in entry.member_names and member.failures:
                self._fleet.want(member)
        await self._fleet.settle()
        if entry.failures:
            raise InvalidRequest(f"failed to load '{name}': {entry.failure()}")

    async def unload(self, name: str, unload_dependents: bool = False) -> None:
        """`unload_dependents`, in Triton's sense: also an ensemble's members, unless another ensemble has them."""
        self.check_control()
        if name not in self._entries:
            raise self._absence(None, name, "")
        await self._change(self._unload_explicitly(self._entries[name], unload_dependents))

    async def _unload_explicitly(self, entry: Entry, with_members: bool) -> None:
        self._fleet.unload(entry, "unloaded")
        entry.override = None
        for member in self._listed() if with_members else ():
            if member.name in entry.member_names and member.wanted and not self._fleet.users(member):
                await self._unload_explicitly(member, with_members)

    def check_control(self) -> None:
        if not self.settings.allow_remote_control:
            raise Unavailable("explicit model load / unload is not allowed unless --model-control-mode is explicit")
        if not self._started:
            raise Unavailable("the server is still starting")

    # Following the files

    async def poll(self) -> None:
        """Look at the files once. A change counts when two looks in a row agree, which skips a copy in progress."""
        sources = await self._scan()
        async with self._changing:
            if self.settings.model_control_mode != "poll":
                self._refresh_idle(sources)
                return
            earlier, self._unsettled = self._unsettled, await self._changes(sources)
            for name, sighting in list(self._unsettled.items()):
                if earlier.get(name) == sighting:
                    self._apply(name, self._unsettled.pop(name).source)
            await self._fleet.settle()

    async def _changes(self, sources: dict[str, ModelSource]) -> dict[str, _Sighting]:
        known = {entry.name: _Sighting(entry.source, entry.seen if entry.wanted else {}) for entry in self._listed()}

        def look() -> dict[str, _Sighting]:
            watched = {name: known[name].files if name in known else {} for name in known.keys() | sources.keys()}
            return {name: _Sighting(sources.get(name), stamps(paths)) for name, paths in watched.items()}

        return {name: now for name, now in (await asyncio.to_thread(look)).items() if now != known.get(name)}

    def _apply(self, name: str, source: ModelSource | None) -> None:
        entry = self._entries.get(name)
        if source is None:
            self._remove(self._entries[name])
        elif entry is None or entry.group:
            self._add(source)
        else:
            entry.source, entry.due = source, entry.wanted

    def _refresh_idle(self, sources: dict[str, ModelSource]) -> None:
        """Keep the list of what could be loaded current, without touching what is loaded."""
        for entry in self._listed():
            if not entry.served and entry.name not in sources:
                self._remove(entry)
        for name, source in sources.items():
            if name not in self._entries:
                self._entries[name] = Entry(source)
            elif not self._entries[name].served:
                self._entries[name].source = source

    def _add(self, source: ModelSource) -> Entry:
        settings = self.settings
        if group := self._entries.get(source.name):
            self._fleet.unload(group, "unloaded")
        entry = self._entries[source.name] = Entry(source)
        by_default = not (settings.load_model or settings.load_on_demand or settings.allow_remote_control)
        if by_default or {"*", source.name} & set(settings.load_model) or self._fleet.users(entry):
            self._fleet.want(entry)
        return entry

    def _remove(self, entry: Entry) -> None:
        self._fleet.unload(entry, "removed")
        del self._entries[entry.name]
        self._notify()

    async def _keep_polling(self) -> None:
        settings, complaint = self.settings, ""
        stated = "repository_poll_secs" in settings.model_fields_set
        interval = max([settings.repository_poll_secs, *(0 if stated else store.poll_secs for store in self._stores)])
        while True:
            await asyncio.sleep(interval)
            try:
                await self.poll()
                complaint = ""
            except Exception as error:
                if str(error) != complaint:
                    trace = None if isinstance(error, RepositoryError) else error
                    logger.error("%s; the loaded models go on serving", error, exc_info=trace)
                complaint = str(error)

    async def _scan(self) -> dict[str, ModelSource]:
        async with self._scanning:
            return await asyncio.to_thread(lambda: discover([self._root_of(store) for store in self._stores]))

    def _root_of(self, store: Store) -> Root:
        root = store.sync()
        return replace(root, name=self.settings.model_name or root.name)

    async def _change(self, change: Coroutine[Any, Any, T]) -> T:
        """A caller that hangs up must not leave a change half made."""

        async def alone() -> T:
            async with self._changing:
                return await change

        return await asyncio.shield(self._spawn(alone()))

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _notify(self) -> None:
        for listener in self.listeners:
            listener()
