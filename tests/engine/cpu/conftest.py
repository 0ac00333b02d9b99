import pytest

from trunkline.providers.cpu.jit.target import runnable_targets


@pytest.fixture(params=[target.name for target in runnable_targets()])
def each_target(request, monkeypatch):
    monkeypatch.setenv("TRUNKLINE_CPU_TARGET", request.param)


@pytest.fixture(params=[target.name for target in runnable_targets(byte_dots=True)])
def each_integer_target(request, monkeypatch):
    monkeypatch.setenv("TRUNKLINE_CPU_TARGET", request.param)
