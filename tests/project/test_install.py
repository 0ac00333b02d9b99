"""Trunkline installed as a user would, away from the checkout."""

import shutil
import sys
import venv

import pytest

from tests.project.processes import copy_checkout, curl_infer, free_ports, run, serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

VIRGINICA = {"inputs": [{"name": "X", "shape": [1, 4], "datatype": "FP32", "data": [7.7, 3.0, 6.1, 2.3]}]}


def built_wheel(checkout):
    run(sys.executable, "-m", "build", checkout)  # by way of the source archive, which must be complete too
    (wheel,) = checkout.glob("dist/*.whl")
    return wheel


def git_url(checkout):
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_it_serves_without_a_compiler_or_onnxruntime(source, example_repository, tmp_path):
    checkout, programs = copy_checkout(tmp_path / "checkout"), tmp_path / "venv/bin"
    venv.create(programs.parent, with_pip=True)
    run(programs / "pip", "install", source(checkout), cwd=tmp_path)
    shutil.rmtree(checkout)
    assert "onnxruntime" not in run(programs / "pip", "freeze")

    ports = free_ports()
    command = ["trunkline", "serve", example_repository, *ports.flags()]
    bare = {"PATH": str(programs), "HOME": str(tmp_path)}
    with serving(command, ports, tmp_path / "log", env=bare, cwd=tmp_path) as server:
        assert curl_infer(ports, "iris", VIRGINICA)["label"]["data"] == ["virginica"]
    assert server.returncode == 0
