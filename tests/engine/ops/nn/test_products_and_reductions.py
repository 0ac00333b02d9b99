import ml_dtypes
import numpy as np
import pytest

from tests.engine.ops.nn.cases import check, floats, ints
from tests.engine.support import node_model, run
from trunkline.errors import TrunklineError

REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 5, 3), (3,)),
        ((2, 1, 5, 3), (4, 3, 2)),
        ((2, 5, 3), (3, 4)),
        ((0, 3), (3, 2)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_matmul(left, right, dtype):
    check("MatMul", [(floats(*left) * 9).astype(dtype), (floats(*right) * 9).astype(dtype)], atol=1e-4)


def test_matmul_keeps_every_digit_of_int64():
    check("MatMul", [ints([2**60 + 1, 1]), ints([1], [2])], expected=[ints([2**60 + 3])])


@pytest.mark.parametrize("opset", [7, 9, 13])
@pytest.mark.parametrize("bias", [(), (4,), (2, 1), (2, 4)])
def test_gemm(opset, bias):
    check("Gemm", [floats(3, 2), floats(4, 3), floats(*bias)], opset=opset, transA=1, transB=1, alpha=0.5, beta=2.0)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqhd,bkhd->bhqk", [(2, 4, 3, 5), (2, 6, 3, 5)]),
        ("abcd,cde->abe", [(2, 3, 4, 5), (4, 5, 6)]),
        ("i,j", [(3,), (4,)]),
        ("ij,ij->", [(3, 4), (3, 4)]),
        ("ij,ij->ij", [(3, 4), (1, 4)]),
        ("ij,jk->k", [(3, 1), (4, 2)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("iij,j", [(3, 3, 2), (2,)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("bA", [(2, 3)]),
        ("ij,jk", [(0, 3), (3, 2)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    check("Einsum", inputs, equation=equation, expected=[np.asarray(np.einsum(equation, *inputs))])


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_in_old_and_new_forms(name):
    x = np.abs(floats(2, 3, 4)) + 0.5
    check(f"Reduce{name}", [x], opset=7)
    check(f"Reduce{name}", [x], opset=11, axes=[-1, 0], keepdims=0)
    check(f"Reduce{name}", [x, ints(1)], opset=18)
    check(f"Reduce{name}", [x, ints()], opset=18, keepdims=0)


@pytest.mark.parametrize("name", ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare"])
def test_reductions_of_integers(name):
    check(f"Reduce{name}", [ints([-7, 2, 1], [9, -3, 5], dtype=np.int32), ints(1)])


def test_mean_of_large_int64_is_exact():
    check("ReduceMean", [ints(2**60 + 1, 2**60 + 3)], expected=[ints(2**60 + 2)])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_summed_in_float32(dtype):
    check("ReduceSum", [np.ones((4096, 2), dtype), ints(0)], expected=[np.full((1, 2), 4096, dtype)])


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_ties(name, last):
    check(name, [np.round(floats(4, 9))], axis=-1, keepdims=last, select_last_index=last)


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
def test_softmax_flattens_only_before_opset_13(name, opset):
    check(name, [floats(2, 3, 4) * 30], opset=opset)
    check(name, [floats(2, 3, 4)], opset=opset, axis=1)


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        ("LayerNormalization", [(2, 3, 4), (3, 4), (3, 4)], {"axis": 1, "outputs": 3}),
        ("LayerNormalization", [(2, 3, 4), (4,), (4,)], {"opset": 12}),
        ("SimplifiedLayerNormalization", [(2, 3, 4), (4,)], {"opset": 12, "epsilon": 0.01}),
        ("RMSNormalization", [(2, 3, 4), (4,)], {"opset": 23}),
        ("InstanceNormalization", [(2, 3, 4, 5), (3,), (3,)], {"opset": 7}),
        ("GroupNormalization", [(2, 6, 5), (6,), (6,)], {"num_groups": 3}),
        ("BatchNormalization", [(2, 3), *[(3,)] * 4], {"opset": 9}),
        ("BatchNormalization", [(2, 3, 4, 5), *[(3,)] * 4], {"opset": 15}),
        ("BatchNormalization", [(2, 3, 4), *[(3, 4)] * 4], {"opset": 7, "spatial": 0}),
        ("LpNormalization", [(2, 3, 4)], {"axis": 1, "p": 1}),
        ("MeanVarianceNormalization", [(2, 3, 4, 5)], {"opset": 9}),
        ("LRN", [(2, 6, 4, 5)], {"size": 3, "alpha": 0.5}),
        ("Det", [(2, 3, 3)], {}),
    ],
)
def test_norms(op, shapes, options):
    check(op, [np.abs(floats(*shape, seed=seed)) for seed, shape in enumerate(shapes)], **options)


def test_group_normalization_18_has_one_scale_for_each_group():
    x, scale, bias = floats(2, 6, 5), floats(3), floats(3, seed=1)
    expected = run(*node_model("GroupNormalization", [x, scale.repeat(2), bias.repeat(2)], num_groups=3))
    check("GroupNormalization", [x, scale, bias], opset=18, num_groups=3, expected=expected)


def test_a_large_mean_does_not_cancel_the_variance():
    x = np.float32([[10_000, 10_002]])
    check("LayerNormalization", [x, np.ones(2, np.float32)], expected=[np.float32([[-1, 1]])])


def test_lp_normalization_leaves_zero_rows():
    check("LpNormalization", [np.float32([[0, 0], [3, 4]])])


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "cause"),
    [
        ("MatMul", [floats(2, 3), floats(4, 2)], {}, "inner sizes"),
        ("MatMul", [floats(2, 3), floats(3, 2, dtype=np.float64)], {}, "types"),
        ("ReduceSum", [floats(2, 3), ints(2)], {}, "axis 2"),
        ("ArgMax", [floats(2, 0)], {"axis": 1}, "empty"),
        ("Softmax", [floats(2, 3)], {"axis": 2}, "axis 2"),
        ("Einsum", [floats(2, 3)], {"equation": "ijk"}, "rank 2"),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_bad_input_names_its_cause(op, inputs, attrs, cause, symbolic):
    with pytest.raises(TrunklineError, match=cause):
        run(*node_model(op, inputs, symbolic=symbolic, **attrs))
