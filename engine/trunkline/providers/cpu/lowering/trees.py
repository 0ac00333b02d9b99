"""Tree ensembles."""

from functools import cache, partial

import numpy as np

from trunkline.graph import Node
from trunkline.ops.ml.forest import FOREST, Forest
from trunkline.providers.cpu.kernels.tree_packing import PackedForest, pack
from trunkline.providers.cpu.kernels.trees import trees
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.weights import derive


@native(FOREST)
def lower_forest(low: CpuLowering, node: Node) -> None:
    x, *tensors = node.operands
    sources, lanes = [value.weight for value in tensors if value.weight], low.target.lanes
    packed = cache(lambda: pack(Forest(*(value.array for value in tensors)), lanes))

    def part(name: str) -> np.ndarray:
        return np.ascontiguousarray(getattr(packed(), name))

    parts = (derive(f"forest {name} {lanes}", sources, partial(part, name)) for name in PackedForest._fields)
    leaves = low.view(tensors[-1]) if tensors[-1].shape[1] != 1 else None
    rows = low.dense(low.view(x))
    with low.kernel() as k:
        trees(k, rows, PackedForest(*parts), leaves, node.attrs["aggregate"], low.new(node.output))
