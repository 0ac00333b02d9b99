"""Large JSON requests."""

from typing import Any

import numpy as np

from trunkline_server.api.http import json_values


class NumberArray:
    def to_array(self, name: str, dtype: np.dtype, shape: list[int], count: int) -> np.ndarray:
        raise NotImplementedError


def parse_leaving_arrays(body: bytes | bytearray, length: int) -> Any:
    return json_values.parse(memoryview(body)[:length])
