"""What a model costs apart from its speed: time to the first answer, peak memory, and CPU use while idle.

Each figure comes from a fresh process, and the time includes importing the engine.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import contenders, models
from benchmarks.feeds import Feed
from benchmarks.measure import add_threads_option, wait_until_idle

DEFAULT_MODELS = ["minilm", "distilbert-dynamo", "resnet50-dynamo", "forest"]
FIRST_ANSWER_TARGETS = {("minilm", "cold cache"): 3.0, ("minilm", "warm cache"): 1.0}
ROW = "{:<22}{:<24}{:>13}{:>8}{:>13}{:>10}"


class Footprint(NamedTuple):
    first_answer_seconds: float
    peak_mebibytes: float
    idle_cpu_share: float


def _measure(engine: str, path: Path, feed: Feed, threads: int, cache: str) -> Footprint:
    os.environ["TRUNKLINE_CACHE_DIR"] = cache
    start = time.perf_counter()
    run = contenders.load_session(engine, path, threads)
    run(feed)
    first_answer = time.perf_counter() - start
    for _ in range(3):
        run(feed)
    wait_until_idle()
    used = time.process_time()
    time.sleep(1)
    return Footprint(first_answer, _peak_mebibytes(), time.process_time() - used)


def _peak_mebibytes() -> float:
    # Not getrusage, whose peak a child inherits from its parent.
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) / 1024


def report(model: str, threads: int) -> None:
    path, feed = models.path(model), models.feed(model)
    fresh_processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh_processes, tempfile.TemporaryDirectory() as cache:
        for engine, state in (("onnxruntime", ""), ("trunkline", "cold cache"), ("trunkline", "warm cache")):
            seconds, peak, idle = fresh_processes.submit(_measure, engine, path, feed, threads, cache).result()
            target = FIRST_ANSWER_TARGETS.get((model, state))
            cells = f"{seconds:.2f} s", f"{target} s" if target else "-", f"{peak:.0f} MiB", f"{idle:.1%}"
            print(ROW.format(model, f"{engine} {state}", *cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.footprint", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, metavar="NAME", default=DEFAULT_MODELS)
    add_threads_option(parser)
    arguments = parser.parse_args()
    print(ROW.format("model", "engine", "first answer", "target", "peak memory", "idle CPU"))
    for model in arguments.models:
        report(model, arguments.threads)


if __name__ == "__main__":
    main()
