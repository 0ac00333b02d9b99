"""How near the engine comes to the processor's peak, how it scales with threads, and what a new shape costs."""

import argparse
import ctypes
import functools
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import trunkline
from benchmarks import contenders, models
from benchmarks.measure import add_threads_option, interleave
from trunkline.providers.cpu import jit

LARGE_WORK = [("minilm", 1, {"length": 128}), ("minilm", 8, {"length": 128}), ("vit-dynamo", 1, {})]
SCALED_WORK = [*LARGE_WORK, ("resnet50-dynamo", 1, {}), ("forest", 10_000, {})]
CHAINS, ROUNDS = 12, 3_000_000


def multiply_adds(threads: int) -> tuple[functools.partial, float]:
    """A call that does nothing but independent multiply-adds on every thread, and its floating-point operations."""
    f = jit.Function(jit.current_target(), 1)
    memory, lanes = f.at(f.parameters[0], jit.F32), f.target.lanes
    factor, sums = memory.load(lanes), [f.variable((memory + chain).load(lanes)) for chain in range(CHAINS)]
    with f.loop(0, ROUNDS):
        for total in sums:
            total.value = factor.fma(factor, total.value)
    for chain, total in enumerate(sums):
        memory[chain * lanes] = total.value
    call, pool = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(jit.load(f)), ThreadPoolExecutor(threads)
    buffers = [(ctypes.c_float * (CHAINS * lanes))() for _ in range(threads)]
    return functools.partial(lambda: list(pool.map(call, buffers))), 2.0 * lanes * CHAINS * ROUNDS * threads


def product_operations(name: str, feed: dict[str, np.ndarray]) -> float:
    """Of the matrix products and attention that the engine really runs; padding to whole tiles is not counted."""
    total = 0.0
    for kernel in trunkline.InferenceSession(models.path(name)).profile(None, feed):
        if kernel.operators[0] == "MatMul":
            total += 2 * math.prod(kernel.outputs[0].shape) * kernel.inputs[0].shape[-1]
        elif kernel.operators[0] == "Attention":
            total += 4 * math.prod(kernel.outputs[0].shape) * kernel.inputs[1].shape[2]
    return total


def report_peak_and_threads(threads: int, seconds: float) -> None:
    peak_call, peak_operations = multiply_adds(threads)
    for name, batch, options in SCALED_WORK:
        feed = models.feed(name, batch, **options)
        calls = {n: functools.partial(contenders.load_trunkline(models.path(name), n), feed) for n in {1, threads}}
        times = interleave({**{str(n): call for n, call in calls.items()}, "peak": peak_call}, seconds)
        line = f"{name} x {batch}: {threads} threads give {times['1'] / times[str(threads)]:.2f}x one"
        if (name, batch, options) in LARGE_WORK:
            rate, peak = product_operations(name, feed) / times[str(threads)], peak_operations / times["peak"]
            line += f"; {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the measured {peak / 1e9:.0f}"
        print(line, flush=True)


def report_new_shapes(threads: int) -> None:
    run, ratios = contenders.load_trunkline(models.path("minilm"), threads), []
    run(models.feed("minilm", 1, length=128))
    for length in range(8, 72):
        feed, marks = models.feed("minilm", 1, length=length), [time.perf_counter()]
        for _ in range(4):
            run(feed)
            marks.append(time.perf_counter())
        first, *repeats = np.diff(marks)
        ratios.append(first / statistics.median(repeats))
    print(f"minilm, lengths 8 to 71: a new shape takes {statistics.median(ratios):.2f}x a repeated one (median)")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    add_threads_option(parser)
    parser.add_argument("--seconds", type=float, default=3, help="time to spend on a model (default: %(default)s)")
    arguments = parser.parse_args()
    report_peak_and_threads(arguments.threads, arguments.seconds)
    report_new_shapes(arguments.threads)


if __name__ == "__main__":
    main()
