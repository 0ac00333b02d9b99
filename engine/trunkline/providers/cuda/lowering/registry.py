"""The GPU's lowering, and the table that says how each kind of node is lowered."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from trunkline.graph import Graph, Node, Value
from trunkline.graph.dims import estimate, symbols_in
from trunkline.providers.cuda.kernel import F32, HALVES, Kernel
from trunkline.providers.cuda.kernels.loop_nest import loop_nest
from trunkline.providers.cuda.kernels.movement import widen_last_axis
from trunkline.providers.cuda.kernels.product import Arithmetic
from trunkline.providers.cuda.launch import Fault, Launch, SizeOf, Variant
from trunkline.providers.cuda.options import Options
from trunkline.providers.lowering import Lowering
from trunkline.providers.strided import Buffer, View
from trunkline.providers.terms import Term
from trunkline.weights import Weight, derive

if TYPE_CHECKING:
    from trunkline.providers.cuda.device import Device

F = TypeVar("F", bound=Callable[..., None])


class CudaLowering(Lowering):
    def __init__(self, graph: Graph, device: "Device", options: Options, narrow: Collection[Value]) -> None:
        """`narrow` are the float32 values to keep in the precision of the products."""
        super().__init__(graph)
        self.device, self.target, self.options = device, device.target, options
        self.launches: list[Launch] = []
        self.faults: list[Fault] = []
        self.on_device: set[Weight] = set()
        self._narrow = narrow

    def new(self, value: Value, order: Sequence[int] = ()) -> View:
        dtype = self.options.arithmetic.dtype if value in self._narrow else value.dtype
        self.views[value] = View.new(dtype, value.shape, order)
        return self.views[value]

    def output_buffers(self) -> list[Buffer]:
        for value in self.graph.outputs:
            if (view := self.view(value)).dtype != value.dtype:
                self.compute(Term.load(view), super().new(value))
        return super().output_buffers()

    def compute(self, result: Term, out: View, reduced: Collection[int] = ()) -> None:
        self.add(loop_nest(self.target, result, out, reduced))

    def add(self, kernel: Kernel) -> None:
        self.launches.append(Launch(lambda size: [[kernel]], kernel.buffers))

    def add_variants(
        self, kernels: Callable[[SizeOf], list[Kernel]], others: Callable[..., list[Variant]] | None = None
    ) -> None:
        """`others` gets the sizes and the generated variants, and returns all the variants that are to compete."""

        def variants(size: SizeOf) -> list[Variant]:
            generated: list[Variant] = [[kernel] for kernel in kernels(size)]
            return others(size, generated) if others else generated

        self.launches.append(Launch(variants, kernels(partial(estimate, size=64))[0].buffers))

    def arithmetic(self, node: Node) -> Arithmetic:
        dtype = node.output.dtype
        return self.options.arithmetic if dtype == F32 else Arithmetic(dtype)

    def operand(self, view: View, arithmetic: Arithmetic, width: int | None = None) -> View:
        """`view` row-major and ready to multiply, with zeros up to `width` on its last axis. Weights are made once."""
        shape = (*view.shape[:-1], width) if width else view.shape
        source, dtype = view.buffer.weight, arithmetic.dtype
        if source and not symbols_in((*view.shape, *view.strides, view.offset)):

            def make() -> Any:
                array = np.zeros([int(size) for size in shape], dtype)
                array[..., : view.shape[-1]] = view.over(source.array)
                arithmetic.round_in_place(array)
                return self.device.upload(array)

            layout = f"{self.device.name} {view.shape} {view.strides} {view.offset} as {shape} {arithmetic}"
            self.on_device.add(weight := derive(layout, [source], make))
            return View.new(dtype, shape, weight=weight)
        if view.dtype == dtype and shape == view.shape:
            return self.dense(view)
        self.add(widen_last_axis(self.target, view, out := View.new(dtype, shape)))
        return out

    def resident(self, weight: Weight) -> Weight:
        """The one copy of `weight` on this device."""
        if weight in self.on_device:
            return weight
        return derive(self.device.name, [weight], lambda: self.device.upload(weight.array))


class Native(NamedTuple):
    claims: Callable[[Node], bool]
    lower: Callable[[CudaLowering, Any], None]
    takes_epilogue: bool
    multiplies: int
    """How many of its first inputs go to the matrix units."""


NATIVE: dict[str, Native] = {}


def native(
    *kinds: str, when: Callable[[Node], bool] = lambda node: True, epilogue: bool = False, multiplies: int = 0
) -> Callable[[F], F]:
    """Declares the function that lowers these nodes. With `epilogue` it gets the `Group` that the node anchors."""

    def register(lower: F) -> F:
        NATIVE.update(dict.fromkeys(kinds, Native(when, lower, epilogue, multiplies)))
        return lower

    return register


def suits_matrix_units(node: Node) -> bool:
    return node.output.dtype in (F32, *HALVES) and node.input(0).dtype == node.input(1).dtype == node.output.dtype
