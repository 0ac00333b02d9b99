"""Custom operators."""

import numpy as np
import pytest

import trunkline as rt
from tests.engine.session.support import X, session
from tests.engine.support import assert_same
from trunkline import errors
from trunkline.ops import registry
from trunkline.session import custom


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_definitions", dict(registry._definitions))
    custom.load_installed.cache_clear()
    yield
    custom.load_installed.cache_clear()


def calling(node="Op(x)"):
    return session(f"g (float[n, 3] x) => (y) {{ r = com.example.{node}\n y = Neg(r) }}")


def test_a_function_gets_attributes_and_may_return_sizes_that_the_data_decides():
    @rt.custom_operator("com.example", "Above")
    def above(x, *, limit, label="kept"):
        return x[x > limit], np.array([label])

    loaded = session("g (float[n, 3] x) => (y, s) { r, s = com.example.Above <limit = 2.0> (x)\n y = Neg(r) }")
    assert_same(loaded.run(None, {"x": X}), [np.float32([-3, -5, -6]), np.array(["kept"], object)])
    assert_same(loaded.run(["y"], {"x": -X}), [np.float32([-4])])
    assert not loaded.batching().rows_independent
    with pytest.raises(errors.InvalidGraph, match="limit"):
        calling("Above(x)")


def test_a_rowwise_operator_with_types_can_be_batched():
    @rt.custom_operator(
        "com.example", "Op", rowwise=True, types=lambda x: rt.TensorType(np.float32, (x.shape[0], 2 * x.shape[1]))
    )
    def twice(x):
        return np.hstack([x, x])

    assert_same(calling().run(None, {"x": X}), [-np.hstack([X, X])])
    assert calling().batching().rows_independent


def test_calls_are_merged_only_if_the_operator_is_pure():
    calls = []
    for name, pure in (("Pure", True), ("Impure", False)):
        rt.custom_operator("com.example", name, pure=pure)(lambda x, *, name=name: calls.append(name) or x)
        call = f"com.example.{name}(x)"
        session(f"g (float[n, 3] x) => (a, b) {{ a = {call}\n b = {call} }}").run(None, {"x": X})
    assert calls == ["Pure", "Impure", "Impure"]


def _writes(x):
    x[0] = 0


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (_writes, errors.InvalidArgument, "read-only"),
        (lambda x: {}["password"], errors.Fail, "^custom operator com.example.Op raised KeyError$"),
        (lambda x: x[:1], errors.Fail, "unexpected type or shape"),
        (lambda x: x.astype(np.int8), errors.Fail, "unexpected type or shape"),
        (lambda x: None, errors.Fail, "unexpected type or shape"),
    ],
)
def test_a_faulty_function_fails_the_run_before_any_kernel_reads_its_result(function, error, message):
    rt.custom_operator("com.example", "Op", types=lambda x: x)(function)
    with pytest.raises(error, match=message):
        calling().run(None, {"x": X.copy()})


@pytest.mark.parametrize("domain", ["", "ai.onnx", "ai.onnx.ml", "com.microsoft", "trunkline"])
def test_built_in_domains_are_refused(domain):
    with pytest.raises(errors.InvalidArgument, match="reserved"):
        rt.custom_operator(domain, "Op")


def test_installed_packages_register_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "example_operators.py").write_text(
        "import trunkline\ntrunkline.custom_operator('com.example', 'Op')(lambda x: x + 1)"
    )
    (info := tmp_path / "example-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: example\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[trunkline.operators]\nbroken = no_such_module\ngood = example_operators\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert_same(calling().run(None, {"x": X}), [-X - 1])
    with pytest.raises(errors.NotImplemented, match=r"com.example.Other .*\['broken'\] failed to load"):
        calling("Other(x)")
