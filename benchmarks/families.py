"""What sharing saves and what it costs, beside ONNX Runtime: a family of models, and a fleet that shares nothing.

Each engine runs each scenario in a fresh process. Memory is the process's resident size.
"""

import argparse
import functools
import importlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks import models
from benchmarks.feeds import Feed
from benchmarks.measure import FLOAT_TOLERANCE, add_threads_option, interleave, relative_error

ROW = "{:<58}{:>12}{:>15}{:>14}  {}"
LARGE_FAMILY = 100
CYCLES = 200
CYCLED = ["mlp", "tiny-bert-sdpa-dynamo", "lightgbm", "lstm-script", "tiny-vit-sdpa-script", "logreg", "gru-script"]
CYCLED += ["family1-dynamo", "mlp", "resnet18-script"]


class Load(NamedTuple):
    seconds: float
    mebibytes: float
    """Of the whole process afterwards."""


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def resident() -> float:
    return psutil.Process().memory_info().rss / 2**20


def open_session(engine: str, path: Path, threads: int, tensors: Feed | None = None) -> Any:
    rt = importlib.import_module(engine)
    options = rt.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Each of ONNX Runtime's sessions has its own threads, whose spinning would slow the next load.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, array in (tensors or {}).items():
        options.add_initializer(name, rt.OrtValue.ortvalue_from_numpy(array))
    return rt.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def load_all(engine: str, files: Sequence[tuple[Path, Feed, Feed]], threads: int, clock: Any) -> list[Load]:
    """Importing the engine comes first in the result. A model is ready once it has answered."""
    start = clock()
    importlib.import_module(engine)
    loads, sessions = [Load(clock() - start, resident())], []
    for path, feed, tensors in files:
        start = clock()
        sessions.append(open_session(engine, path, threads, tensors))
        sessions[-1].run(None, feed)
        loads.append(Load(clock() - start, resident()))
    return loads


def show(what: str, ours: float, theirs: float | None, unit: str, at_most: float = 0, at_least: float = 0) -> None:
    def cell(number: float | None) -> str:
        return "-" if number is None else f"{number:.{0 if abs(number) >= 100 or not unit else 2}f} {unit}"

    target = f"<= {cell(at_most)}" if at_most else f">= {cell(at_least)}" if at_least else ""
    verdict = "" if not target else "met" if at_least <= ours <= (at_most or ours) else "MISSED"
    print(ROW.format(what, cell(ours), cell(theirs), target, verdict), flush=True)


def family_paths(exporter: str) -> list[Path]:
    return [models.path(f"family{index}-{exporter}") for index in range(models.FAMILY_SIZE)]


def family(options: argparse.Namespace) -> None:
    paths, feed = family_paths(options.exporter), models.feed(f"family0-{options.exporter}", length=16)
    eight = [(path, feed, {}) for path in paths]
    more = [(paths[-1], feed, head) for head in _other_heads(paths[-1], LARGE_FAMILY - len(paths))]
    measure = _measurer(options)
    cold, ours = measure("trunkline", eight), measure("trunkline", eight + more)
    theirs = measure("onnxruntime", eight)
    for state, loads in (("empty", cold), ("warm", ours)):
        first = loads[1].seconds, theirs[1].seconds
        further = [statistics.median(load.seconds for load in each[2:9]) for each in (loads, theirs)]
        show(f"{state} kernel cache: load of the first model", *first, "s")
        show("  of each further model", *further, "s")
        show("  times faster", first[0] / further[0], first[1] / further[1], "x", at_least=2)
    show("first model: memory of the process", ours[1].mebibytes, theirs[1].mebibytes, "MiB")
    added = [(loads[8].mebibytes - loads[1].mebibytes) / 7 for loads in (ours, theirs)]
    show("each further model: memory", *added, "MiB", at_most=5)
    show("  when its kernels must be compiled", (cold[8].mebibytes - cold[1].mebibytes) / 7, None, "MiB", at_most=5)
    show(f"{LARGE_FAMILY} models: memory of the process", ours[-1].mebibytes, None, "MiB", at_most=600)


def _measurer(options: argparse.Namespace) -> Callable[[str, Any], list[Load]]:
    return lambda engine, files: in_fresh_process(load_all, engine, files, options.threads, options.clock)


def _other_heads(path: Path, count: int) -> list[Feed]:
    """Stand-ins for the last member's head, which spare the disk a hundred files."""
    import onnx

    classes, rng = models.FAMILY_SIZE + 1, np.random.default_rng(0)
    head = {tensor.name: tuple(tensor.dims) for tensor in onnx.load(path).graph.initializer if classes in tensor.dims}
    assert len(head) == 2, f"expected a matrix and a bias, found {head}"
    return [{name: rng.standard_normal(shape, np.float32) for name, shape in head.items()} for _ in range(count)]


def heads(options: argparse.Namespace) -> None:
    times, error = in_fresh_process(_time_heads, family_paths(options.exporter), options.threads)
    if error > FLOAT_TOLERANCE:
        raise SystemExit(f"the composed heads differ from ONNX Runtime's answers by {error:.1e}")
    show("one head, 128 tokens", 1e3 * times["one"], 1e3 * times["their one"], "ms")
    show("all eight heads in one request", 1e3 * times["all"], 1e3 * times["their all"], "ms")
    ratios = times["all"] / times["one"], times["their all"] / times["their one"]
    show(f"  times one head (answers agree to {error:.0e})", *ratios, "x", at_most=1.2)


