"""Searches among numeric keys, distances, and the class probabilities of support vector machines."""

from trunkline.graph import Node
from trunkline.ops.ml.distances import SQUARED_DISTANCES
from trunkline.ops.ml.svm import COUPLE_PAIRS
from trunkline.ops.ml.table import FIND
from trunkline.providers.cpu.kernels.classical import couple_pairs, find
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.terms import Term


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


@native(SQUARED_DISTANCES)
def lower_squared_distances(low: CpuLowering, node: Node) -> None:
    rows, columns = (low.view(value) for value in node.operands)
    domain = (rows.shape[0], *columns.shape)
    ours, theirs = Term.load(rows.with_axes(2, domain[2:])), Term.load(low.dense(columns).broadcast(domain))
    difference = Term.of("Sub", ours, theirs)
    total = Term.of("ReduceSum", Term.of("Mul", difference, difference))
    low.compute(total, low.new(node.output).with_axes(1, domain[1:2]), (1,))
