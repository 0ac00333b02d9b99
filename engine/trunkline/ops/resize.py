"""Resize, one axis at a time. Coordinates are float32, so that ties fall as they do in ONNX Runtime."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node, Type, Value, facts
from trunkline.ops.builder import Builder
from trunkline.ops.limits import check_tensor
from trunkline.ops.registry import AxisMap, lowering, op
from trunkline.ops.rules import all_but, first_input_only, integers, normal_axes, widened

_CROP = "tf_crop_and_resize"
_FINEST_EXACT_SCALE = 1024
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def linear_weights(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - np.abs(distance), 0)


def cubic_weights(distance: np.ndarray, a: float = -0.75) -> np.ndarray:
    """Keys' kernel."""
    x = np.abs(distance)
    return np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0))


def _scaled_size(size: Dim, scale: float) -> Dim:
    if not 0 < scale < math.inf:
        raise ValueError(f"scales must be positive, not {scale}")
    numerator, denominator = scale.as_integer_ratio()
    if denominator <= _FINEST_EXACT_SCALE:
        return size * numerator // denominator
    return int(np.float32(scale) * np.float32(size)) if isinstance(size, int) else facts.fresh()


def _targets(
    shape: Sequence[Dim], scales: np.ndarray | None, sizes: Sequence[Dim] | None, attrs: Mapping[str, Any]
) -> dict[int, tuple[Dim, float | None]]:
    """Each resized axis's new size, and its scale where that is not simply the ratio of the sizes."""
    axes, policy = normal_axes(attrs["axes"] or range(len(shape)), len(shape)), attrs["keep_aspect_ratio_policy"]
    factors = [] if scales is None else scales.reshape(-1).tolist()
    if sorted((len(factors), len(sizes or ()))) != [0, len(axes)]:
        raise ValueError(f"give either scales or sizes, with one value for each of {len(axes)} axes")
    if not sizes:
        return {axis: (_scaled_size(shape[axis], scale), scale) for axis, scale in zip(axes, factors)}
    if policy == "stretch":
        return {axis: (size, None) for axis, size in zip(axes, sizes)}
    choose = {"not_larger": min, "not_smaller": max}[policy]
    scale = choose(int(size) / int(shape[axis]) for axis, size in zip(axes, sizes))
    return {axis: (int(scale * int(shape[axis]) + 0.5), scale) for axis in axes}


def _node_targets(node: Node) -> dict[int, tuple[Dim, float | None]]:
    scales, sizes = (value if value and value.size != 0 else None for value in map(node.optional, (2, 3)))
    return _targets(node.input(0).shape, scales and scales.array, sizes and integers(sizes), node.attrs)


def _resize_type(node: Node) -> Type:
    x, targets = node.input(0), _node_targets(node)
    return Type(x.dtype, tuple(targets[axis][0] if axis in targets else dim for axis, dim in enumerate(x.shape)))


def resized_axes(node: Node) -> dict[int, float | None]:
    """The axes that change, each with its scale where that is not simply the ratio of the sizes."""
    shape, crops = node.input(0).shape, node.attrs["coordinate_transformation_mode"] == _CROP
    targets = _node_targets(node).items()
    return {axis: scale for axis, (size, scale) in targets if crops or size != shape[axis] or scale not in (None, 1)}


def _resize_axes(node: Node) -> list[AxisMap | None]:
    return first_input_only(node, all_but(node.input(0).rank, *resized_axes(node)))


def _sources(mode: str, size: int, new_size: int, scale: np.float32, region: np.ndarray) -> np.ndarray:
    """Where each output position lies in the input."""
    position = np.arange(new_size, dtype=np.float32)
    centred = (position + 0.5) / scale - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred if new_size > 1 else position
        case "half_pixel_symmetric":
            return centred + size / 2 * (1 - new_size / (scale * size))
        case "asymmetric":
            return position / scale
        case "tf_half_pixel_for_nn":
            return (position + 0.5) / scale
        case "align_corners":
            return position * (size - 1) / max(new_size - 1, 1)
        case "tf_crop_and_resize":
            start, end = region
            if new_size == 1:
                return position + (start + end) * (size - 1) / 2
            return start * (size - 1) + position * (end - start) * (size - 1) / (new_size - 1)
    raise ValueError(f"coordinate_transformation_mode cannot be {mode!r}")


