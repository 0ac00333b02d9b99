"""The CPU provider."""

from collections.abc import Mapping

import numpy as np

from trunkline.analysis.axes import RESHAPES
from trunkline.errors import InvalidArgument
from trunkline.graph import Graph, Node
from trunkline.graph.facts import Facts
from trunkline.ops.builder import Builder
from trunkline.ops.compact import COMPACT_MATMUL
from trunkline.ops.reductions import reduced_axes
from trunkline.passes import halves, integers, primitives
from trunkline.passes.fusion import ELEMENTWISE, REDUCTIONS, Group, groups
from trunkline.passes.rewrite import rewrite
from trunkline.providers import Provider, Step
from trunkline.providers.cpu.jit import BOOL, current_target
from trunkline.providers.cpu.kernels.elements import FLOATING
from trunkline.providers.cpu.lowering.convolution import wanted_frames
from trunkline.providers.cpu.lowering.registry import NATIVE, CpuLowering
from trunkline.providers.cpu.segment import Segment
from trunkline.providers.lowering import can_lower, view_rule
from trunkline.providers.strided import Buffer

_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))  # noqa: SIM905
_PRECISIONS = ["fp32", "bf16"]
_STATE_THEIR_TYPES = ("QuantizeLinear", "DequantizeLinear")


class CpuProvider(Provider):
    name = "CPUExecutionProvider"
    multiplies_quantised = True
    attends_with_wide_heads = True

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self._precision = options.get("precision", "fp32").strip().lower()
        if self._precision not in _PRECISIONS:
            raise InvalidArgument(
                f"the CPU provider's precision must be one of {_PRECISIONS}, not {options['precision']!r}"
            )

    def claims(self, node: Node) -> bool:
        if halves.has_halves(node):
            if node.kind in _STATE_THEIR_TYPES or not current_target().converts_halves:
                return False
            node = halves.wide_twin(node)
        if node.kind == COMPACT_MATMUL:
            return 0 not in (*node.input(0).shape, *node.output.shape)  # its constants may have 4 bits
        return can_lower(node, _DTYPES, _has_kernel)

    def compile(self, part: Graph, known: Facts) -> Step | None:
        if all(node.kind in RESHAPES for node in part.nodes):
            return None  # NumPy need not copy
        graph = halves.widened(part, Builder(known)) if any(map(halves.has_halves, part.nodes)) else part
        graph = rewrite(graph, Builder(known, primitives.RULES + integers.RULES))
        low = CpuLowering(graph, current_target(), self._precision == "bf16")
        low.wanted_frames = wanted_frames(graph)
        for work in groups(graph, [kind for kind, entry in NATIVE.items() if entry.takes_epilogue]):
            _lower(low, work)
        outputs = dict(zip(part.outputs, low.output_buffers()))
        read = {each for launch in low.launches for each in launch.arguments if isinstance(each, Buffer)}
        inputs = {value: buffer for value, buffer in zip(part.inputs, low.input_buffers) if buffer in read}
        return Segment(part.nodes, inputs, outputs, low.launches)


def _lower(low: CpuLowering, work: Group | Node) -> None:
    if isinstance(work, Group):
        low.nodes = [work.anchor, *work.nodes] if work.anchor else work.nodes
        NATIVE[work.anchor.kind].lower(low, work) if work.anchor else low.fused(work)
        return
    low.nodes = [work]
    if rule := view_rule(work):
        low.views[work.output] = rule(low, work)
    else:
        NATIVE[work.kind].lower(low, work)


def _has_kernel(node: Node) -> bool:
    return _fuses(node) or (node.kind in NATIVE and NATIVE[node.kind].claims(node))


def _fuses(node: Node) -> bool:
    """Whether the node is, or `primitives` turns it into, elementwise operators and reductions."""
    if not node.operands:
        return False
    kind, dtype = node.kind, node.operands[0].dtype
    if kind in ("QuantizeLinear", "DequantizeLinear"):
        return integers.is_plain_quantization(node)
    if kind in ("Div", "Mod") and dtype.kind != "f":
        return primitives.divides_safely(node)
    if kind == "Pow":
        return (dtype.kind == "f" and dtype == node.input(1).dtype) or primitives.simple_exponent(node) is not None
    if kind == "OneHot":
        return primitives.has_one_hot_expansion(node)
    if kind in ("ArgMax", "ArgMin"):
        return dtype != BOOL and primitives.has_arg_expansion(node)
    if kind in REDUCTIONS:
        reduced_axes(node)
        return dtype.kind == "f" or (dtype != BOOL and kind != "ReduceMean")
    return dtype.kind == "f" if kind in (*FLOATING, "IsInf", "Softmax", "LogSoftmax") else kind in ELEMENTWISE
