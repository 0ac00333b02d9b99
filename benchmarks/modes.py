"""Time the engine in bfloat16 and on each lesser instruction set, against ONNX Runtime in fp32 at its best.

Where the processor multiplies bfloat16, the targets are 2x ONNX Runtime and 1.1x OpenVINO in bfloat16.
"""

import argparse
import functools
import os
from unittest import mock

from benchmarks import contenders, models
from benchmarks.cases import CASES, Case
from benchmarks.measure import add_threads_option, duration, interleave, relative_error
from trunkline.providers.cpu.jit import bfloat16, current_target
from trunkline.providers.cpu.jit.target import runnable_targets

WORK = ("minilm/1x16", "minilm/1x128", "vit-script/1", "resnet50-script/1", "gpt2-script/1x1x200")


def report(case: Case, threads: int, seconds: float) -> None:
    path, feed = models.path(case.model), case.feed()
    runners = {"onnxruntime": contenders.load_onnxruntime(path, threads)}
    for target in runnable_targets()[1:]:
        with mock.patch.dict(os.environ, TRUNKLINE_CPU_TARGET=target.name):
            runners[target.name] = contenders.load_trunkline(path, threads)
            runners[target.name](feed)  # a plan may only be made now
    runners[current_target().name] = contenders.load_trunkline(path, threads)
    runners["bf16"] = contenders.load_trunkline(path, threads, precision="bf16")
    if bfloat16.has_pair_sums(current_target()) and (peer := contenders.load_openvino(path, threads, "bf16")):
        runners["openvino bf16"] = peer
    errors = {name: relative_error(run(feed), runners["onnxruntime"](feed)) for name, run in runners.items()}
    times = interleave({name: functools.partial(run, feed) for name, run in runners.items()}, seconds)
    for name, time in times.items():
        print(f"{case.name:<22}{name:<15}{duration(time):>11}{times['onnxruntime'] / time:>7.2f}x{errors[name]:>10.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modes", description=__doc__)
    add_threads_option(parser)
    parser.add_argument("--seconds", type=float, default=4, help="time to spend on a model (default: %(default)s)")
    arguments = parser.parse_args()
    print(f"{'case':<22}{'mode':<15}{'time':>11}{'vs ORT':>8}{'error':>10}")
    for case in CASES:
        if case.name in WORK:
            report(case, arguments.threads, arguments.seconds)


if __name__ == "__main__":
    main()
