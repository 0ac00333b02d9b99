"""Mixed models, protocols and priorities, with bad requests, disconnects and reloads. Speed is not measured.

Fails on a wrong answer, a lost request, growing memory or open files, or an unclean exit.
"""

import argparse
import asyncio
import itertools
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import onnx.parser
import onnxruntime
import psutil
import tritonclient.grpc.aio as triton_grpc
import tritonclient.http.aio as triton_http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks import models
from benchmarks.feeds import Feed
from benchmarks.measure import FLOAT_TOLERANCE, relative_error
from benchmarks.serving import servers

TEXT_MODELS = ("minilm", "family0-dynamo", "family1-dynamo", "family2-dynamo")
TABLE_MODELS = ("forest", "lightgbm", "logreg")
RELOADED = ("family2-dynamo", "forest")
COUNTER = "counter"
"""A model whose every version multiplies by its own number, so that an answer shows which one gave it."""
PRIORITIES = (1, 5, 9)
MOST_CALLERS = 12
PATIENCE_SECONDS = 120
RELOAD_SECONDS = 15
MEMORY_GROWTH = 0.05
FILES_GROWTH = 16


@dataclass(frozen=True)
class Case:
    model: str
    feed: Feed
    expected: dict[str, np.ndarray] | None

    def inputs(self, client: Any, **encoding: bool) -> list[Any]:
        return [
            client.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
                array, **encoding
            )
            for name, array in self.feed.items()
        ]

    def check(self, result: Any, version: str) -> None:
        for name, expected in (self.expected or {"y": self.feed["x"] * int(version)}).items():
            if (error := relative_error([result.as_numpy(name)], [expected])) > FLOAT_TOLERANCE:
                raise AssertionError(f"wrong answer: {self.model} gave {name} with relative error {error:.2g}")


def cases_of(name: str) -> Iterator[Case]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    oracle = onnxruntime.InferenceSession(models.path(name), options)
    outputs = [output.name for output in oracle.get_outputs() if output.type.startswith("tensor")]
    sizes, shape = ((1, 1, 1, 2, 4), {"ragged": True}) if name in TEXT_MODELS else ((1, 1, 3, 40, 500), {})
    for seed, rows in enumerate(sizes * 4):
        feed = models.feed(name, rows, seed=seed, **shape)
        yield Case(name, feed, dict(zip(outputs, oracle.run(outputs, feed))))


def add_counter(repository: Path, version: int) -> None:
    graph = f"g (float[N, 4] x) => (float[N, 4] y) <float k = {{{version}}}> {{ y = Mul(x, k) }}"
    (folder := repository / COUNTER / str(version)).mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}'), folder / "model.onnx")


def install(repository: Path, name: str) -> None:
    os.replace(shutil.copyfile(models.path(name), repository / ".draft"), repository / f"{name}.onnx")


