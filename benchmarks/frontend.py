"""The HTTP and gRPC front ends beside Triton, MLServer, KServe and an empty grpc.aio handler.

Needs wrk and h2load (Debian: apt install wrk nghttp2-client). The first run installs each peer into the cache.
"""

import argparse
import contextlib
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import onnx.parser
import onnxruntime

from benchmarks import models
from benchmarks.measure import add_threads_option, duration
from benchmarks.serving import generators, servers
from benchmarks.serving.generators import Request, Result
from benchmarks.serving.servers import Server

OURS, TRITON, MLSERVER, KSERVE, EMPTY = "Trunkline", "Triton", "MLServer", "KServe", "empty grpc.aio"
IMAGE = "float[N,3,224,224]"
GRAPHS = {
    "mean": f"g ({IMAGE} x) => (float[N,3] y) <int64[2] axes = {{2, 3}}> {{ y = ReduceMean<keepdims=0>(x, axes) }}",
    "negative": f"g ({IMAGE} x) => ({IMAGE} y) {{ y = Neg(x) }}",
}
WARM_UP_CALLS = 16
PAUSE_MS = 2


@dataclass(frozen=True)
class Load:
    model: str
    form: Literal["json", "binary", "unary", "streamed"]
    connections: int


@dataclass(frozen=True)
class Row:
    load: Load
    peers: Mapping[str, float | None]
    """For each peer, the least that our rate should be as a multiple of its rate, if there is a target."""
    their_load: Load | None = None


ROW_JSON, ROW_UNARY, IMAGE_JSON = Load("logreg", "json", 32), Load("logreg", "unary", 32), Load("mean", "json", 4)
ROWS = {
    "one-row JSON, 32 connections": Row(ROW_JSON, {TRITON: 1.25, MLSERVER: 5, KSERVE: 5}),
    "one-row unary gRPC, 32 connections": Row(ROW_UNARY, {EMPTY: 0.85, TRITON: None, MLSERVER: None, KSERVE: None}),
    "one-row gRPC on 32 streams, against unary": Row(Load("logreg", "streamed", 32), {TRITON: 1}, ROW_UNARY),
    "3 MB JSON image, 4 connections": Row(IMAGE_JSON, {TRITON: 2, MLSERVER: None, KSERVE: None}),
    # MLServer has no binary tensors over HTTP.
    "binary image over HTTP, 4 connections": Row(Load("mean", "binary", 4), {TRITON: 1.25, KSERVE: None}),
}
LARGE_BODIES = {"3 MB JSON requests": Load("mean", "json", 1), "JSON image replies": Load("negative", "binary", 1)}


class Speed(NamedTuple):
    per_second: float
    cpu_seconds: float
    """The server's, for one request."""


@dataclass(eq=False)
class Contender:
    name: str
    server: Server
    requests: Mapping[str, Request]
    rates: dict[Load, float] = field(default_factory=dict)
    """The last seen, from which a gRPC run's count of requests follows."""

    def run(self, load: Load, seconds: int, pause_ms: int = 0) -> Result:
        server, request = self.server, self.requests[load.model]
        if load.form in ("json", "binary"):
            return generators.post(server.url, request, load.connections, seconds, load.form == "binary", pause_ms)
        each = max(round(self.rates.get(load, 0) * seconds / load.connections), WARM_UP_CALLS)
        return generators.call(server.grpc_address, request, load.connections, each, load.form == "streamed")

    def take_turn(self, load: Load, seconds: int) -> Speed:
        before = self.server.cpu_seconds()
        result = self.run(load, seconds)
        self.rates[load] = result.replies / result.seconds
        return Speed(self.rates[load], (self.settled_cpu_seconds() - before) / result.replies)

    def settled_cpu_seconds(self) -> float:
        """Wait out the requests that the load generator abandoned, which must not run in the next one's turn."""
        used, deadline = -1.0, time.monotonic() + 5
        while used < (used := self.server.cpu_seconds()) and time.monotonic() < deadline:
            time.sleep(0.03)
        return used


def interleave(turns: list[tuple[Contender, Load]], seconds: int, rounds: int) -> list[Speed]:
    """Median speeds after a warm-up. Turns rotate, so that drift in the machine hits all alike."""
    for contender, load in turns:
        contender.take_turn(load, 1)
    speeds: list[list[Speed]] = [[] for _ in turns]
    for first in range(rounds):
        for index in np.roll(range(len(turns)), -first):
            contender, load = turns[index]
            speeds[index].append(contender.take_turn(load, seconds))
    return [Speed(*map(statistics.median, zip(*each))) for each in speeds]


def show(name: str, speed: Speed, verdict: str = "") -> None:
    print(f"  {name:<16}{speed.per_second:>9,.0f}/s{duration(speed.cpu_seconds):>12} CPU   {verdict}", flush=True)


