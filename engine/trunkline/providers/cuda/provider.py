"""The CUDA provider."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from trunkline.errors import ResourceExhausted
from trunkline.graph import Graph, Node, Value
from trunkline.graph.facts import Facts
from trunkline.ops.builder import Builder
from trunkline.ops.reductions import reduced_axes
from trunkline.ops.tables import LOOKUP
from trunkline.passes import primitives
from trunkline.passes.fusion import ELEMENTWISE, REDUCTIONS, Group, groups
from trunkline.passes.rewrite import rewrite
from trunkline.providers import Provider, Step
from trunkline.providers.cuda import options as cuda_options
from trunkline.providers.cuda.kernel import BF16, BOOL, F32, is_float
from trunkline.providers.cuda.kernels.elements import FLOATING
from trunkline.providers.cuda.lowering import NATIVE, CudaLowering
from trunkline.providers.cuda.segment import Segment
from trunkline.providers.cuda.siblings import merge_projections
from trunkline.providers.lowering import can_lower, view_rule
from trunkline.weights import Weight

if TYPE_CHECKING:
    from trunkline.providers.cuda.device import Device

_DTYPES = frozenset({BF16, *map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())})  # noqa: SIM905


class CudaProvider(Provider):
    name = "CUDAExecutionProvider"
    requires = ("cupy", "triton")
    extra = "cuda"
    has_own_memory = True

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self._options = cuda_options.parse(options)
        self.device = self.open_device(self._options.device_id)
        self._budget = _Budget(self._options.memory_limit)

    @staticmethod
    def open_device(number: int) -> "Device":
        from trunkline.providers.cuda.device import Device

        return Device.open(number)

    def claims(self, node: Node) -> bool:
        return can_lower(node, _DTYPES, _has_kernel)

    def compile(self, part: Graph, known: Facts) -> Step | None:
        graph = rewrite(merge_projections(part, Builder(known)), Builder(known, primitives.RULES))
        work = groups(graph, [kind for kind, entry in NATIVE.items() if entry.takes_epilogue])
        low = CudaLowering(graph, self.device, self._options, _activations(graph, work))
        for each in work:
            if isinstance(each, Group):
                NATIVE[each.anchor.kind].lower(low, each) if each.anchor else low.fused(each)
            elif rule := view_rule(each):
                low.views[each.output] = rule(low, each)
            else:
                NATIVE[each.kind].lower(low, each)
        segment = Segment(part, low, self._budget.check)
        self._budget.weights.update(segment.weights)
        self._budget.check(0)
        return segment


class _Budget:
    """A session's weights on the device and one run's workspace must fit in its limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.weights: weakref.WeakSet[Weight] = weakref.WeakSet()

    def check(self, workspace_bytes: int) -> None:
        held = sum(weight.nbytes for weight in self.weights)
        if held + workspace_bytes > self.limit:
            needs = f"{held} bytes of weights" + (f" and {workspace_bytes} for this run" if workspace_bytes else "")
            raise ResourceExhausted(f"the model needs {needs} on the GPU; gpu_mem_limit is {self.limit}")


def _activations(graph: Graph, work: list[Group | Node]) -> set[Value]:
    """What products read, and what layers with weights make. Masks, statistics and outputs keep their precision."""

    def source(value: Value) -> Value:
        while value not in graph.inputs and not value.weight and view_rule(value.node):
            value = value.node.input(0)
        return value

    read = (
        value for node in graph.nodes if node.kind in NATIVE for value in node.operands[: NATIVE[node.kind].multiplies]
    )
    layers = (each for each in work if isinstance(each, Group) and each.anchor and NATIVE[each.anchor.kind].multiplies)
    made = (layer.output for layer in layers if layer.anchor and source(layer.anchor.input(1)).weight)
    return {value for value in (*map(source, read), *made) if value.dtype == F32} - set(map(source, graph.outputs))


def _has_kernel(node: Node) -> bool:
    return _fuses(node) or (node.kind in NATIVE and NATIVE[node.kind].claims(node))


def _fuses(node: Node) -> bool:
    """Whether the node is, or `primitives` turns it into, elementwise operators and reductions."""
    if not node.operands:
        return False
    kind, dtype = node.kind, node.operands[0].dtype
    if kind == "Pow":
        return primitives.simple_exponent(node) is not None
    if kind in ("ArgMax", "ArgMin"):
        return dtype not in (BOOL, BF16) and primitives.has_arg_expansion(node)
    if kind in REDUCTIONS:
        reduced_axes(node)
        return is_float(dtype) or (dtype != BOOL and kind != "ReduceMean")
    return (
        is_float(dtype)
        if kind in (*FLOATING, "Div", "IsInf", "Softmax", "LogSoftmax")
        else kind in ELEMENTWISE - {LOOKUP}
    )
