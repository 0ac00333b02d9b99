import numpy as np
import onnx
import pytest
from scipy import special

from tests.engine.cpu.cases import CASES, made
from tests.engine.cpu.fences import assert_keeps_to_its_memory
from tests.engine.graphs import Net, assert_compiles_right, launches_of, session_of
from tests.engine.support import assert_same
from trunkline.errors import InvalidArgument
from trunkline.ops import limits
from trunkline.providers.cpu import pool, provider
from trunkline.providers.cpu.jit import compiler, linker
from trunkline.providers.cpu.jit.target import TARGETS, runnable_targets
from trunkline.providers.cpu.lowering import registry


@pytest.mark.parametrize("name", CASES)
def test_kernels_agree_with_the_operator_definitions(name, each_target):
    model, feeds = made(name)
    assert launches_of(assert_compiles_right(model, *feeds))


@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if target not in runnable_targets()])
def test_kernels_compile_and_link_for_the_processors_that_this_is_not(target, monkeypatch):
    pool.leader(release_gil=True)
    compiled = []
    monkeypatch.setattr(provider, "current_target", lambda: TARGETS[target])
    monkeypatch.setattr(compiler, "_addresses", {})
    monkeypatch.setattr(compiler, "link", lambda code, name: compiled.append(code) or linker.link(code, name))
    for name in CASES:
        session_of(made(name)[0])
    machine = {"x86_64": 62, "aarch64": 183}[TARGETS[target].triple.split("-")[0]]
    assert {int.from_bytes(code[18:20], "little") for code in compiled} == {machine}


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_kernels_touch_only_their_own_memory_and_never_read_leftovers(name, at_end, monkeypatch):
    assert_keeps_to_its_memory(*made(name), at_end, monkeypatch)


@pytest.mark.parametrize("name", CASES)
def test_the_thread_count_never_changes_a_bit(name):
    model, feeds = made(name)
    assert_same(*(session_of(model, threads=threads).run(None, feeds[-1]) for threads in (1, 5)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "exact"),
    [("Erf", special.erf), ("Sigmoid", special.expit)]
    + [(op, getattr(np, op.lower())) for op in ("Exp", "Expm1", "Log", "Tanh", "Sin", "Cos", "Atan")],
)
def test_functions_are_right_to_a_few_units_in_the_last_place(op, exact, each_target):
    net = Net()
    model = net.model(getattr(net, op)(net.input("x", ["n"])))
    next(entry for entry in model.opset_import if not entry.domain).version = onnx.defs.onnx_opset_version()
    anything = net.rng.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 88.7, 88.8, -87.3, -103, 1e-45, 1]
    x = np.concatenate([anything, net.random(100_000, scale=5), np.arange(9999) * np.pi / 2, edges], dtype=np.float32)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    assert_same(session_of(model).run(None, {"x": x})[0], expected, rtol=6e-7, atol=2e-38)


def test_powers_are_right_to_a_few_units_in_the_last_place(each_target):
    net = Net()
    model = net.model(net.Pow(net.input("x", ["n"]), net.input("y", ["n"])))
    edges = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-45, 1e38, 127.9, -140, np.inf, -np.inf, np.nan]
    x = np.exp(net.random(50_000, scale=10) * net.rng.random(50_000) ** 4)
    pairs = zip((x, net.random(50_000, scale=50) / (np.log(x) + 1e-9)), np.meshgrid(edges, edges))
    x, y = (np.append(usual, edge).astype(np.float32) for usual, edge in pairs)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float64) ** y).astype(np.float32)
    assert_same(session_of(model).run(None, {"x": x, "y": y})[0], expected, rtol=6e-7, atol=2e-45)


@pytest.mark.parametrize(
    ("op", "exact"), [("Exp", np.exp), ("Sigmoid", special.expit), ("Tanh", np.tanh), ("Erf", special.erf)]
)
def test_float64_functions_keep_its_precision(op, exact, each_target):
    net = Net()
    session = session_of(net.model(getattr(net, op)(net.input("x", ["n"], np.float64))))
    x = np.append(net.rng.standard_normal(9999) * [[1], [300]], [0, np.inf, -np.inf, np.nan, 709.7, 709.8, -745])
    with np.errstate(all="ignore"):
        assert_same(session.run(None, {"x": x})[0], exact(x), rtol=1e-15, atol=1e-308)
    assert launches_of(session) == [[op]]


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
def test_an_index_out_of_range_is_named_and_the_next_run_is_unharmed(index):
    net = Net()
    table = net.random(5, 300)
    session = session_of(net.model(net.Gather(table, net.input("i", ["n"], np.int64))))
    indices = np.zeros(4000, np.int64)
    indices[3456] = index
    with pytest.raises(InvalidArgument, match=rf"Gather node 'v0': index {index} is outside the range \[-5, 4\]"):
        session.run(None, {"i": indices})
    assert_same(session.run(None, {"i": np.array([-5, 4])})[0], table[[0, 4]])


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_attention_is_right_when_whole_blocks_of_keys_are_masked_or_far_outweighed(masked):
    model, feeds = made("attention-5-13-(1,2,'q','k')")
    feed = feeds[-1]
    feed["m"][..., 0::4, :700] = feed["m"][..., 1::4, 300:] = masked
    feed["m"][..., 2::4, 1200] = 500
    feed["m"][0, 1, 7] = -np.inf if masked == -1e4 else masked
    assert_compiles_right(model, feed)


def test_a_channel_is_not_copied_for_each_of_many_filters(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSOR_BYTES", 1 << 20)
    net = Net()
    bank = net.Conv(net.input("x", [1, 2, "n"]), net.random(256, 1, 32, scale=0.2), group=2, strides=[32])
    assert_compiles_right(net.model(bank), {"x": net.random(1, 2, 4096)})


def test_the_code_of_attention_does_not_grow_with_the_width_of_a_head(monkeypatch):
    def longest_text(features):
        net, lengths = Net(), []
        monkeypatch.setattr(registry, "load", lambda kernel: lengths.append(len(kernel.text())) or 0)
        monkeypatch.setattr(registry, "remembered", lambda call, nodes, make: make())
        scores = net.MatMul(net.input("q", [1, 1, 8, 4]), net.Transpose("q", perm=(0, 1, 3, 2)))
        session_of(net.model(net.MatMul(net.Softmax(scores), net.input("v", [1, 1, 8, features]))))
        return max(lengths)

    assert longest_text(60_000) < 1.1 * longest_text(6_000)
