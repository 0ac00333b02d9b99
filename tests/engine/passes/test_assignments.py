import numpy as np
import pytest

from tests.engine.graphs import Net, assert_compiles_right, planned_ops, plans_of


def masked(net, source, reduction="none"):
    x, y = net.input("x", ["n", 4, 3]), net.input("y", ["n", 4, 3])
    places = net.Transpose(net.NonZero(net.input("m", ["n", 4], bool)))
    updates = {
        "same places": lambda: net.GatherND(y, places),
        "number": lambda: net.Expand(7.0, net.Concat(net.Shape(places, end=1), [3], axis=0)),
        "other places": lambda: net.GatherND(y, net.Mul(places, [1, 0])),
    }[source]()
    model = net.model(net.Add(net.ScatterND(x, places, updates, reduction=reduction), y))
    feeds = [
        {"x": net.random(n, 4, 3), "y": net.random(n, 4, 3), "m": net.rng.random((n, 4)) < share}
        for n, share in ((2, 0.5), (3, 0), (5, 0), (1, 1))
    ]
    return assert_compiles_right(model, *feeds)


@pytest.mark.parametrize("source", ["same places", "number"])
def test_a_masked_assignment_needs_one_plan_even_when_the_mask_is_empty(source):
    session = masked(Net(), source)
    assert "NonZero" not in planned_ops(session)
    assert len(plans_of(session)) == 1


@pytest.mark.parametrize(("source", "reduction"), [("other places", "none"), ("same places", "add")])
def test_other_scatters_by_a_mask_stay(source, reduction):
    assert "ScatterND" in planned_ops(masked(Net(), source, reduction))


@pytest.mark.parametrize(
    ("rows", "columns", "is_block"),
    [
        ([[0], [1], [2], [3]], [[2, 3]], True),
        ([[1], [2]], [[0, 1, 2, 3, 4]], True),
        ([[3]], [[0]], True),
        ([[0], [2]], [[1, 2]], False),
        ([[1], [0]], [[1, 2]], False),
        ([[0, 1]], [[1], [2]], False),
        ([[0], [1]], [[1], [2]], False),
        ([[0], [1]], [[-1]], False),
    ],
)
def test_a_block_is_assigned_by_slicing(rows, columns, is_block):
    net = Net()
    grid = np.broadcast_shapes(np.shape(rows), np.shape(columns))
    x = net.input("x", ["n", 4, 5])
    batch = net.Reshape(net.Range(0, net.Gather(net.Shape(x), 0), 1), [-1, 1, 1, 1])
    shape = net.Concat(net.Shape(x, end=1), [*grid, 1], axis=0)
    coordinates = (batch, np.array(rows)[..., None], np.array(columns)[..., None])
    places = net.Concat(*(net.Expand(each, shape) for each in coordinates), axis=-1)
    model = net.model(net.ScatterND(x, places, net.input("y", ["n", *grid])))
    session = assert_compiles_right(model, *({"x": net.random(n, 4, 5), "y": net.random(n, *grid)} for n in (3, 1)))
    assert ("ScatterND" not in planned_ops(session)) == is_block


def test_an_empty_past_leaves_nothing_to_numpy():
    net = Net()
    model = net.model(net.Exp(net.Concat(net.input("past", ["p", 3]), net.Neg(net.input("x", ["n", 3])), axis=0)))
    session = assert_compiles_right(model, {"past": net.random(0, 3), "x": net.random(2, 3)})
    assert len(plans_of(session)[-1].steps) == 1
