"""`trunkline check`: serves a repository on a loopback port for a moment, and asks it what the old server is asked."""

import logging
import math
import statistics
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import uvloop

from trunkline.errors import TrunklineError
from trunkline.graph.model import Port
from trunkline.tools.measure import Difference, difference
from trunkline.tools.samples import Sizes, index_limits, sample
from trunkline_server.cli.options import SettingsError, read_settings
from trunkline_server.cli.process import StartupError
from trunkline_server.cli.server import Server
from trunkline_server.cli.tools.inputs import SUFFIXES, read_feed
from trunkline_server.cli.tools.inspection import batching_verdict
from trunkline_server.cli.tools.load import Call, Client, RequestFailed
from trunkline_server.cli.tools.terminal import CheckFailed, ToolError, duration, say, table, to_json, track
from trunkline_server.errors import ServerError
from trunkline_server.repository import Repository, RepositoryError, ServedModel
from trunkline_server.request import DTYPES, Tensors
from trunkline_server.settings import ServerSettings

_SETTINGS_OF_MODELS = {"download_dir", "max_body_bytes", "model_memory_budget", "operator_modules", "providers"}
_SETTINGS_OF_MODELS |= {"storage_options", "threads"}
_GENERATED_REQUESTS = 3


@dataclass(frozen=True)
class Trial:
    sizes: Sizes
    requests: Path | None
    tolerance: float
    repeats: int


@dataclass
class Verdict:
    model: str
    version: str
    loads: bool
    problems: list[str] = field(default_factory=list)
    """Any of these fails the check."""
    notes: list[str] = field(default_factory=list)
    """Settings that are ignored, and other things to know."""
    batches: bool = False
    batching: str = ""
    errors: dict[str, Difference] = field(default_factory=dict)
    seconds: float | None = None
    seconds_there: float | None = None


def check_repository(
    address: str,
    config: Path | None,
    names: Sequence[str],
    against: str | None,
    headers: Sequence[str],
    trial: Trial,
    as_json: bool,
) -> None:
    if trial.requests and not trial.requests.is_dir():
        raise ToolError(f"--requests takes a folder, and {trial.requests} is not one")
    logger = logging.getLogger("trunkline")
    logger.disabled = True  # the report says all that the log would
    try:
        chosen = read_settings({}, config).model_dump(include=_SETTINGS_OF_MODELS)
        # One model at a time, so that a repository larger than memory can be checked.
        loading: dict[str, Any] = {"model_repository": [address], "model_control_mode": "none", "load_on_demand": True}
        settings = ServerSettings(**(chosen | loading), http_port=0, allow_grpc=False, allow_metrics=False)
        verdicts = uvloop.run(_check_all(settings, names, Client(against, headers) if against else None, trial))
    except (SettingsError, StartupError, RepositoryError) as error:
        raise ToolError(str(error)) from None
    finally:
        logger.disabled = False
    failed = [verdict for verdict in verdicts if verdict.problems]
    if as_json:
        print(to_json({"passed": not failed, "models": verdicts}))
    else:
        _show(verdicts, against is not None)
    if failed:
        raise CheckFailed(f"{len(failed)} of {len(verdicts)} did not pass: {', '.join(v.model for v in failed)}")


async def _check_all(settings: ServerSettings, names: Sequence[str], old: Client | None, trial: Trial) -> list[Verdict]:
    server, verdicts = Server(settings), []
    repository = server.repository
    async with AsyncExitStack() as stack:
        binary = await (await stack.enter_async_context(old)).takes_binary() if old else True
        stack.push_async_callback(server.scheduler.close)
        stack.push_async_callback(repository.close)
        listeners = await server.listen()
        stack.push_async_callback(listeners.stop, 0)
        await repository.start()
        new = await stack.enter_async_context(Client(f"127.0.0.1:{listeners.http_port}"))
        for name in track(_chosen(repository, names), "Checking"):
            with suppress(ServerError):  # the index has the reason
                await repository.resolve(name)
            for entry in (entry for entry in repository.index() if entry.name == name):
                if entry.state == "READY":
                    verdicts.append(await _check(repository.get(name, entry.version), new, old, binary, trial))
                else:
                    verdicts.append(Verdict(name, entry.version, False, [entry.reason]))
    return verdicts


def _chosen(repository: Repository, names: Sequence[str]) -> list[str]:
    found = list(dict.fromkeys(entry.name for entry in repository.index()))
    if not found:
        raise ToolError("found no model: a folder holds NAME.onnx, NAME/model.onnx or NAME/VERSION/model.onnx")
    if unknown := [name for name in names if name not in found]:
        raise ToolError(f"there is no model {unknown[0]!r}; the repository has: {', '.join(found)}")
    return list(dict.fromkeys(names)) or found


