"""The standard's own operator tests, with the CUDA provider first."""

import pytest

from tests.engine import test_onnx_nodes as standard
from tests.engine.cuda.cases import on_gpu


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in standard.CASES if name not in standard.EXCEPTIONS])
def test_node(gpu, monkeypatch, name):
    monkeypatch.setattr(standard, "run", lambda model, feed: on_gpu(model).run(None, feed))
    standard.test_node(name)