def _time_heads(paths: Sequence[Path], threads: int) -> tuple[dict[str, float], float]:
    import trunkline as rt

    ours, theirs = ([open_session(engine, path, threads) for path in paths] for engine in ("trunkline", "onnxruntime"))
    steps = [rt.Step(session, outputs={"logits": f"head{index}"}) for index, session in enumerate(ours)]
    ensemble, feed = rt.compose(steps, sess_options=ours[0].get_session_options()), models.feed("minilm")
    calls = {
        "one": lambda: ours[0].run(None, feed),
        "all": lambda: ensemble.run(None, feed),
        "their one": lambda: theirs[0].run(None, feed),
        "their all": lambda: [session.run(None, feed)[0] for session in theirs],
    }
    return interleave(calls, 4), relative_error(calls["all"](), calls["their all"]())


def fleet(options: argparse.Namespace) -> None:
    from benchmarks import fleet_files

    files, measure = [(path, models.feed(name), {}) for name, path in fleet_files.fleet()], _measurer(options)
    measure("trunkline", files)  # fills the kernel cache, and the system's file cache for both
    ours, theirs = measure("trunkline", files), measure("onnxruntime", files)
    seconds = [sum(load.seconds for load in loads) for loads in (ours, theirs)]
    what, memory = f"{len(files)} models that share nothing", theirs[-1].mebibytes
    show(f"{what}: memory of the process", ours[-1].mebibytes, memory, "MiB", at_most=memory)
    show(f"{what}: time to ready", *seconds, "s", at_most=2 * seconds[1])
    if options.verbose:
        for index, name in enumerate(["import", *(path.stem for path, _, _ in files)]):
            show(f"  {name}", ours[index].seconds, theirs[index].seconds, "s")
            grown = (loads[index].mebibytes - (index and loads[index - 1].mebibytes) for loads in (ours, theirs))
            show("", *grown, "MiB")


def cycles(options: argparse.Namespace) -> None:
    from benchmarks.serving import servers

    steady, stop = ["family0-dynamo", "forest"], Event()
    files = {name: models.path(name) for name in {*steady, *CYCLED}}
    flags = ["--model-control-mode", "explicit", "--load-model", "*"]
    with servers.trunkline(files, options.threads, flags) as server, ThreadPoolExecutor(len(steady)) as clients:
        traffic = [clients.submit(_send_until, stop, server.url, name) for name in steady]
        try:
            _cycle(server.url, len(CYCLED))  # leaves only the steady models, and the code that is compiled once
            before = server.resident_mebibytes()
            _cycle(server.url, CYCLES)
            after = server.resident_mebibytes()
        finally:
            stop.set()
        outcomes = [outcome for client in traffic for outcome in client.result()]
    failed = outcomes.count(False)
    what = f"{CYCLES} loads and unloads: failures in {len(outcomes)} other requests"
    print(ROW.format(what, failed, "-", "0", "MISSED" if failed else "met"))
    show("  server's memory before", before, None, "MiB")
    show("  server's memory after", after, None, "MiB", at_most=1.05 * before)


def _client(url: str) -> Any:
    import tritonclient.http

    return tritonclient.http.InferenceServerClient(url.removeprefix("http://"))


def _cycle(url: str, count: int) -> None:
    with _client(url) as client:
        for name in itertools.islice(itertools.cycle(CYCLED), count):
            client.load_model(name)
            _infer(client, name)
            client.unload_model(name)


@functools.cache
def _feed(name: str) -> Feed:
    return models.feed(name, **({"length": 16} if name.startswith(("family", "lstm", "gru")) else {}))


def _infer(client: Any, name: str) -> list[np.ndarray]:
    from tritonclient.http import InferInput
    from tritonclient.utils import np_to_triton_dtype

    inputs = [
        InferInput(key, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for key, array in _feed(name).items()
    ]
    result = client.infer(name, inputs)
    return [result.as_numpy(output["name"]) for output in result.get_response()["outputs"]]


def _send_until(stop: Event, url: str, name: str) -> list[bool]:
    """For each request, whether it gave the same answer as the first."""
    from tritonclient.utils import InferenceServerException

    with _client(url) as client:
        expected, outcomes = _infer(client, name), []
        while not stop.wait(0.02):
            try:
                outcomes.append(all(map(np.array_equal, _infer(client, name), expected)))
            except (InferenceServerException, OSError):
                outcomes.append(False)
    return outcomes


SCENARIOS = {scenario.__name__: scenario for scenario in (family, heads, fleet, cycles)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--exporter", choices=models.EXPORTERS, default="dynamo", help="of the family")
    parser.add_argument("--verbose", action="store_true", help="show each model of the fleet")
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="time loads by CPU time, for a busy machine",
    )
    add_threads_option(parser)
    options = parser.parse_args()
    print(ROW.format("", "Trunkline", "ONNX Runtime", "target", ""))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRUNKLINE_CACHE_DIR"] = cache
        for name, scenario in SCENARIOS.items():
            if name in options.only:
                scenario(options)


if __name__ == "__main__":
    main()
