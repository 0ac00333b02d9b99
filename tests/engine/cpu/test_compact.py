import ml_dtypes
import numpy as np
import pytest

from tests.engine.cpu.fences import assert_keeps_to_its_memory
from tests.engine.graphs import Net, assert_compiles_right, launches_of, planned_ops, plans_of, session_of
from tests.engine.support import assert_same, node_model, run_onnxruntime


def weight_only(dtype, depth, columns, block):
    """`block` is 0 for a scale for each column, and None for a single one."""
    net, limits = Net(), ml_dtypes.iinfo(dtype)
    shape = () if block is None else (-(-depth // block), columns) if block else (columns,)
    levels, zeros = (net.rng.integers(limits.min, limits.max + 1, s).astype(dtype) for s in ((depth, columns), shape))
    w = net.DequantizeLinear(
        levels, net.random(*shape, scale=0.1 / limits.max), zeros, axis=0 if block else 1, block_size=block or 0
    )
    y = net.Relu(net.MatMul(net.input("x", ["n", depth]), w))
    return net.model(y), [{"x": net.random(rows, depth)} for rows in (1, 2, 5, 7, 200)], levels


@pytest.mark.parametrize(
    "form", [(ml_dtypes.int4, 72, 37, 32), (ml_dtypes.uint4, 8, 1, None), (np.int8, 64, 32, 0), (np.uint8, 48, 70, 16)]
)
def test_quantised_weights_multiply_without_being_expanded(form, each_target, monkeypatch):
    model, feeds, levels = weight_only(*form)
    session = assert_compiles_right(model, *feeds)
    assert launches_of(session) == [["CompactMatMul", "Max"]]
    assert_same(plans_of(session)[0].specialised.graph.nodes[0].input(1).array, levels)
    assert_keeps_to_its_memory(model, feeds, True, monkeypatch)


def test_a_row_has_the_same_bits_alone_and_in_a_batch():
    model, feeds, _ = weight_only(ml_dtypes.uint4, 96, 40, 32)
    session, x = session_of(model), feeds[-1]["x"]
    assert_same(session.run(None, {"x": x[:1]})[0], session.run(None, {"x": x})[0][:1], rtol=0, atol=0)


@pytest.mark.parametrize("form", [(np.int8, 12, 8, 0), (np.int8, 16, 8, 4)])
def test_a_depth_or_block_that_does_not_fill_words_is_expanded(form):
    model, feeds, _ = weight_only(*form)
    assert planned_ops(assert_compiles_right(model, *feeds))[0] == "MatMul"


@pytest.mark.parametrize("bits", [4, 8])
def test_matmul_n_bits_holds_little_more_than_its_file(bits):
    net, depth, columns = Net(), 256, 128
    packed = net.rng.integers(0, 256, (columns, depth // 32, 4 * bits), np.uint8)
    inputs = [net.random(2, 9, depth), packed, net.random(columns * depth // 32, scale=0.1 / 2**bits)]
    attrs = {"K": depth, "N": columns, "bits": bits, "block_size": 32}
    model, feed = node_model("MatMulNBits", inputs, constant=(1, 2), domain="com.microsoft", **attrs)
    session = session_of(model)
    assert_same(session.run(None, feed), run_onnxruntime(model, feed), atol=1e-5)
    program = session._default.program
    weights = {*program.graph.weights(), *plans_of(session)[0].steps[0].weights}
    held = {key: size for weight in weights for key, size in weight.resident().items()}
    assert sum(held.values()) < 1.2 * (packed.nbytes + inputs[2].nbytes)


def test_a_vast_matmul_n_bits_without_zero_points_is_not_expanded_on_every_run():
    depth, columns = 128, 140_000
    inputs = [np.ones((1, depth), np.float32), np.zeros((columns, 8, 8), np.uint8), np.ones(columns * 8, np.float32)]
    attrs = {"K": depth, "N": columns, "block_size": 16}
    model, feed = node_model("MatMulNBits", inputs, constant=(1, 2), domain="com.microsoft", **attrs)
    session = session_of(model)
    assert launches_of(session) == [["CompactMatMul"]]
    assert_same(session.run(None, feed)[0], np.full((1, columns), -8 * depth, np.float32))
