import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn import datasets

import trunkline as rt
from examples.build_repository import split
from tests.project.processes import ROOT, copy_checkout, free_ports, run, serving


@pytest.mark.parametrize(
    ("name", "load", "label_of"),
    [
        ("iris", datasets.load_iris, lambda data, target: data.target_names[target]),
        ("breast_cancer", datasets.load_breast_cancer, lambda data, target: data.target_names[target]),
        ("digits", datasets.load_digits, lambda data, target: target),
        ("digits_parity", datasets.load_digits, lambda data, target: target % 2),
    ],
)
def test_each_example_classifies_held_out_data(example_repository, name, load, label_of):
    data = load()
    _, features, _, targets = split(data)
    session = rt.InferenceSession(example_repository / f"{name}.onnx")
    (labels,) = session.run(["label"], {session.get_inputs()[0].name: features})
    assert np.mean(labels == label_of(data, targets)) > 0.9


def test_the_digit_models_differ_only_in_their_heads(example_repository):
    digits, parity = (onnx.load(example_repository / f"{name}.onnx").graph for name in ("digits", "digits_parity"))
    assert [ours.name for ours in digits.initializer if ours not in parity.initializer] == ["weight2", "bias2"]


def assert_printed_curl_line_works(checkout, log, *make_arguments):
    ports = free_ports()
    variables = [f"{name.upper()}_PORT={port}" for name, port in ports._asdict().items()]
    with serving(["make", "serve", *variables, *make_arguments], ports, log, cwd=checkout):
        (line,) = re.findall(r"^ +(curl .*)$", log.read_text(), re.MULTILINE)
        reply = json.loads(run(*shlex.split(line), "--noproxy", "*"))
    assert {output["name"]: output["data"] for output in reply["outputs"]}["label"] == ["setosa"]


def test_make_serve_prints_a_curl_line_that_works(example_repository, tmp_path):
    already_set_up = ["--assume-old=examples", f"EXAMPLES={example_repository}", f"BIN={Path(sys.executable).parent}"]
    assert_printed_curl_line_works(ROOT, tmp_path / "log", *already_set_up)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_make_serve_sets_up_a_fresh_checkout_with_only_what_it_needs(tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    assert_printed_curl_line_works(checkout, tmp_path / "log", f"PYTHON={sys.executable}")
    installed = {package["name"] for package in json.loads(run(checkout / ".venv/bin/pip", "list", "--format=json"))}
    assert not installed & {"onnxruntime", "pytest", "torch"}
    assert run("git", "status", "--porcelain", cwd=checkout) == ""
