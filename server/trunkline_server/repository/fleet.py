"""Which versions are in memory. Loads, swaps, unloads and evicts them; its caller runs one change at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from trunkline_server.repository import ensemble, memory
from trunkline_server.repository.config import ModelConfig, StepConfig
from trunkline_server.repository.config_files import read_config
from trunkline_server.repository.discovery import ModelSource
from trunkline_server.repository.errors import LoadError, reason_for
from trunkline_server.repository.files import Files, Stamps
from trunkline_server.repository.loader import Recipe, load_version
from trunkline_server.repository.model import ServedModel
from trunkline_server.scheduler import Scheduler
from trunkline_server.settings import MIB, ServerSettings

logger = logging.getLogger("trunkline")

T = TypeVar("T")
WHOLE_MODEL = ""
"""In `Entry.failures`, in place of a version."""


@dataclass(eq=False)
class Entry:
    """What is known of one model, loaded or not."""

    source: ModelSource
    group: tuple[StepConfig, ...] = ()
    """The models of an entry that exists because a request named several at once."""
    wanted: bool = False
    """Whether it should be in memory. It stays wanted after a failure, so that a change to its files retries."""
    due: bool = False
    """Whether it waits for a load."""
    loading: bool = False
    awaited: bool = False
    """Whether the server's readiness waits for it."""
    override: str | None = None
    served: dict[str, ServedModel] = field(default_factory=dict)
    """By version, oldest first."""
    recipes: dict[str, Recipe] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    member_names: frozenset[str] = frozenset()
    seen: Stamps = field(default_factory=dict)
    last_used: float = 0.0

    @property
    def name(self) -> str:
        return self.source.name

    def pick(self, version: str) -> ServedModel | None:
        return self.served.get(version) if version else next(reversed(self.served.values()), None)

    def failure(self) -> str:
        return "; ".join(f"version {version}: {why}" if version else why for version, why in self.failures.items())


