"""A function from bytes to bytes, given as its table. Only passes make it."""

import numpy as np

from trunkline.graph import Type
from trunkline.ops.registry import INTERNAL, op
from trunkline.ops.rules import elementwise_axes

LOOKUP = f"{INTERNAL}.Lookup"


@op("Lookup", domain=INTERNAL, shape=lambda node: Type(node.attrs["dtype"], node.input(0).shape), axes=elementwise_axes)
def lookup(x: np.ndarray, *, table: bytes, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(table, dtype)[x.view(np.uint8)]
