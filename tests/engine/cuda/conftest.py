import pytest

from tests.engine.cuda import emulator
from trunkline.providers.cuda import CudaProvider


@pytest.fixture
def emulated(monkeypatch):
    device = emulator.Device()
    monkeypatch.setattr(CudaProvider, "requires", ())
    monkeypatch.setattr(CudaProvider, "open_device", staticmethod(lambda number: device))
    return device


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Runs the test on the emulator, and again on a real GPU when those tests are asked for."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
