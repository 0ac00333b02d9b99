"""Fourier transforms. A complex tensor has a last axis of size 2; a real one, of size 1."""

import numpy as np

from trunkline.graph import Dim, Node, Type, Value, facts
from trunkline.graph.tensors import dtype_of
from trunkline.ops.builder import Builder
from trunkline.ops.conv import batch_axis_only
from trunkline.ops.limits import check_tensor
from trunkline.ops.registry import AxisMap, lowering, op
from trunkline.ops.rules import all_but, first_input_only, normal_axis, scalar, widened, with_size


def _as_numbers(x: np.ndarray) -> np.ndarray:
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis must have size 1 (real) or 2 (complex), not {x.shape[-1]}")
    wide = widened(x)
    return wide[..., 0] if x.shape[-1] == 1 else wide[..., 0] + 1j * wide[..., 1]


def _as_tensor(y: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.stack([y.real, y.imag] if y.dtype.kind == "c" else [y], -1).astype(dtype, copy=False)


def _signal_axis(axis: Value | np.ndarray | None, rank: int) -> int:
    return normal_axis(normal_axis(-2 if axis is None else scalar(axis), rank), rank - 1)


def _dft_type(node: Node) -> Type:
    x, given, axis = node.input(0), node.optional(1), _signal_axis(node.optional(2), node.input(0).rank)
    to_real = node.attrs["onesided"] and node.attrs["inverse"]
    length = scalar(given) if given else 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    size = length // 2 + 1 if node.attrs["onesided"] and not to_real else length
    return Type(x.dtype, (*with_size(x.shape[:-1], axis, size), 1 if to_real else 2))


def _dft_axes(node: Node) -> list[AxisMap | None]:
    rank = node.input(0).rank
    return first_input_only(node, all_but(rank, _signal_axis(node.optional(2), rank), rank - 1))


@op("DFT", since=20, shape=_dft_type, axes=_dft_axes)
def dft(
    x: np.ndarray,
    length: np.ndarray | None = None,
    axis: np.ndarray | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> np.ndarray:
    transform = getattr(np.fft, "i" * bool(inverse) + "r" * bool(onesided) + "fft")
    count, along = None if length is None else scalar(length), _signal_axis(axis, x.ndim)
    check_tensor(with_size(x.shape[:-1], along, count or 0), np.complex128)
    return _as_tensor(transform(_as_numbers(x), count, along), x.dtype)


@lowering("DFT", since=17, until=19)
def dft_before_opset_20(b: Builder, x: Value, length: Value | None = None, *, axis: int = 1, **attrs: int) -> Value:
    return b.op("DFT", x, length, axis, **attrs)  # type: ignore[arg-type]


def _frame_length(
    signal: Value | np.ndarray, window: Value | np.ndarray | None, given: Value | np.ndarray | None
) -> Dim:
    return scalar(given) if given is not None else signal.shape[1] if window is None else window.shape[0]


def _stft_type(node: Node) -> Type:
    signal = node.input(0)
    length = _frame_length(signal, node.optional(2), node.optional(3))
    facts.require_at_least(signal.shape[1], length, "the signal is shorter than one frame")
    frames = (signal.shape[1] - length) // scalar(node.input(1)) + 1
    return Type(signal.dtype, (signal.shape[0], frames, length // 2 + 1 if node.attrs["onesided"] else length, 2))


@op("STFT", since=17, shape=_stft_type, axes=batch_axis_only)
def stft(
    signal: np.ndarray,
    step: np.ndarray,
    window: np.ndarray | None = None,
    frame_length: np.ndarray | None = None,
    *,
    onesided: int = 1,
) -> np.ndarray:
    length = int(_frame_length(signal, window, frame_length))
    if scalar(step) < 1:
        raise ValueError("frame_step must be positive")
    samples = widened(signal) if signal.ndim == 2 else _as_numbers(signal)  # PyTorch leaves out the last axis
    frames = np.lib.stride_tricks.sliding_window_view(samples, length, 1)[:, :: scalar(step)]
    check_tensor(frames.shape, np.complex128)
    transform = np.fft.rfft if onesided else np.fft.fft
    return _as_tensor(transform(frames if window is None else frames * widened(window)), signal.dtype)


@op("MelWeightMatrix", since=17)
def mel_weight_matrix(*parameters: np.ndarray, output_datatype: int = 1) -> np.ndarray:
    bands, length, rate, *hertz = map(scalar, parameters)
    check_tensor((length // 2 + 1, bands + 2), np.float64)
    low, high = 2595 * np.log10(1 + np.array(hertz) / 700)
    mels = low + np.arange(bands + 2) * ((high - low) / (bands + 2))
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, peak, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return weights.astype(dtype_of(output_datatype))
