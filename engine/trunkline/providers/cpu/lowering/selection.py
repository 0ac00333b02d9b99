"""TopK."""

from trunkline.graph import Node
from trunkline.providers.cpu.jit import BOOL
from trunkline.providers.cpu.kernels.selection import top_k
from trunkline.providers.cpu.lowering.registry import CpuLowering, native

_MOST_KEPT = 64
"""A row in rising order moves all that is kept at every step."""


def _keeps_few(node: Node) -> bool:
    kept = int(node.output.shape[node.attrs["axis"]])
    return len(node.types) == 2 and node.output.dtype != BOOL and kept <= _MOST_KEPT


@native("TopK", when=_keeps_few)
def lower_top_k(low: CpuLowering, node: Node) -> None:
    x = low.view(node.input(0))
    axis = node.attrs["axis"] % x.rank
    axis_last = [*range(axis), *range(axis + 1, x.rank), axis]
    values, positions = (low.new(value).permuted(axis_last) for value in node.outputs)
    low.launch(top_k, x.permuted(axis_last), bool(node.attrs["largest"]), values, positions)
