"""Requests for the small models, and the outside programs that these tests run."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton
from onnx import helper

from tests.project.processes import ROOT
from tests.server.repository.support import model_of, scaler, tensor
from tests.server.support import PATIENCE

NUMBERS = {"double.onnx": scaler(2), "triple.onnx": scaler(3)}
DEPLOY = ROOT / "deploy"


def family(size):
    """Models that differ only in a last, small layer."""
    trunk = np.random.default_rng(0).normal(size=(4, 4096)).astype(np.float32)
    nodes = [helper.make_node("MatMul", ["x", "trunk"], ["h"]), helper.make_node("Relu", ["h"], ["r"])]
    nodes.append(helper.make_node("MatMul", ["r", "head"], ["y"]))
    weights = [{"trunk": trunk, "head": np.full((4096, 1), n + 1, np.float32)} for n in range(size)]
    ports = [tensor("x", ["n", 4])], [tensor("y", ["n", 1])]
    return {f"relative{n}.onnx": model_of(nodes, *ports, each) for n, each in enumerate(weights)}


def body(rows=1, **parameters):
    x = {"name": "x", "datatype": "FP32", "shape": [rows, 4], "data": [1] * 4 * rows}
    return {"inputs": [x], "parameters": parameters}


def ones():
    return [triton.InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.ones((1, 4), np.float32))]


def first_value(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"][0]["data"][0]


def refusal(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def status_at(url):
    """0 while nothing listens there."""
    try:
        return httpx.get(url, timeout=PATIENCE, trust_env=False).status_code
    except httpx.TransportError:
        return 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def program(name):
    """The path of a program that is not Python's. Without it the test is skipped, except under `.ci/run`."""
    path = shutil.which(name, path=os.pathsep.join([str(ROOT / "build/tools/bin"), os.environ["PATH"], "/usr/sbin"]))
    if path is None:
        (pytest.fail if os.environ.get("TRUNKLINE_TEST_PROGRAMS") == "required" else pytest.skip)(f"needs {name}")
    return path


@contextlib.contextmanager
def running(*command, **options):
    """A program in the background. Its output is shown if the test fails."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        try:
            yield process
        finally:
            process.terminate()
            process.wait()
            log.seek(0)
            print(log.read())
