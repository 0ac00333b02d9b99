"""Generated kernels give NumPy's answers, and compile for every supported architecture."""

import numpy as np
import pytest

from tests.engine.cuda import emulator
from tests.engine.cuda.cases import CASES, CUDA, in_numpy, on_gpu, steps
from tests.engine.support import assert_same
from trunkline.providers.cuda import compiler
from trunkline.providers.cuda.kernels import tiles
from trunkline.providers.cuda.lowering import products

NETWORKS = ["encoder", "packed encoder", "residual network", "longformer"]
PRECISIONS = {"encoder": "bf16", "packed encoder": "fp16", "residual network": "fp16", "vectors": "tf32"}
"""For compiling: between them, the cases then cover every precision."""
ERRORS = {"tf32": 1e-3, "fp16": 3e-3, "bf16": 3e-2}


def relative_error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(gpu, name):
    model, feed = CASES[name]
    session = on_gpu(model)
    assert_same(session.run(None, feed), in_numpy(model).run(None, feed), rtol=1e-5, atol=1e-5)
    assert steps(session)[-1].provider == CUDA


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("name", NETWORKS)
def test_lower_precisions_stay_close(gpu, name, precision):
    model, feed = CASES[name]
    (actual,), (expected,) = on_gpu(model, precision=precision).run(None, feed), in_numpy(model).run(None, feed)
    assert relative_error(actual, expected) < ERRORS[precision]


@pytest.mark.parametrize("rank", range(0, 24, 3))
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_tile_gives_the_same_product(gpu, monkeypatch, precision, rank):
    ranked = tiles.ranked
    monkeypatch.setattr(tiles, "ranked", lambda *arguments: (ranked(*arguments) * 24)[rank : rank + 1])
    for name in ("split product", "deep convolution"):
        model, feed = CASES[name]
        session = on_gpu(model, precision=precision, cudnn_conv_algo_search="DEFAULT")
        (first,), (again,), (expected,) = (each.run(None, feed) for each in (session, session, in_numpy(model)))
        assert relative_error(first, expected) < ERRORS.get(precision, 2e-6)
        assert_same(again, first, rtol=0, atol=0)


def compile_all(device, monkeypatch, target, runs):
    monkeypatch.setattr(emulator, "_launch", lambda call: None)
    device.target = target
    for name, precision in runs:
        model, feed = CASES[name]
        on_gpu(model, precision=precision).run(None, feed)
    for binary in compiler.build(device.sources, target.capability).values():
        assert binary.cubin.startswith(b"\x7fELF")
        assert binary.shared_bytes <= target.shared_bytes


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRUNKLINE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("target", [emulator.AMPERE, emulator.HOPPER], ids=["sm_80", "sm_90"])
def test_every_kernel_compiles(emulated, empty_cache, monkeypatch, target):
    monkeypatch.setattr(products, "TILES_TIMED", 1)
    compile_all(emulated, monkeypatch, target, [(name, PRECISIONS.get(name, "fp32")) for name in CASES])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("target", [emulator.AMPERE, emulator.HOPPER], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("precision", ["fp32", *ERRORS])
def test_every_tile_compiles_in_every_precision(emulated, empty_cache, monkeypatch, target, precision):
    monkeypatch.setattr(products, "TILES_TIMED", 100)
    compile_all(emulated, monkeypatch, target, [(name, precision) for name in NETWORKS])
