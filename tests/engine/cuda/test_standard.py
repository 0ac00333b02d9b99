"""The standard's own operator tests, and the CPU provider's cases, with the CUDA provider first."""

import pytest

from tests.engine import test_onnx_nodes as standard
from tests.engine.cpu import cases as cpu_cases
from tests.engine.cuda.cases import in_numpy, on_gpu
from tests.engine.support import assert_same


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in standard.CASES if name not in standard.EXCEPTIONS])
def test_node(gpu, monkeypatch, name):
    monkeypatch.setattr(standard, "run", lambda model, feed: on_gpu(model).run(None, feed))
    standard.test_node(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", cpu_cases.CASES)
def test_what_the_cpu_kernels_find_hard(gpu, name):
    model, feeds = cpu_cases.made(name)
    session, oracle = on_gpu(model), in_numpy(model)
    for feed in feeds:
        assert_same(session.run(None, feed), oracle.run(None, feed), rtol=2e-5, atol=2e-5)
