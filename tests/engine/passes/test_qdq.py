import numpy as np
import pytest

from tests.engine.graphs import Net, launches_of, planned_ops, plans_of, session_of
from tests.engine.support import assert_same, run_onnxruntime


def rounded(net, x, scale=0.05, zero=np.uint8(120)):  # noqa: B008
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero), scale, zero)


def weights(net, shape, axis, input_scale=0.05):
    """Per-channel weights, and a bias quantised as a quantiser would."""
    scales = (np.abs(net.random(shape[axis])) / 1000 + 0.002).astype(np.float32)
    w = net.DequantizeLinear(
        net.rng.integers(-127, 128, shape, np.int8), scales, np.zeros(shape[axis], np.int8), axis=axis
    )
    return w, net.DequantizeLinear(
        net.rng.integers(-3000, 3000, shape[axis], np.int32), scales * np.float32(input_scale), axis=0
    )


def planned(net, output, shape, step=0.0):
    """The planned operators. Results may differ from the float operators' by one step, where a tie rounds otherwise."""
    model, feed = net.model(output), {"x": net.random(*shape)}
    session = session_of(model)
    (actual,), (expected,) = session.run(None, feed), run_onnxruntime(model, feed)
    assert_same(actual, expected, atol=1.001 * step + 1e-5)
    assert np.mean(np.abs(actual - expected) > 1e-4) < 0.01
    return planned_ops(session), session


@pytest.mark.parametrize("zero", [np.uint8(120), np.int8(-9)])
def test_a_convolution_becomes_one_integer_kernel_with_pooling_in_8_bits(zero):
    net = Net()
    x = rounded(net, net.input("x", [2, 8, 9, 9]), zero=zero)
    y = rounded(net, net.Conv(x, *weights(net, (6, 8, 3, 3), 0)), 0.1, zero)
    y = rounded(net, net.Flatten(rounded(net, net.MaxPool(y, kernel_shape=(2, 2)), 0.1, zero)), 0.1, zero)
    ops, session = planned(net, y, (2, 8, 9, 9), step=0.1)
    assert " ".join(ops) == "QuantizeLinear ConvInteger Add Cast Mul QuantizeLinear MaxPool Reshape DequantizeLinear"
    assert any(launch[0] == "ConvInteger" and "Round" in launch for launch in launches_of(session))


def test_gemm_with_transposed_weights_adds_its_bias_in_integers():
    net = Net()
    y = net.Gemm(rounded(net, net.input("x", [40, 30])), *weights(net, (7, 30), 0), transB=1)
    ops, _ = planned(net, rounded(net, y, 0.1), (40, 30), step=0.1)
    assert " ".join(ops) == "QuantizeLinear MatMulInteger Add Cast Mul Greater Where Less Where Round Cast Cast Mul"


def test_a_bias_of_another_scale_is_added_in_floats():
    net = Net()
    y = net.Conv(rounded(net, net.input("x", [1, 4, 5])), *weights(net, (3, 4, 2), 0, input_scale=0.07))
    assert planned(net, y, (1, 4, 5))[0][1:] == ["ConvInteger", "Cast", "Mul", "Add"]


def test_scales_that_vary_along_the_depth_keep_the_product_in_floats():
    net = Net()
    y = net.MatMul(rounded(net, net.input("x", [3, 8])), weights(net, (8, 8), 0)[0])
    assert "MatMul" in planned(net, y, (3, 8))[0]
    net = Net()
    x = rounded(net, net.input("x", [3, 8]), np.linspace(0.02, 0.05, 8, dtype=np.float32), np.zeros(8, np.int8))
    assert "MatMulInteger" not in planned(net, net.MatMul(x, weights(net, (8, 8), 1)[0]), (3, 8))[0]


def test_weights_alone_do_not_quantise_the_activations():
    net = Net()
    assert planned(net, net.MatMul(net.input("x", [3, 8]), weights(net, (8, 5), 1)[0]), (3, 8))[0] == ["CompactMatMul"]


@pytest.mark.parametrize(("scale", "zero"), [(0.125, np.uint8(120)), (0.0625, np.uint8(121)), (0.0625, np.int8(120))])
def test_a_pair_that_changes_the_values_stays(scale, zero):
    net = Net()
    y = rounded(net, net.Transpose(rounded(net, net.input("x", [3, 8]), 0.0625)), scale, zero)
    assert planned(net, y, (3, 8))[0][:4] == ["QuantizeLinear", "Transpose", "DequantizeLinear", "Div"]