class Traffic:
    """Each public method is one kind of caller. It raises unless the server does as it should."""

    def __init__(self, server: servers.Server, cases: list[Case], seed: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._address, self._cases, self._rng = server.url.removeprefix("http://"), cases, random.Random(seed)
        self._http = triton_http.InferenceServerClient(self._address, conn_limit=0, conn_timeout=PATIENCE_SECONDS)
        self._grpc = triton_grpc.InferenceServerClient(server.grpc_address)
        self._web = aiohttp.ClientSession(server.url)

    async def run(self, rate: float, seconds: float) -> None:
        """Callers arrive at random moments. Few may wait at once, so a slow host gets fewer and has no excuse."""
        kinds = {self.http: 30, self.json: 15, self.grpc: 30, self.stream: 4, self.hurried: 4}
        kinds |= {self.bad_request: 8, self.hang_up: 5, self.cancel: 4}
        end, room = time.monotonic() + seconds, asyncio.Semaphore(MOST_CALLERS)
        async with self._http, self._grpc, self._web, asyncio.TaskGroup() as callers:
            while time.monotonic() < end:
                await asyncio.sleep(self._rng.expovariate(rate))
                await room.acquire()
                (kind,) = self._rng.choices(list(kinds), list(kinds.values()))
                caller = callers.create_task(self._judge(kind, self._rng.choice(self._cases)))
                caller.add_done_callback(lambda _: room.release())

    async def _judge(self, kind: Callable[[Case], Awaitable[None]], case: Case) -> None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await kind(case)
            self.outcomes[kind.__name__] += 1
        except TimeoutError as error:
            # Where it waited tells a request that was never answered from a reply that stalled.
            frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
            self.faults[f"{kind.__name__} to {case.model}: lost in {[frame.name for frame in frames[-4:]]}"] += 1
        except Exception as error:
            self.faults[f"{kind.__name__} to {case.model}: {type(error).__name__}: {error}"[:200]] += 1

    async def http(self, case: Case, binary: bool = True, timeout: int | None = None) -> None:
        inputs, priority = case.inputs(triton_http, binary_data=binary), self._rng.choice(PRIORITIES)
        outputs = [triton_http.InferRequestedOutput(name, binary) for name in case.expected or "y"]
        result = await self._http.infer(case.model, inputs, outputs=outputs, priority=priority, timeout=timeout)
        case.check(result, result.get_response()["model_version"])

    async def json(self, case: Case) -> None:
        await self.http(case, binary=False)

    async def grpc(self, case: Case) -> None:
        result = await self._grpc.infer(case.model, case.inputs(triton_grpc), priority=self._rng.choice(PRIORITIES))
        case.check(result, result.get_response().model_version)

    async def stream(self, case: Case) -> None:
        """A burst for one model, so that different callers' rows share batches."""
        burst = self._rng.choices([each for each in self._cases if each.model == case.model], k=6)

        async def requests() -> Any:
            for each in burst:
                yield {"model_name": each.model, "inputs": each.inputs(triton_grpc)}

        replies = [reply async for reply in self._grpc.stream_infer(requests())]
        for each, (result, error) in zip(burst, replies, strict=True):
            if error:
                raise error
            each.check(result, result.get_response().model_version)

    async def hurried(self, case: Case) -> None:
        """With a timeout of 2 ms, either a right answer or a refusal will do."""
        try:
            await self.http(case, timeout=2000)
        except InferenceServerException as error:
            if error.status() != "503":
                raise

    async def bad_request(self, case: Case) -> None:
        body, length = self._body(case)
        model, data, status = self._rng.choice(
            [
                (case.model, body[:-1], 400),
                (case.model, body.replace(b'"name":"', b'"name":"?', 1), 400),
                (case.model, self._rng.randbytes(len(body)), 400),
                (f"unknown-{self._rng.random()}", body, 404),
            ]
        )
        headers = {"Inference-Header-Content-Length": str(length)}
        async with self._web.post(f"/v2/models/{model}/infer", data=data, headers=headers) as reply:
            if reply.status != status or "error" not in await reply.json():
                raise AssertionError(f"status {reply.status} in place of {status}")

    async def hang_up(self, case: Case) -> None:
        """In the middle of the body, or while the model runs."""
        body, length = self._body(case)
        head = f"POST /v2/models/{case.model}/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
        _, writer = await asyncio.open_connection(*self._address.split(":"))
        sent = body[: self._rng.choice([len(body) // 2, len(body)])]
        writer.write(f"{head}Inference-Header-Content-Length: {length}\r\n\r\n".encode() + sent)
        await asyncio.sleep(self._rng.uniform(0, 0.01))
        writer.transport.abort()

    async def cancel(self, case: Case) -> None:
        call = asyncio.create_task(self.grpc(case))
        await asyncio.sleep(self._rng.uniform(0, 0.01))
        if not call.cancel():
            call.result()

    def _body(self, case: Case) -> tuple[bytes, int]:
        return self._http.generate_request_body(case.inputs(triton_http))


async def keep_reloading(repository: Path, outcomes: Counter[str]) -> None:
    for version, name in enumerate(itertools.cycle(RELOADED), 2):
        await asyncio.sleep(RELOAD_SECONDS)
        add_counter(repository, version)
        await asyncio.to_thread(install, repository, name)
        outcomes["reloads"] += 2


async def keep_measuring(process: psutil.Process, mebibytes: list[float], files: list[float]) -> None:
    while True:
        mebibytes.append(process.memory_info().rss / 2**20)
        files.append(process.num_fds())
        await asyncio.sleep(0.5)


def by_fifth(samples: list[float]) -> list[float]:
    """Medians, since a reload holds a model twice for a moment."""
    return [round(statistics.median(part)) for part in np.array_split(samples, 5)]


async def unsettled(server: servers.Server, newest: int) -> list[str]:
    """Once the callers have gone, the last version must come to serve."""
    async with triton_http.InferenceServerClient(server.url.removeprefix("http://")) as client:
        for _ in range(PATIENCE_SECONDS):
            if await client.is_model_ready(COUNTER, str(newest)):
                return [] if await client.is_server_live() else ["the server is not live"]
            await asyncio.sleep(1)
    return [f"version {newest} of {COUNTER} was never loaded"]


async def soak(server: servers.Server, repository: Path, cases: list[Case], options: argparse.Namespace) -> list[str]:
    traffic = Traffic(server, cases, options.seed)
    mebibytes: list[float] = []
    files: list[float] = []
    chores = [
        asyncio.create_task(keep_reloading(repository, traffic.outcomes)),
        asyncio.create_task(keep_measuring(psutil.Process(server.process.pid), mebibytes, files)),
    ]
    await traffic.run(options.rate, options.seconds)
    for chore in chores:
        if not chore.cancel():
            chore.result()

    memory, descriptors = by_fifth(mebibytes), by_fifth(files)
    print(*(f"{kind:12} {count}" for kind, count in traffic.outcomes.most_common()), sep="\n")
    print(f"resident MiB by fifth of the run: {memory}\nopen files by fifth of the run:   {descriptors}")
    faults = [f"{count} x {fault}" for fault, count in traffic.faults.most_common()]
    # The first fifth is the warm-up: buffers grow to the largest request, and each model has its first reload.
    if memory[-1] > memory[1] * (1 + MEMORY_GROWTH):
        faults.append(f"memory grew from {memory[1]} to {memory[-1]} MiB")
    if descriptors[-1] > descriptors[1] + FILES_GROWTH:
        faults.append(f"open files grew from {descriptors[1]} to {descriptors[-1]}")
    return faults + await unsettled(server, len(list((repository / COUNTER).iterdir())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=20, help="most callers a second")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    names = (*TEXT_MODELS, *TABLE_MODELS)
    cases = [case for name in names for case in cases_of(name)]
    cases += [Case(COUNTER, {"x": np.full((1, 4), value, np.float32)}, None) for value in range(1, 21)]
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder)
        add_counter(repository, 1)
        for name in RELOADED:
            install(repository, name)
        # With room in the queue for everything, any refusal of a patient caller counts as a lost request.
        flags = [folder, f"--max-queued-secs={PATIENCE_SECONDS}"]
        steady = {name: models.path(name) for name in names if name not in RELOADED}
        with servers.trunkline(steady, options.threads, flags) as server:
            print(f"soaking {server.url} for {options.seconds:g} s", flush=True)
            faults = asyncio.run(soak(server, repository, cases, options))
        if status := server.process.returncode:
            faults.append(f"the server exited with status {status}")
    print("\n".join(faults) or "no wrong answer, no lost request, flat memory")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
