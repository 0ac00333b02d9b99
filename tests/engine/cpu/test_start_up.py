"""A process loads LLVM only to make a kernel that the cache lacks."""

import os
import subprocess
import sys

import numpy as np

from tests.engine.support import node_model
from trunkline.providers.cpu.jit import backend

_SCRIPT = """
import sys, numpy as np, trunkline
session = trunkline.InferenceSession(sys.argv[1])
(y,) = session.run(None, {session.get_inputs()[0].name: np.zeros(1000, np.float32)})
print(y.sum(), "libllvmlite" in open("/proc/self/maps").read())
"""


def test_a_warm_cache_serves_without_llvm(tmp_path):
    model, _ = node_model("Exp", [np.zeros(1000, np.float32)])
    (path := tmp_path / "exp.onnx").write_bytes(model.SerializeToString())
    environment = os.environ | {"TRUNKLINE_CACHE_DIR": str(tmp_path / "cache")}
    answers = [subprocess.check_output([sys.executable, "-c", _SCRIPT, path], env=environment) for _ in range(2)]
    assert answers == [b"1000.0 True\n", b"1000.0 False\n"]


def test_only_pages_that_the_file_can_give_back_are_unmapped():
    entry = "{}-ff r--p 0 0:1 7 /lib/libllvmlite.so\nAnonymous: {} kB\nLazyFree: 0 kB\nSwap: {} kB\nSwapPss: 0 kB\n"
    listing = entry.format("a0", 4, 0) + entry.format("b0", 0, 4) + entry.format("c0", 0, 0)
    assert backend._UNCHANGED_MAPPING.findall(listing) == [("c0", "ff")]
    assert backend._read_only_ranges()