def test_a_negative_scale_is_applied_before_taking_the_maximum():
    net = Net()
    y = net.MaxPool(rounded(net, net.input("x", [1, 2, 8]), -0.05), kernel_shape=(3,))
    assert planned(net, y, (1, 2, 8))[0][-1] == "MaxPool"


def test_a_quantised_table_is_gathered_before_it_is_widened():
    net = Net()
    table = net.DequantizeLinear(net.rng.integers(0, 256, (50, 8), np.uint8), 0.1, np.uint8(3))
    y = net.Gather(table, net.ArgMax(net.input("x", [4, 50]), axis=1))
    assert planned(net, y, (4, 50))[0] == ["ArgMax", "Gather", "DequantizeLinear"]


def test_a_pair_with_another_reader_is_quantised_once():
    net = Net()
    levels = net.QuantizeLinear(net.input("x", [3, 8]), 0.05, np.uint8(7))
    y = net.Add(net.DequantizeLinear(levels, 0.05, np.uint8(7)), net.Cast(levels, to=1))
    assert planned(net, y, (3, 8))[0] == ["QuantizeLinear", "DequantizeLinear", "Cast", "Add"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_that_nobody_reads_are_skipped_unless_they_feed_a_scale(dynamic):
    net = Net()
    x = net.Tanh(net.input("x", [2, 6, 8]))
    if dynamic:
        levels = net.DynamicQuantizeLinear(x)
        net.nodes[-1].output.extend(["scale", "zero"])
        y = net.Mul(net.Cast(net.MatMulInteger(levels, np.ones((8, 5), np.int8), "zero"), to=1), "scale")
    else:
        y = net.MatMul(rounded(net, x), weights(net, (8, 5), 1)[0])
    _, session = planned(net, net.Gather(y, 0, axis=1), (2, 6, 8))
    rows = {
        node.op: node.output.shape[1]
        for node in plans_of(session)[0].specialised.graph.nodes[:-1]
        if node.output.rank == 3
    }
    assert (rows["Tanh"], rows["MatMulInteger"]) == (6 if dynamic else 1, 1)


def swish(net, x, zero):
    return rounded(net, net.Mul(x, rounded(net, net.Sigmoid(x), 1 / 256, np.uint8(0))), 0.03, zero)


@pytest.mark.parametrize("zero", [np.uint8(120), np.int8(-9)])
def test_a_quantised_activation_becomes_one_table(zero):
    net = Net()
    x = rounded(net, net.input("x", ["n"]), 0.02, zero)
    y = swish(net, rounded(net, net.Add(x, rounded(net, 0.3)), 0.04), zero)
    assert planned(net, y, (9001,))[0] == ["QuantizeLinear", "Lookup", "DequantizeLinear"]


@pytest.mark.parametrize(
    "other", [lambda net: net.random(50), lambda net: rounded(net, net.Neg("x")), lambda net: np.ones((1, 1), "f4")]
)
def test_a_second_operand_that_is_not_one_number_has_no_table(other):
    net = Net()
    y = rounded(net, net.Tanh(net.Add(rounded(net, net.input("x", [50])), other(net))), 0.01)
    assert "Lookup" not in planned(net, y, (50,), step=0.01)[0]


@pytest.mark.parametrize(("fill", "mode", "in_floats"), [(0.0, "nearest", []), (0.5, "linear", ["Pad", "Resize"])])
def test_padding_repeating_and_joining_stay_in_8_bits_where_they_only_move_values(fill, mode, in_floats):
    net = Net()
    x = rounded(net, net.input("x", [1, 2, 4, 4]))
    parts = net.Pad(x, [0, 0, 1, 3, 0, 0, 3, 1], fill), net.Resize(x, "", np.float32([1, 1, 2, 2]), mode=mode)
    _, session = planned(net, rounded(net, net.Concat(*parts, axis=1)), (1, 2, 4, 4), step=0.05)
    moves = [node for node in plans_of(session)[0].specialised.graph.nodes if node.op in ("Pad", "Resize", "Concat")]
    assert [node.op for node in moves if node.output.dtype != np.uint8] == in_floats


def test_a_byte_that_would_be_an_error_does_no_harm_unless_it_is_fed():
    net = Net()
    quotient = net.Cast(net.Div(np.uint8(100), net.input("x", [3], np.uint8)), to=1)
    model = net.model(net.QuantizeLinear(net.Sqrt(net.Exp(net.Log(quotient))), 1.0, np.uint8(0)))
    assert_same(session_of(model).run(None, {"x": np.uint8([1, 4, 25])}), [np.uint8([10, 5, 2])])
