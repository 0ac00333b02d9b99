"""Bounds on the memory and work that a few input values can demand. Each can be set in the environment."""

import math
import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from trunkline.errors import ResourceExhausted

MAX_TENSOR_BYTES = int(os.environ.get("TRUNKLINE_MAX_TENSOR_BYTES", 2**32))
MAX_ITERATIONS = int(os.environ.get("TRUNKLINE_MAX_ITERATIONS", 1_000_000))


def check_bytes(size: int, what: str) -> None:
    if size > MAX_TENSOR_BYTES:
        raise ResourceExhausted(
            f"{what} would take {size} bytes; the limit is {MAX_TENSOR_BYTES} (TRUNKLINE_MAX_TENSOR_BYTES)"
        )


def check_tensor(shape: Iterable[int], dtype: DTypeLike) -> tuple[int, ...]:
    """Call before making a tensor that may be far larger than the inputs. Returns the shape as plain ints."""
    sizes = tuple(int(size) for size in shape)
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape {list(sizes)} has a negative size")
    check_bytes(math.prod(sizes) * np.dtype(dtype).itemsize, f"a tensor of shape {list(sizes)}")
    return sizes


def check_iterations(count: int, what: str) -> None:
    if count > MAX_ITERATIONS:
        raise ResourceExhausted(f"{what} passes the limit of {MAX_ITERATIONS} (TRUNKLINE_MAX_ITERATIONS)")
