"""Providers from other packages, found by entry point."""

import numpy as np
import pytest

import trunkline
from tests.engine.support import assert_same, parse
from trunkline.errors import Fail, InvalidArgument
from trunkline.providers import Provider, Step

MODEL = parse("g (float[n] x) => (float[n] y) { [before] a = Abs(x) [root] b = Sqrt(a) [after] y = Neg(b) }")
ENTRY_POINTS = f"""[trunkline.providers]
RootProvider = {__name__}:RootProvider
NeedyProvider = {__name__}:NeedyProvider
BrokenProvider = no_such_module:Provider
CPUExecutionProvider = no_such_module:Provider
"""


class Root(Step):
    provider = "RootProvider"

    def __init__(self, part):
        self.nodes, self.inputs, self.outputs = part.nodes, part.inputs, part.outputs

    def __call__(self, inputs, sizes, run):
        return [np.sqrt(inputs[0])]


class RootProvider(Provider):
    name = "RootProvider"

    def __init__(self, options):
        super().__init__(options)
        if "port" in options:
            raise OSError(f"nothing is plugged into {options['port']}")

    def claims(self, node):
        return node.kind == "Sqrt"

    def compile(self, part, known):
        return Root(part)


class NeedyProvider(RootProvider):
    requires = ("no_such_module",)


@pytest.fixture(autouse=True)
def installed_package(tmp_path, monkeypatch):
    (folder := tmp_path / "roots-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: roots\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)


def start(*providers):
    return trunkline.InferenceSession(MODEL.SerializeToString(), providers=providers)


def test_a_plug_in_runs_what_it_claims():
    session = start("RootProvider")
    assert_same(session.run(None, {"x": np.array([-4, 9], np.float32)}), [np.array([-2, -3], np.float32)])
    assert session.get_placements() == [
        ("before", "Abs", "CPUExecutionProvider"),
        ("root", "Sqrt", "RootProvider"),
        ("after", "Neg", "CPUExecutionProvider"),
    ]


def test_the_first_provider_has_first_pick():
    placements = start("CPUExecutionProvider", "RootProvider").get_placements()
    assert {placement.provider for placement in placements} == {"CPUExecutionProvider"}


def test_only_providers_that_can_be_imported_are_available():
    available, known = set(trunkline.get_available_providers()), set(trunkline.get_all_providers())
    assert {"RootProvider", "CPUExecutionProvider"} <= available
    assert {"NeedyProvider", "BrokenProvider"} <= known - available


@pytest.mark.parametrize(
    ("provider", "error", "message"),
    [
        ("NeedyProvider", Fail, "NeedyProvider cannot start: the package no_such_module is not installed"),
        ("BrokenProvider", Fail, "BrokenProvider cannot start: ModuleNotFoundError"),
        (("RootProvider", {"port": "USB"}), Fail, "RootProvider cannot start: OSError: nothing is plugged into USB"),
        ("RoofProvider", InvalidArgument, "unknown provider 'RoofProvider'.*RootProvider"),
    ],
)
def test_no_silent_fall_back(provider, error, message):
    with pytest.raises(error, match=message):
        start(provider, "CPUExecutionProvider")
