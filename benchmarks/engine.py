"""Time Trunkline's engine against ONNX Runtime and OpenVINO, on the same threads and with its answers checked.

A ratio above 1 means that Trunkline is faster. The exit status is 1 if a case fails or gives a wrong answer.
"""

import argparse
import functools
import json
import platform
import statistics
import sys
import traceback
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from llvmlite import binding

from benchmarks import contenders, models
from benchmarks.cases import CASES, Case
from benchmarks.measure import FLOAT_TOLERANCE, add_threads_option, duration, interleave, relative_error

# Rounding is chaotic in a quantised model, so it is judged by its mean distance from the float original.
QUANTISED_ERROR_ALLOWANCE = 1.1
QUANTISED_SAMPLES = 16

PEERS = ("onnxruntime", "openvino")
ROW = "{:<28}{:>11}{:>11}{:>11}{:>8}{:>8}{:>8}{:>7}{:>9}  {}"
HEADER = ROW.format("case", "trunkline", "ORT", "OpenVINO", "vs ORT", "vs OV", "target", "floor", "error", "")


@dataclass(frozen=True)
class Result:
    case: str
    seconds: dict[str, float]
    ratios: dict[str, float]
    target: float
    floor: float | None
    error: float
    tolerance: float

    @property
    def correct(self) -> bool:
        return self.error <= self.tolerance

    @property
    def verdict(self) -> str:
        ratio = min(self.ratios.values())
        if not self.correct:
            return f"WRONG (error above {self.tolerance:.1e})"
        if ratio >= self.target:
            return "meets target"
        return "BELOW FLOOR" if self.floor and ratio < self.floor else "below target"

    def row(self) -> str:
        times = [duration(self.seconds[name]) if name in self.seconds else "-" for name in ("trunkline", *PEERS)]
        ratios = [_ratio(value) for value in (*map(self.ratios.get, PEERS), self.target, self.floor)]
        return ROW.format(self.case, *times, *ratios, f"{self.error:.1e}", self.verdict)


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _accuracy(case: Case, ours: contenders.Runner, oracle: contenders.Runner, threads: int) -> tuple[float, float]:
    """Trunkline's error, and the most that it may be."""
    if case.original is None:
        return relative_error(ours(case.feed()), oracle(case.feed())), FLOAT_TOLERANCE
    original = contenders.load_onnxruntime(models.path(case.original), threads)
    samples = [(feed, original(feed)) for feed in map(case.feed, range(QUANTISED_SAMPLES))]
    our_error, oracle_error = (
        statistics.mean(relative_error(run(feed), exact) for feed, exact in samples) for run in (ours, oracle)
    )
    return our_error, QUANTISED_ERROR_ALLOWANCE * oracle_error


def run_case(case: Case, threads: int, seconds: float) -> Result:
    path, feed = models.path(case.model), case.feed()
    runners = {
        "trunkline": contenders.load_trunkline(path, threads),
        "onnxruntime": contenders.load_onnxruntime(path, threads),
        "openvino": contenders.load_openvino(path, threads),
    }
    calls = {name: functools.partial(run, feed) for name, run in runners.items() if run}
    for warm_up in calls.values():
        warm_up()
    times = interleave(calls, seconds)
    ratios = {peer: times[peer] / times["trunkline"] for peer in PEERS if peer in times}
    # Checked after the timing, so that state left behind by earlier runs would show.
    error, tolerance = _accuracy(case, runners["trunkline"], runners["onnxruntime"], threads)
    return Result(case.name, times, ratios, case.target, case.floor, error, tolerance)


def environment(threads: int) -> dict[str, str | int]:
    versions = {package: version(package) for package in ("trunkline", *PEERS, "llvmlite")}
    return {"cpu": binding.get_host_cpu_name(), "threads": threads, "python": platform.python_version()} | versions


def _matching(text: str) -> list[Case]:
    """The case of exactly this name, or else all whose names contain it."""
    cases = [case for case in CASES if text == case.name] or [case for case in CASES if text in case.name]
    if not cases:
        raise argparse.ArgumentTypeError(f"{text!r} matches none of {', '.join(case.name for case in CASES)}")
    return cases


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("filters", nargs="*", type=_matching, help="case names, or parts of them (default: all)")
    add_threads_option(parser)
    parser.add_argument("--seconds", type=float, default=3, help="time to spend timing a case (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def main() -> int:
    arguments = _arguments()
    cases = [case for case in CASES if any(case in matches for matches in arguments.filters or [CASES])]
    for case in cases:
        models.path(case.model)  # exporters are noisy and busy: get them done before the table starts
    setting = environment(arguments.threads)
    print(", ".join(f"{key} {value}" for key, value in setting.items()), HEADER, sep="\n", flush=True)
    results, failures = [], {}
    for case in cases:
        try:
            results.append(run_case(case, arguments.threads, arguments.seconds))
            print(results[-1].row(), flush=True)
        except Exception as error:  # one broken model should not cost the rest of a long run
            traceback.print_exc()
            failures[case.name] = repr(error)
            print(f"{case.name:<28}FAILED", flush=True)
    if arguments.json:
        rows = [asdict(result) | {"verdict": result.verdict} for result in results]
        arguments.json.write_text(json.dumps({"environment": setting, "results": rows, "failures": failures}, indent=2))
    return int(bool(failures) or not all(result.correct for result in results))


if __name__ == "__main__":
    sys.exit(main())
