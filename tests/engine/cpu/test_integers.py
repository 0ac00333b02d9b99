import numpy as np
import pytest

from tests.engine.cpu.fences import assert_keeps_to_its_memory
from tests.engine.cpu.integer_cases import CASES, around, made
from tests.engine.graphs import Net, assert_compiles_right, launches_of, plans_of, session_of
from tests.engine.support import assert_same, run_onnxruntime
from trunkline.providers.cpu.jit import compiler
from trunkline.providers.cpu.jit.target import BYTE_DOT_TARGETS, TARGETS
from trunkline.providers.cpu.kernels.integer_tile import integer_tile
from trunkline.providers.cpu.kernels.register_tile import ROWS, panel_width


@pytest.mark.parametrize("name", CASES)
def test_integer_products_are_exact(name, each_integer_target):
    model, feeds = made(name)
    assert launches_of(assert_compiles_right(model, *feeds))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_integer_products_keep_to_their_memory(name, at_end, monkeypatch):
    model, feeds = made(name)
    assert_keeps_to_its_memory(model, feeds[::7], at_end, monkeypatch)


@pytest.mark.parametrize("target", (TARGETS | BYTE_DOT_TARGETS).values(), ids=lambda target: target.name)
def test_the_tile_compiles_for_every_target(target):
    text = integer_tile(target, ROWS, panel_width(target, np.dtype(np.int32))).text()
    assert ("vpdpbusd" in text or "sdot" in text) == (target.name in BYTE_DOT_TARGETS)
    assert compiler.object_code(text, target)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_weights_are_held_once_in_8_bits_and_can_be_recovered(dtype):
    net = Net()
    w = around(net, 60, 30, (510, 200), dtype)
    sums = net.MatMulInteger(net.input("x", ["n", 510], np.uint8), w, np.uint8(0), dtype(128 * (dtype == np.uint8)))
    first, second = (session_of(net.model(sums)) for _ in range(2))
    held = [set(plans_of(session)[0].steps[0].weights) for session in (first, second)]
    assert held[0] == held[1]
    assert sum(weight.nbytes for weight in held[0]) < 1.45 * w.nbytes
    source = plans_of(first)[0].specialised.graph.nodes[0].input(1).weight
    assert source.key not in source.resident()
    assert_same(source.array, w)


AWKWARD = np.array([0.0, -0.0, 0.25, 0.75, -1.25, 63.75, 64.25, 1e30, -1e30, np.inf, -np.inf, np.nan], np.float32)


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_quantisation_fuses_and_keeps_every_bit(dtype, axis, each_target):
    net = Net()
    shape, attrs = (), {}
    if axis is not None:
        shape, attrs = [(5, 37)[axis]], {"axis": axis}
    scale = np.where(net.random(*shape) > 0, 0.5, 0.0371).astype(np.float32)
    parameters = scale, around(net, 20, 30, shape, dtype)
    y = net.DequantizeLinear(net.QuantizeLinear(net.input("x", [5, 37]), *parameters, **attrs), *parameters, **attrs)
    feeds = [{"x": net.random(5, 37, scale=30)}, {"x": np.resize(AWKWARD, (5, 37))}]
    session = assert_compiles_right(net.model(y), *feeds, rtol=0, atol=0)
    assert len(launches_of(session)) == 1
    assert_same(session.run(None, feeds[0]), run_onnxruntime(net.model(y), feeds[0]), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (7,), (3, 50, 67)])
def test_dynamic_quantisation_matches_onnx_runtime(shape, each_target):
    net = Net()
    net.DynamicQuantizeLinear(net.input("x", list("abc"[: len(shape)])))
    net.nodes[0].output.extend(["scale", "zero"])
    model, x = net.model(*net.nodes[0].output), net.random(*shape)
    session = session_of(model)
    for values in (x, np.abs(x) + 1, -np.abs(x), x * 0, x * 1e-20):
        feed = {"x": np.asarray(values)}
        assert_same(session.run(None, feed), run_onnxruntime(model, feed), rtol=0, atol=0)
    assert launches_of(session)


def test_dynamic_quantisation_of_a_large_view_keeps_a_nan_visible(each_target):
    net = Net()
    net.DynamicQuantizeLinear(net.Transpose(net.Slice(net.input("x", ["a", "b"]), [1], [-1], [1])))
    net.nodes[-1].output.extend(["scale", "zero"])
    x = net.random(701, 503)
    broken = x.copy()
    broken[400, 7] = np.nan
    assert_compiles_right(net.model(*net.nodes[-1].output), {"x": x}, {"x": broken}, rtol=0, atol=0)


def test_layers_that_differ_only_in_their_scales_share_a_kernel():
    def address(scale, zero_point):
        net, parameters = Net(), (scale, np.uint8(zero_point))
        y = net.Tanh(net.DequantizeLinear(net.input("x", ["n"], np.uint8), *parameters))
        (launch,) = plans_of(session_of(net.model(net.QuantizeLinear(y, *parameters))))[0].steps[0].launches
        return launch.address

    assert address(0.03, 5) == address(0.07, 130)
