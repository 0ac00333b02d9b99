"""Runs the kernel tests on an emulated Arm processor. Needs Debian's mmdebstrap and qemu-user."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[3]
ROOT = Path.home() / ".cache/trunkline-bench/arm64"
PACKAGES = "blake3 google-re2 llvmlite ml-dtypes mmh3 numpy onnx psutil pytest pytest-timeout scipy"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests run NEON on Arm itself"),
    pytest.mark.skipif(not all(map(shutil.which, ["mmdebstrap", "qemu-aarch64"])), reason="needs the two programs"),
]


def install_arm_python():
    if not (ROOT / "usr/bin/python3.11").exists():
        base = ["--variant=extract", "--architectures=arm64", "--include=python3,libstdc++6", "bookworm"]
        subprocess.run(["mmdebstrap", "--quiet", *base, ROOT], check=True)
    if not (ROOT / "site").exists():
        wheels = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
        wheels += ["--platform=manylinux2014_aarch64", "--python-version=3.11", "--only-binary=:all:"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--constraint", PROJECT / "constraints.txt"]
        subprocess.run([*pip, *wheels, "--target", ROOT / "site", *PACKAGES.split()], check=True)


@pytest.mark.parametrize(("processor", "targets"), [("neoverse-n1", "neon or dotprod"), ("max,sve=off", "bf16")])
def test_the_kernel_tests_pass_on_neon(processor, targets):
    install_arm_python()
    python = ["qemu-aarch64", "-cpu", processor, "-L", ROOT, ROOT / "usr/bin/python3.11"]
    # ONNX Runtime does not start there.
    without_oracle = "not (onnx_runtime or the_peer or keeps_every_bit or quantised_lstm)"
    tests = ["tests/engine/cpu", "-k", f"({targets}) and not compile and {without_oracle}", "--timeout=1200"]
    paths = os.pathsep.join(map(str, [PROJECT / "engine", ROOT / "site"]))
    subprocess.run(
        [*python, "-m", "pytest", "-q", *tests], check=True, cwd=PROJECT, env=os.environ | {"PYTHONPATH": paths}
    )