def compare(contenders: Mapping[str, Contender], seconds: int, rounds: int) -> None:
    for title, row in ROWS.items():
        peers = [name for name in row.peers if name in contenders]
        turns = [(contenders[OURS], row.load), *((contenders[name], row.their_load or row.load) for name in peers)]
        ours, *theirs = interleave(turns, seconds, rounds)
        print(title)
        show(OURS, ours)
        for name, speed in zip(peers, theirs):
            ratio, target = ours.per_second / speed.per_second, row.peers[name]
            verdict = f", target {target}x: {'met' if ratio >= target else 'MISSED'}" if target else ""
            show(name, speed, f"{OURS} {ratio:.2f}x{verdict}")


def beside_large_bodies(contender: Contender, seconds: int) -> None:
    """One caller sends a row every few milliseconds while another keeps the server decoding or encoding."""
    small = replace(ROW_JSON, connections=1)
    print(f"one-row latency in {contender.name}, p50 and p99")
    for title, large in {"nothing": None, **LARGE_BODIES}.items():
        with ThreadPoolExecutor() as pool:
            background = pool.submit(contender.run, large, seconds) if large else None
            result = contender.run(small, seconds, PAUSE_MS)
        rate = f"({background.result().replies / seconds:.0f} of those a second)" if background else ""
        print(f"  beside {title:<20}{duration(result.p50):>12}{duration(result.p99):>12}   {rate}", flush=True)
        contender.settled_cpu_seconds()


def scaling(files: Mapping[str, Path], ours: Contender, arguments: argparse.Namespace) -> None:
    counts = [2**power for power in range(1, max(arguments.threads, 2).bit_length())]
    with contextlib.ExitStack() as stack:
        fleets = [replace(ours, name="1 worker")]
        for count in counts:
            server = stack.enter_context(
                servers.trunkline(files, max(arguments.threads, count), [f"--workers={count}"])
            )
            fleets.append(Contender(f"{count} workers", server, ours.requests))
        # Enough connections that the kernel's spreading of them leaves no worker idle.
        for title, load in {"one-row JSON": ROW_JSON, "3 MB JSON image": IMAGE_JSON}.items():
            load = replace(load, connections=load.connections * counts[-1])
            speeds = interleave([(fleet, load) for fleet in fleets], arguments.seconds, arguments.rounds)
            print(f"--workers, {title}, {load.connections} connections (the load generator shares the cores)")
            for fleet, speed in zip(fleets, speeds):
                show(fleet.name, speed, f"{speed.per_second / speeds[0].per_second:.2f}x")


def save_models(folder: Path) -> dict[str, Path]:
    files = {name: folder / f"{name}.onnx" for name in GRAPHS}
    for name, text in GRAPHS.items():
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}'), files[name])
    return files | {"logreg": models.path("logreg")}


def make_requests(files: Mapping[str, Path]) -> Iterator[Request]:
    """One for each model, with ONNX Runtime's answer."""
    image = {"x": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
    for model, path in files.items():
        session, feed = onnxruntime.InferenceSession(path), image if model in GRAPHS else models.feed(model)
        expected = {output.name: array for output, array in zip(session.get_outputs(), session.run(None, feed))}
        yield Request(model, *next(iter(feed.items())), expected)


def read_arguments() -> argparse.Namespace:
    parts, peers = ["rates", "latency", "workers"], [TRITON, MLSERVER, KSERVE, EMPTY]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frontend", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--seconds", type=int, default=1, help="for each turn (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender (default: %(default)s)")
    add_threads_option(parser)
    arguments = parser.parse_args()
    if not (shutil.which("wrk") and shutil.which("h2load")):
        parser.error("wrk and h2load must be installed; on Debian: apt install wrk nghttp2-client")
    return arguments


def main() -> None:
    arguments = read_arguments()
    with contextlib.ExitStack() as stack:
        files = save_models(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        requests = {request.model: request for request in make_requests(files)}
        unchecked = {model: replace(request, expected={}) for model, request in requests.items()}
        # These models gain nothing from a second ONNX Runtime thread, which would spin on a core that the peer needs.
        launchers = {
            OURS: lambda: servers.trunkline(files, arguments.threads),
            TRITON: lambda: servers.triton(files, threads=1, batching=servers.PLAIN_BATCHING),
            MLSERVER: lambda: servers.python_peer("mlserver", files),
            KSERVE: lambda: servers.python_peer("kserve", files),
            EMPTY: servers.empty_grpc,
        }
        contenders = {
            name: Contender(name, stack.enter_context(launchers[name]()), unchecked if name == EMPTY else requests)
            for name in (OURS, *arguments.peers)
        }
        if "rates" in arguments.parts:
            compare(contenders, arguments.seconds, arguments.rounds)
        if "latency" in arguments.parts:
            for name in (name for name in (OURS, TRITON) if name in contenders):
                beside_large_bodies(contenders[name], 3 * arguments.seconds)
        if "workers" in arguments.parts:
            scaling(files, contenders[OURS], arguments)


if __name__ == "__main__":
    main()
