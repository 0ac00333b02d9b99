"""The Dockerfile's steps in a clean Debian root, and the result run as a container would run it."""

import os
import subprocess

import psutil
import pytest

from tests.production.dockerfile import Builder
from tests.production.support import NUMBERS, body, program
from tests.project.processes import ROOT, curl_infer, free_ports, run, serving
from tests.server.repository.support import write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]


@pytest.fixture
def base():
    """Stands in for python:3.13-slim: a minimal Debian with Python in /usr/local, and no compiler."""
    root = ROOT / "build/base-root"
    if not (root / "etc/os-release").exists():
        run(program("debootstrap"), "--variant=minbase", "bookworm", root)
    if not (root / "usr/local/bin/python").exists():
        python = ["--prefix", root / "opt/python", "--relocate-prefix", "/usr/local", "python=3.13", "pip"]
        run(program("micromamba"), "create", "--yes", "--channel", "conda-forge", *python)
        run("rm", "-r", root / "usr/local")
        (root / "opt/python").rename(root / "usr/local")
    return root


def test_the_cpu_image_serves_as_a_plain_user_on_a_read_only_root(base, tmp_path):
    image, ports = Builder(base, tmp_path).build("cpu"), free_ports()
    write(image.path("/models"), NUMBERS)
    variables = {f"TRUNKLINE_{name.upper()}_PORT": port for name, port in ports._asdict().items()}
    variables["TRUNKLINE_HOST"] = "127.0.0.1"  # this shares the host's network
    check = image.command(*image.words("HEALTHCHECK"), **variables)
    assert subprocess.run(check, capture_output=True).returncode == 1

    start = image.command(*image.words("ENTRYPOINT"), *image.words("CMD"), **variables)
    with serving(start, ports, tmp_path / "log") as server:
        assert psutil.Process(server.pid).uids().effective == 10001
        assert curl_infer(ports, "double", body())["y"]["data"] == [2] * 4
        assert "<title>Trunkline" in run("curl", "--noproxy", "*", f"http://127.0.0.1:{ports.http}/console")
        run(*check)
        assert "Read-only" in subprocess.run(image.command("touch", "/tmp/x"), capture_output=True, text=True).stderr
    assert server.returncode == 0
    assert "WARNING" not in (tmp_path / "log").read_text()
    assert any(image.path("/var/cache/trunkline/kernels").iterdir())