class Fleet:
    def __init__(self, settings: ServerSettings, scheduler: Scheduler, on_change: Callable[[], None]) -> None:
        self.entries: dict[str, Entry] = {}
        self.preparations: list[Callable[[ServedModel], Awaitable[None]]] = []
        """Each is given a loaded model before it takes traffic, and must not raise."""
        self._settings = settings
        self._scheduler = scheduler
        self._on_change = on_change
        self._budget = settings.model_memory_budget or memory.default_budget()
        # One thread: loads then reuse one heap, and their peaks never add up.
        self._thread = ThreadPoolExecutor(1, "trunkline-loader")
        self._retiring: set[asyncio.Task[None]] = set()

    def want(self, entry: Entry) -> None:
        entry.wanted = entry.due = True

    async def settle(self) -> None:
        """Load all that is due. Ensembles go last, so that each is composed once however many members changed."""
        while due := [entry for entry in self.entries.values() if entry.due]:
            await self._load(min(due, key=lambda entry: bool(entry.member_names)), ())
            if len(due) == 1:
                self._thread.submit(memory.return_freed_memory)  # what parsing and compiling left behind

    def unload(self, entry: Entry, why: str) -> None:
        entry.wanted = entry.due = entry.awaited = False
        entry.failures = {}
        self._withdraw(entry, why)

    def users(self, entry: Entry) -> list[Entry]:
        return [other for other in self.entries.values() if other.wanted and entry.name in other.member_names]

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        for task in self._retiring:
            task.cancel()

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def _load(self, entry: Entry, callers: tuple[Entry, ...]) -> None:
        """Bring an entry up to date. What it serves now is given up only if everything new has loaded."""
        entry.wanted = entry.loading = True
        fresh: dict[str, ServedModel] = {}
        failures: dict[str, str] = {}
        try:
            recipes = await self._plan(entry, callers)
        except Exception as error:
            recipes, failures[WHOLE_MODEL] = [], reason_for(error)
        for recipe in recipes:
            try:
                fresh[str(recipe.version)] = await self._version(entry, recipe, fresh, callers)
            except Exception as error:
                failures[str(recipe.version)] = reason_for(error)
                entry.seen |= recipe.files.seen
        entry.due = entry.loading = False
        entry.failures = failures
        entry.awaited = entry.awaited and bool(failures)
        self._publish(entry, entry.served | fresh if failures else fresh)
        for recipe in (entry.recipes[version] for version in fresh):
            entry.seen |= recipe.files.seen
        if failures:
            kept = f"; still serving version {', '.join(entry.served)}" if entry.served else ""
            logger.error("cannot load '%s': %s%s", entry.name, entry.failure(), kept)

    async def _plan(self, entry: Entry, callers: tuple[Entry, ...]) -> list[Recipe]:
        source = entry.source
        files = Files(source.root, source.folder)
        entry.seen = files.seen
        notes: list[str] = []
        if entry.group:
            config = ModelConfig(steps=entry.group)
        else:
            config, notes = await self._in_thread(read_config, source, files, entry.override)
        entry.member_names = frozenset(step.model for step in config.steps)
        members = tuple([await self._member(step, (*callers, entry)) for step in config.steps])
        if entry.group:
            config = ensemble.side_by_side(entry.group, members)
        versions = config.choose_versions(source.versions)
        if not versions:
            raise LoadError("the version policy selects no version")
        return [Recipe(source, version, config, members, list(notes)) for version in versions]

    async def _member(self, step: StepConfig, callers: tuple[Entry, ...]) -> ServedModel:
        member = self.entries.get(step.model)
        if member is None or member.group:
            raise LoadError(f"a step names '{step.model}', which is not in the repository")
        if member in callers:
            raise LoadError(f"ensembles contain each other: {' -> '.join(e.name for e in (*callers, member))}")
        if member.due or not member.wanted:
            await self._load(member, callers)
        version = "" if step.version is None else str(step.version)
        if model := member.pick(version):
            return model
        why = member.failure() or f"its version policy does not serve version {version}"
        raise LoadError(f"its step '{step.model}' is not loaded: {why}")

    async def _version(
        self, entry: Entry, recipe: Recipe, siblings: dict[str, ServedModel], callers: tuple[Entry, ...]
    ) -> ServedModel:
        version = str(recipe.version)
        if version in entry.served and await self._in_thread(entry.recipes[version].holds_for, recipe):
            return entry.served[version]
        model = await self._in_thread(load_version, recipe, self._scheduler, self._settings.providers)
        try:
            self._make_room([*siblings.values(), model], entry, callers)
        except LoadError:
            self._retire([model])
            raise
        for prepare in self.preparations:
            await prepare(model)
        entry.recipes[version] = recipe
        about = {"model": entry.name, "version": version}
        for warning in model.warnings:
            logger.warning("%s", warning, extra=about)
        logger.info("loaded in %.2f s", model.stats.load_seconds, extra=about)
        return model

    def _make_room(self, newcomers: list[ServedModel], entry: Entry, callers: tuple[Entry, ...]) -> None:
        """Judged after the load, since only then is it known how much a model shares with the others."""
        if (needed := memory.resident_bytes(newcomers)) > self._budget:
            raise LoadError(self._over_budget(needed))
        while True:
            others = [other for other in self.entries.values() if other.served and other is not entry]
            needed = memory.resident_bytes([*newcomers, *(m for other in others for m in other.served.values())])
            if needed <= self._budget:
                return
            idle = [other for other in others if other not in callers and self._may_evict(other)]
            if not idle:
                raise LoadError(self._over_budget(needed))
            self.unload(min(idle, key=lambda other: other.last_used), "evicted")

    def _may_evict(self, entry: Entry) -> bool:
        """An ensemble holds its members' weights, so it has to go before they can."""
        in_use = any(user.served or user.loading for user in self.users(entry))
        return (self._settings.load_on_demand or bool(entry.group)) and not in_use

    def _over_budget(self, needed: int) -> str:
        return (
            f"with it the weights take {needed / MIB:.1f} MiB, past the budget of {self._budget / MIB:.1f} MiB; "
            "raise --model-memory-budget, or serve with --load-on-demand"
        )

    def _publish(self, entry: Entry, served: dict[str, ServedModel]) -> None:
        previous = entry.served
        entry.served = {version: served[version] for version in sorted(served, key=int)}
        entry.recipes = {version: entry.recipes[version] for version in served}
        self._retire(model for model in previous.values() if model not in served.values())
        if served and served != previous:
            for user in self.users(entry):
                user.due = True
        self._on_change()

    def _withdraw(self, entry: Entry, why: str) -> None:
        """Its ensembles go too, and stay wanted so that they come back with it."""
        if entry.served:
            logger.info("%s", why, extra={"model": entry.name})
        self._publish(entry, {})
        for user in self.users(entry):
            if user.group:
                self.unload(user, "unloaded")
            elif user.served:
                user.failures = {WHOLE_MODEL: f"its step '{entry.name}' was {why}"}
                self._withdraw(user, "unloaded")
        if entry.group:
            self.entries.pop(entry.name, None)

    def _retire(self, models: Iterable[ServedModel]) -> None:
        if leaving := list(models):
            task = asyncio.create_task(self._free(leaving))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)

    async def _free(self, models: list[ServedModel]) -> None:
        while models:
            await models.pop().retire()
        await self._in_thread(memory.return_freed_memory)
