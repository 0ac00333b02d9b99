"""Searches among numeric keys, and the class probabilities of support vector machines."""

from trunkline.graph import Node
from trunkline.ops.ml.svm import COUPLE_PAIRS
from trunkline.ops.ml.table import FIND
from trunkline.providers.cpu.kernels.classical import couple_pairs, find
from trunkline.providers.cpu.lowering.registry import CpuLowering, native


@native(FIND, when=lambda node: node.input(0).dtype == node.attrs["keys"].dtype)
def lower_find(low: CpuLowering, node: Node) -> None:
    x = low.reshaped(low.view(node.input(0)), [node.input(0).size])
    with low.kernel() as k:
        find(k, x, node.attrs["keys"], low.new(node.output))


@native(COUPLE_PAIRS)
def lower_couple_pairs(low: CpuLowering, node: Node) -> None:
    pairwise = low.dense(low.view(node.input(0)))
    with low.kernel() as k:
        couple_pairs(k, pairwise, low.new(node.output))