def _interpolated(x: np.ndarray, axis: int, sources: np.ndarray, scale: float, attrs: Mapping[str, Any]) -> np.ndarray:
    cubic, squeeze = attrs["mode"] == "cubic", min(scale, 1.0) if attrs["antialias"] else 1.0
    reach = math.ceil((2 if cubic else 1) / squeeze)
    taps = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = (taps - sources) * squeeze
    weights = cubic_weights(distance, attrs["cubic_coeff_a"]) if cubic else linear_weights(distance)
    if attrs["exclude_outside"]:
        weights = weights * ((taps >= 0) & (taps < x.shape[axis]))
    weights = (weights / weights.sum(0)).astype(x.dtype).reshape(*taps.shape, *(1,) * (x.ndim - axis - 1))
    taps, weights = np.asarray(taps.clip(0, x.shape[axis] - 1), like=x), np.asarray(weights, like=x)
    y = np.take(x, taps[0], axis) * weights[0]
    for tap, weight in zip(taps[1:], weights[1:]):
        y += np.take(x, tap, axis) * weight
    return y


def _resized(x: np.ndarray, axis: int, sources: np.ndarray, scale: float, attrs: Mapping[str, Any]) -> np.ndarray:
    if attrs["mode"] != "nearest":
        return _interpolated(x, axis, sources, scale, attrs)
    nearest = _ROUNDINGS[attrs["nearest_mode"]](sources).astype(np.int64).clip(0, x.shape[axis] - 1)
    return np.take(x, np.asarray(nearest, like=x), axis)


@op("Resize", since=11, shape=_resize_type, axes=_resize_axes)
def resize(
    x: np.ndarray,
    roi: np.ndarray | None = None,
    scales: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    coordinate_transformation_mode: str = "half_pixel",
    extrapolation_value: float = 0.0,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
) -> np.ndarray:
    attrs = dict(locals())
    if mode not in ("nearest", "linear", "cubic"):
        raise ValueError(f"mode cannot be {mode!r}")
    targets = _targets(x.shape, scales, None if sizes is None else integers(sizes), attrs)
    # Axes are resized in turn, so no step is larger than the larger of each pair of sizes.
    check_tensor([max(size, int(targets.get(axis, (0,))[0])) for axis, size in enumerate(x.shape)], x.dtype)
    crops, y, outside = coordinate_transformation_mode == _CROP, x, np.zeros((), bool)
    regions = np.array(roi.tolist() if crops and roi is not None else [0] * 2 * len(targets), np.float32).reshape(2, -1)
    if mode != "nearest":
        y = x.astype(np.float64) if x.dtype.kind in "iu" else widened(x)
    for (axis, (new_size, given)), region in zip(targets.items(), regions.T, strict=True):
        size = x.shape[axis]
        if crops or new_size != size or given not in (None, 1):
            scale = np.float32(new_size) / np.float32(size) if given is None else np.float32(given)
            sources = _sources(coordinate_transformation_mode, size, int(new_size), scale, region)
            y = _resized(y, axis, sources, float(scale) or 1.0, attrs)
            if crops:
                outside = outside | ((sources < 0) | (sources > size - 1)).reshape(-1, *(1,) * (x.ndim - axis - 1))
    if outside.any():
        y = np.where(np.asarray(outside, like=x), np.array(extrapolation_value).astype(y.dtype), y)
    if y.dtype != x.dtype and x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)  # plain linear interpolation truncates in ONNX Runtime
        y = np.round(y, 4 if mode == "linear" and not antialias else 0).clip(limits.min, limits.max)
    return y.astype(x.dtype, copy=False)


@lowering("Resize", since=10, until=10)
@lowering("Upsample", since=9)
def resize_before_opset_11(b: Builder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    attrs: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric"}
    if mode != "nearest":
        return b.op("Resize", x, None, scales, mode="linear", **attrs)
    # Nearest rounded up along the axes that shrink, and down along those that grow.
    if not scales.weight or scales.array.min() < 1:
        x = b.op("Resize", x, None, b.op("Min", scales, 1.0), nearest_mode="ceil", **attrs)
    return b.op("Resize", x, None, b.op("Max", scales, 1.0), nearest_mode="floor", **attrs)


@lowering("Upsample", since=7, until=8)
def upsample(b: Builder, x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    return resize_before_opset_11(b, x, b.constant(scales, np.float32), mode=mode)
