import numpy as np
import pytest

from tests.engine.ops.nn.cases import check, floats, ints, levels

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
IMAGE = floats(2, 3, 7, 10)


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(coordinates, mode):
    attrs = {"coordinate_transformation_mode": coordinates, "mode": mode}
    check("Resize", [IMAGE, None, np.float32([1, 1, 2, 0.7])], **attrs)
    check("Resize", [IMAGE, None, None, ints(2, 3, 3, 23)], **attrs)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "tf_half_pixel_for_nn"])
def test_nearest_ties(rounding, coordinates):
    attrs = {"nearest_mode": rounding, "coordinate_transformation_mode": coordinates, "opset": 11}
    check("Resize", [IMAGE, np.float32([]), np.float32([]), ints(2, 3, 14, 5)], **attrs)
    check("Resize", [IMAGE, np.float32([]), np.float32([1, 1, 3, 1.5])], **attrs)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialias(mode):
    check("Resize", [IMAGE, None, None, ints(3, 4)], axes=[2, 3], mode=mode, antialias=1, exclude_outside=1)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_resizes(mode):
    check("Upsample", [IMAGE], opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    check("Upsample", [IMAGE, np.float32([1, 1, 2.5, 3])], opset=9, mode=mode)
    check("Resize", [IMAGE, np.float32([1, 1, 0.6, 2])], opset=10, mode=mode)


def test_resize_of_bytes():
    check("Resize", [levels(1, 2, 4, 4), None, np.float32([1, 1, 2, 2])], mode="linear")


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample(mode, padding, align):
    grid = floats(2, 4, 5, 2)
    check("GridSample", [IMAGE, grid], opset=16, mode=mode, padding_mode=padding, align_corners=align, atol=1e-4)


def test_deform_conv():
    inputs = [floats(2, 4, 5, 6), floats(6, 2, 2, 3), floats(2, 24, 3, 4), floats(6), floats(2, 12, 3, 4)]
    check("DeformConv", inputs, opset=22, group=2, offset_group=2, strides=[2, 1], pads=[1, 1, 0, 1], dilations=[1, 2])


BOXES = np.float32([[0, 0, 9, 6], [2.2, 1.4, 5.1, 3.3], [-4, -3, 30, 20], [3, 3, 3, 3]])


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 1), ("max", 2)])
def test_roi_align(opset, mode, ratio):
    attrs = {"output_height": 2, "output_width": 3, "spatial_scale": 0.8, "sampling_ratio": ratio, "mode": mode}
    check("RoiAlign", [IMAGE, BOXES, ints(0, 1, 1, 0)], opset=opset, **attrs)


def test_max_roi_pool():
    regions = np.hstack([np.float32([[0], [1], [1], [0]]), BOXES])
    check("MaxRoiPool", [IMAGE, regions], pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    inputs = [np.abs(floats(2, 60, 4)), floats(2, 3, 60), ints(9), np.float32([0.2]), np.float32([0.5])]
    check("NonMaxSuppression", inputs, center_point_box=centred)
    check("NonMaxSuppression", inputs[:2], center_point_box=centred)


@pytest.mark.parametrize(("parts", "attrs"), [(1, {}), (1, {"onesided": 1}), (2, {"inverse": 1}), (2, {"axis": 2})])
def test_dft_17(parts, attrs):
    check("DFT", [floats(2, 6, 5, parts), np.int64(8)], opset=17, **attrs)


@pytest.mark.parametrize("onesided", [0, 1])
def test_stft(onesided):
    check("STFT", [floats(2, 50, 1), np.int64(6), floats(16), np.int64(16)], onesided=onesided)


def test_mel_weight_matrix():
    check("MelWeightMatrix", [np.int64(20), np.int64(256), np.int64(16000), np.float32(50), np.float32(7000)])
