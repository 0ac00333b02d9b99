import numpy as np
import pytest

from tests.engine.graphs import Net, assert_compiles_right, launches_of, planned_ops


def kernels(net, *outputs):
    feed = {info.name: net.random(*(dim.dim_value for dim in info.type.tensor_type.shape.dim)) for info in net.inputs}
    return [launch[0] for launch in launches_of(assert_compiles_right(net.model(*outputs), feed))]


def test_a_hand_written_norm_is_one_kernel():
    x = (net := Net()).input("x", [4, 9])
    centred = net.Sub(x, net.ReduceMean(x, [1]))
    assert len(kernels(net, net.Div(centred, net.Sqrt(net.ReduceMean(net.Pow(centred, 2.0), [-1]))))) == 1


def test_an_activation_that_reads_its_input_twice_is_an_epilogue():
    y = (net := Net()).MatMul(net.input("x", [4, 9]), net.random(9, 5))
    assert kernels(net, net.Mul(y, net.Sigmoid(y))) == ["MatMul"]


def test_a_value_that_is_also_an_output_is_stored():
    y = (net := Net()).MatMul(net.input("x", [4, 9]), net.random(9, 5))
    assert kernels(net, net.Neg(y), y) == ["MatMul", "Neg"]


def test_reductions_over_different_axes_do_not_share_a_kernel():
    x = (net := Net()).input("x", [6, 6])
    assert len(kernels(net, net.Sub(net.Sub(x, net.ReduceMax(x, [0])), net.ReduceMax(x, [1])))) == 2


def test_a_product_is_not_an_anchor_for_a_larger_result():
    y = (net := Net()).MatMul(net.input("x", [1, 9]), net.random(9, 5))
    assert kernels(net, net.Add(y, net.input("z", [7, 5]))) == ["MatMul", "Add"]


@pytest.mark.parametrize(
    ("start", "step", "is_view"), [(0, 1, True), (2, 1, True), (0, 2, False), (-2, 1, False), (3, -1, False)]
)
def test_only_indices_that_count_up_become_a_view(start, step, is_view):
    x = (net := Net()).input("x", ["n"])
    counted = net.Add(net.Mul(net.Range(0, net.Size(x), 1), step), start)
    model = net.model(net.Add(net.Gather(net.random(9), counted), x))
    assert ("Gather" not in planned_ops(assert_compiles_right(model, {"x": net.random(4)}))) == is_view


@pytest.mark.parametrize(
    ("shapes", "is_view"), [(((3, 1, 1), (1, 3, 1)), True), (((1, 3, 1), (3, 1, 1)), False), (((3, 1, 1),) * 2, False)]
)
def test_coordinates_that_transpose_or_take_a_diagonal_stay_a_gather(shapes, is_view):
    x = (net := Net()).input("x", ["n", "n"])
    count = net.Range(0, net.Gather(net.Shape(x), 0), 1)
    grid = net.Concat(net.Shape(x), [1], axis=0)
    coordinates = [net.Expand(net.Reshape(count, np.where(np.equal(shape, 3), -1, 1)), grid) for shape in shapes]
    model = net.model(net.GatherND(x, net.Concat(*coordinates, axis=2)))
    assert ("GatherND" not in planned_ops(assert_compiles_right(model, {"x": net.random(3, 3)}))) == is_view


def test_a_maximum_of_very_many_operands_is_spread_over_kernels():
    x = (net := Net()).input("x", ["n"])
    model = net.model(net.Max(x, *(net.random(4) for _ in range(200))))
    launches = launches_of(assert_compiles_right(model, {"x": net.random(4) + 2}))
    assert len(launches) > 1
