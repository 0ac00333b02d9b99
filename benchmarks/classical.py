"""Time Trunkline against the `predict` of the scikit-learn estimators that the models were converted from."""

import argparse
import functools
import sys

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import contenders, models
from benchmarks.builders.classical import ESTIMATORS, fitted
from benchmarks.measure import add_threads_option, duration, interleave

ROW_COUNTS = (1, 100, 10_000, 100_000)
# The converter rounds weights and thresholds to float32, which can tip a row that lies on a boundary.
MIN_AGREEMENT = 0.9999
ROW = "{:<10}{:>8}{:>12}{:>14}{:>10}{:>13}"


def compare(kind: str, threads: int) -> bool:
    """Print a line for each row count, and tell whether the labels agreed."""
    estimator, run = fitted(kind), contenders.load_trunkline(models.path(kind), threads)

    def predict(rows: np.ndarray, jobs: int) -> np.ndarray:
        with joblib.parallel_config(n_jobs=jobs):
            return estimator.predict(rows)

    agreements = []
    for count in ROW_COUNTS:
        feed = models.feed(kind, count)
        agreements.append(np.mean(run(feed)[0] == estimator.predict(feed["X"])))
        calls = {
            "trunkline": functools.partial(run, feed),
            # A forest's threads cost more than they save on few rows, so scikit-learn gets the better of both.
            "serial": functools.partial(estimator.predict, feed["X"]),
            "parallel": functools.partial(predict, feed["X"], threads),
        }
        times = interleave(calls, seconds=1)
        ours, theirs = times["trunkline"], min(times["serial"], times["parallel"])
        cells = duration(ours), duration(theirs), f"{theirs / ours:.1f}x", f"{agreements[-1]:.3%}"
        print(ROW.format(kind, count, *cells), flush=True)
    return min(agreements) >= MIN_AGREEMENT


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.classical", description=__doc__)
    add_threads_option(parser)
    threads = parser.parse_args().threads
    print(ROW.format("model", "rows", "trunkline", "scikit-learn", "ratio", "same label"))
    with threadpool_limits(threads):
        agreed = [compare(kind, threads) for kind in ESTIMATORS]
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