async def _check(model: ServedModel, new: Client, old: Client | None, binary: bool, trial: Trial) -> Verdict:
    lane, file = model.lane, _request_file(model.name, trial.requests)
    verdict = Verdict(model.name, model.version, True, [], list(model.warnings), lane.batched)
    verdict.batching = batching_verdict(lane.batching_reason, False, lane.packed)
    try:
        feeds = _feeds(model, file, trial.sizes)
        calls = [Call.of(model.name, feed, version=model.version, binary=binary) for feed in feeds]
        answers = [await new.infer(call) for call in calls]
    except (ToolError, TrunklineError, ServerError) as error:
        reason = str(error).replace(new.url, "Trunkline")
        advice = f"generated inputs did not suit it ({reason}); give real ones with --requests"
        (verdict.problems if file or old else verdict.notes).append(reason if file else advice)
        return verdict
    try:
        verdict.seconds = await _latency(new, calls[0], trial.repeats)
        if old:
            calls = await _as_known_there(old, model, feeds, binary)
            _compare(verdict, answers, [await old.infer(call) for call in calls], trial.tolerance)
            verdict.seconds_there = await _latency(old, calls[0], trial.repeats)
    except RequestFailed as error:
        verdict.problems.append(f"not compared: {error}")
    return verdict


def _request_file(name: str, folder: Path | None) -> Path | None:
    return next(filter(Path.is_file, (folder / f"{name}{suffix}" for suffix in SUFFIXES)), None) if folder else None


def _feeds(model: ServedModel, file: Path | None, sizes: Sizes) -> list[Tensors]:
    ports = [
        Port(
            spec.name,
            "optional" if spec.optional else spec.datatype,
            DTYPES[spec.datatype],
            None if spec.shape is None else tuple(None if size < 0 else size for size in spec.shape),
        )
        for spec in model.inputs.values()
    ]
    if file:
        return [read_feed([str(file)], ports)]
    rows = index_limits(model.session.model.graph)
    return [sample(ports, sizes, seed, rows) for seed in range(_GENERATED_REQUESTS)]


async def _as_known_there(old: Client, model: ServedModel, feeds: Sequence[Tensors], binary: bool) -> list[Call]:
    """A model without version folders has version 1 here, but some servers then give it none."""
    version = model.version
    try:
        await old.inputs(model.name, version)
    except RequestFailed:
        version = "" if version == "1" else version
    return [Call.of(model.name, feed, version=version, binary=binary) for feed in feeds]


def _compare(verdict: Verdict, ours: Sequence[Tensors], theirs: Sequence[Tensors], tolerance: float) -> None:
    if not theirs[0]:
        verdict.problems.append("the other server gave no output")
    for name, expected in theirs[0].items():
        if (actual := ours[0].get(name)) is None:
            verdict.problems.append(f"output {name!r} is missing here")
        elif (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            here, there = (f"{array.dtype.name}{list(array.shape)}" for array in (actual, expected))
            verdict.problems.append(f"output {name!r} is {here} here, but {there} there")
        else:
            error = difference(*([answer.get(name) for answer in answers] for answers in (ours, theirs)))
            verdict.errors[name] = error
            if error.relative > tolerance:
                amount = f"by {error.relative:.2g}, past --tolerance" if math.isfinite(error.relative) else "in value"
                verdict.problems.append(f"output {name!r} differs {amount}")


async def _latency(client: Client, call: Call, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        await client.infer(call)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _show(verdicts: Sequence[Verdict], compared: bool) -> None:
    def row(v: Verdict) -> list[object]:
        result = "does not load" if not v.loads else "FAILS" if v.problems else "same answers" if compared else "loads"
        worst = f"{max(error.relative for error in v.errors.values()):.1e}" if v.errors else ""
        batches = ("yes" if v.batches else "no") * v.loads
        return [
            v.model,
            v.version,
            result,
            batches,
            duration(v.seconds),
            *[duration(v.seconds_there), worst] * compared,
        ]

    columns = ["model", "version", "result", "batches", ">latency", *[">latency there", ">relative error"] * compared]
    table(columns, map(row, verdicts))
    for verdict in verdicts:
        unbatched = [f"batching: {verdict.batching}"] * (verdict.loads and not verdict.batches)
        if remarks := [*verdict.problems, *verdict.notes, *unbatched]:
            say()
            say(f"{verdict.model} {verdict.version}".strip(), "bold")
        for remark in remarks:
            say(f"  {remark}", "red" if remark in verdict.problems else "")
