"""The tensor that replaces a chain of shape arithmetic."""

import numpy as np

from trunkline.graph import Dim, Node, Type
from trunkline.ops.registry import INTERNAL, op

SIZES = f"{INTERNAL}.Sizes"


def _sizes_type(node: Node) -> Type:
    return Type(
        node.attrs["dtype"], node.attrs["shape"], np.array(node.attrs["dims"], object).reshape(node.attrs["shape"])
    )


@op("Sizes", domain=INTERNAL, shape=_sizes_type)
def sizes(*sources: np.ndarray, dims: tuple[Dim, ...], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The run evaluates `dims` first. `sources` only order this node after the data that decides some of them."""
    return np.array(dims, dtype).reshape(shape)
