"""The benchmark's own judgement: a wrong answer or a slow case must not pass for a good one."""

import json
import math
import sys

import numpy as np
import pytest

from benchmarks import models
from benchmarks.cases import CASES
from benchmarks.engine import Result
from benchmarks.measure import relative_error
from tests.project.processes import ROOT, run

EXPECTED = [np.array([0, 1]), np.array([3, 4], np.float32)]


@pytest.mark.parametrize(
    ("second_output", "error"),
    [
        (np.array([3, 4], np.float32), 0),
        (np.array([3, 5], np.float32), 0.2),
        (np.array([3, np.nan], np.float32), math.inf),
        (np.array([[3, 4]], np.float32), math.inf),
        (np.array([3, 4], np.float64), math.inf),
    ],
)
def test_the_error_is_that_of_the_worst_output(second_output, error):
    assert relative_error([EXPECTED[0], second_output], EXPECTED) == pytest.approx(error)


def test_a_missing_output_is_an_error():
    assert relative_error(EXPECTED[:1], EXPECTED) == math.inf


@pytest.mark.parametrize(
    ("ratio", "error", "verdict"),
    [(1.2, 0, "meets target"), (1.0, 0, "below target"), (0.8, 0, "BELOW FLOOR"), (1.2, 2e-4, "WRONG")],
)
def test_a_case_is_judged_against_the_faster_peer(ratio, error, verdict):
    ratios = {"onnxruntime": 5.0, "openvino": ratio}
    assert Result("case", {}, ratios, target=1.2, floor=0.9, error=error, tolerance=1e-4).verdict.startswith(verdict)


def test_cases_have_distinct_names_and_repeatable_feeds():
    assert len({case.name for case in CASES}) == len(CASES)
    for case in CASES:
        np.testing.assert_equal(case.feed(), case.feed())
        batched = [array for name, array in case.feed().items() if name != "scales"]  # a voice's three settings
        assert {len(array) for array in batched} == {case.batch}
        assert case.original is None or case.original in models.MODELS


@pytest.mark.slow
def test_the_benchmark_times_all_three_engines(tmp_path):
    report = tmp_path / "report.json"
    run(sys.executable, "-m", "benchmarks.engine", "minilm/1x16", "--seconds=0", "--json", report, cwd=ROOT)
    (result,) = json.loads(report.read_text())["results"]
    assert set(result["seconds"]) == {"trunkline", "onnxruntime", "openvino"}
    assert result["error"] < 1e-4
