import numpy as np
import pytest

from tests.engine.ops.nn.cases import check, floats, ints, levels
from tests.engine.support import assert_same, node_model, run, run_onnxruntime
from trunkline.errors import ResourceExhausted, TrunklineError


def random_geometry(seed, *, dilated=True):
    """Spatial sizes and attributes. ONNX Runtime's pools go wrong on SAME with dilations or strides past the kernel."""
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    kernel = rng.integers(1, 4, rank)
    attrs = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, kernel + 1).tolist()}
    if seed % 4 == 0:
        attrs["auto_pad"] = ["SAME_UPPER", "SAME_LOWER", "VALID"][seed // 12 % 3]
    else:
        attrs |= {"pads": rng.integers(0, np.tile(kernel, 2)).tolist(), "strides": rng.integers(1, 4, rank).tolist()}
        attrs |= {"dilations": rng.integers(1, 3, rank).tolist()} if dilated else {}
    return rng.integers(5, 10, rank).tolist(), attrs


@pytest.mark.parametrize("seed", range(26))
def test_conv(seed):
    (sizes, attrs), group = random_geometry(seed), 1 + seed % 2
    x, w, bias = floats(2, 4, *sizes), floats(6, 4 // group, *attrs["kernel_shape"]), floats(6)
    check("Conv", [x, w, bias], opset=7 + seed % 15, group=group, **attrs)


@pytest.mark.parametrize("seed", range(26))
def test_conv_transpose(seed):
    (sizes, attrs), group = random_geometry(seed), 1 + seed % 2
    if "pads" in attrs:
        attrs["output_padding"] = [stride - 1 for stride in attrs["strides"]]
    check(
        "ConvTranspose",
        [floats(2, 4, *sizes), floats(4, 3, *attrs["kernel_shape"]), floats(3 * group)],
        group=group,
        **attrs,
    )


@pytest.mark.parametrize("size", [8, 9, 10])
def test_conv_transpose_to_a_given_shape(size):
    check("ConvTranspose", [floats(1, 2, 4), floats(2, 3, 3)], strides=[2], output_shape=[size])


@pytest.mark.parametrize("size", [7, 8, 9])
def test_same_padding_with_a_stride_past_the_kernel(size):
    check("Conv", [floats(1, 2, size), floats(3, 2, 2)], strides=[3], auto_pad="SAME_LOWER")


@pytest.mark.parametrize("seed", range(26))
def test_pools(seed):
    sizes, attrs = random_geometry(seed)
    x, attrs["ceil_mode"] = floats(2, 3, *sizes), seed % 2
    check("MaxPool", [x], **attrs)
    check("MaxPool", [x], outputs=2, storage_order=seed // 2 % 2, **attrs)
    check("AveragePool", [x], count_include_pad=seed // 2 % 2, **attrs)
    check("LpPool", [x], p=3, **attrs)


def test_taps_past_the_padding_never_count_in_an_average():
    options = {"kernel_shape": [5], "strides": [3], "dilations": [2], "ceil_mode": 1, "count_include_pad": 1}
    check("AveragePool", [floats(1, 1, 32)], **options)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_max_pool_of_integers(dtype):
    check("MaxPool", [levels(1, 2, 5, 5, dtype=dtype)], kernel_shape=[2, 2], pads=[1, 1, 1, 1])


def test_max_pool_never_points_into_the_padding():
    x = np.full((1, 1, 2), -np.inf, np.float32)
    check("MaxPool", [x], outputs=2, kernel_shape=[2], pads=[1, 0], expected=[x, ints([[0, 0]])])


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(op):
    check(op, [floats(2, 3, 4, 5)], opset=7)


def test_max_unpool():
    y, indices = run(*node_model("MaxPool", [floats(2, 3, 5, 4)], outputs=2, kernel_shape=[2, 2], strides=[2, 2]))
    check("MaxUnpool", [y, indices, ints(2, 3, 5, 4)], kernel_shape=[2, 2], strides=[2, 2])


def test_empty_batch():
    check("Conv", [floats(0, 2, 5), floats(3, 2, 2)], expected=[floats(0, 3, 4)])
    check("AveragePool", [floats(0, 2, 5)], kernel_shape=[2], expected=[floats(0, 2, 4)])


@pytest.mark.parametrize(
    ("shapes", "attrs", "cause"),
    [
        ([(1, 3, 5), (2, 2, 3)], {}, "channels"),
        ([(1, 2, 2), (2, 2, 3)], {}, "smaller than the window"),
        ([(1, 2, 5), (3, 1, 3)], {"group": 2}, "groups"),
        ([(1, 2, 5), (2, 2, 3), (3,)], {}, "bias"),
        ([(1, 2, 5), (2, 2, 3)], {"strides": [0]}, "strides"),
        ([(1, 2, 5), (2, 2, 3)], {"pads": [-1, 0]}, "pads"),
        ([(1, 2, 5), (2, 2, 3)], {"kernel_shape": [2]}, "kernel_shape"),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_bad_conv_names_its_cause(shapes, attrs, cause, symbolic):
    with pytest.raises(TrunklineError, match=cause):
        run(*node_model("Conv", [floats(*shape) for shape in shapes], symbolic=symbolic, **attrs))


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Resize", [floats(1, 1, 2, 2), None, None, ints(1, 1, 10**6, 10**6)], {}),
        ("MaxUnpool", [floats(1, 1, 1), ints([[0]]), ints(1, 1, 10**12)], {"kernel_shape": [1]}),
        ("DFT", [floats(1, 4, 1), np.int64(10**11)], {}),
        ("RoiAlign", [floats(1, 1, 4, 4), np.float32([[0, 0, 1e12, 1e12]]), ints(0)], {}),
    ],
)
def test_small_inputs_cannot_demand_huge_results(op, inputs, attrs):
    with pytest.raises(ResourceExhausted):
        run(*node_model(op, inputs, **attrs))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_a_window_far_larger_than_the_input_takes_no_memory(op, symbolic):
    x = np.random.default_rng(0).standard_normal((2, 1280, 7, 5), np.float32)
    model, feed = node_model(op, [x], kernel_shape=[1280] * 2, strides=[1280] * 2, ceil_mode=1, symbolic=symbolic)
    assert_same(run(model, feed), run_onnxruntime(model, feed))
