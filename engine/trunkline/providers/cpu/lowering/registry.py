"""The CPU's lowering, and the table that says how each kind of node is lowered."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from trunkline.analysis.axes import RESHAPES
from trunkline.graph import Graph, Node
from trunkline.providers.cpu.jit import Target, load
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels.loop_nest import loop_nest
from trunkline.providers.cpu.kernels.relayout import crossing, relayout
from trunkline.providers.cpu.reuse import remembered
from trunkline.providers.cpu.segment import Launch
from trunkline.providers.lowering import Lowering
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

F = TypeVar("F", bound=Callable[..., None])


class CpuLowering(Lowering):
    def __init__(self, graph: Graph, target: Target, in_bfloat16: bool = False) -> None:
        super().__init__(graph)
        self.target, self.in_bfloat16 = target, in_bfloat16
        self.paired: dict[tuple[View, int], View] = {}
        self.returned = set(graph.outputs)
        """The values whose memory the caller may get."""
        for node in reversed(graph.nodes):
            if node.kind in RESHAPES and node.output in self.returned:
                self.returned.add(node.input(0))
        self.launches: list[Launch] = []
        self.nodes: Sequence[Node] = graph.nodes[-1:]
        """What the kernels being added stand for."""

    @contextmanager
    def kernel(self) -> Iterator[Kernel]:
        yield (k := Kernel(self.target))
        self.launches.append(self._finished(k))

    def launch(self, write: Callable[..., None], *arguments: Any) -> None:
        """Adds the kernel that `write(k, *arguments)` makes. It is not written again for arguments of the same form."""

        def make() -> Launch:
            write(k := Kernel(self.target), *arguments)
            return self._finished(k)

        self.launches.append(remembered((write, self.target, *arguments), self.nodes, make))

    def _finished(self, k: Kernel) -> Launch:
        launch = Launch(
            self.nodes, load(k), k.tiles, k.scratch_bytes, k.arguments, k.explain, k.tilings, k.tiles_in_order
        )
        vars(k).clear()  # its values point back at it, and that cycle would keep its weights until a collection
        return launch

    def compute(self, result: Term, out: View, reduced: Collection[int] = ()) -> None:
        if result.view and crossing(result.view, out):
            self.launch(relayout, result.view, out)
        else:
            self.launch(loop_nest, result, out, reduced)


class Native(NamedTuple):
    claims: Callable[[Node], bool]
    lower: Callable[[CpuLowering, Any], None]
    takes_epilogue: bool


NATIVE: dict[str, Native] = {}


def native(*kinds: str, when: Callable[[Node], bool] = lambda node: True, epilogue: bool = False) -> Callable[[F], F]:
    """Declares the function that lowers these nodes. With `epilogue` it gets the `Group` that the node anchors.

    It is only asked about nodes whose tensors are all numeric or boolean, and not empty. `when` may raise `Unknown`.
    """

    def register(lower: F) -> F:
        NATIVE.update(dict.fromkeys(kinds, Native(when, lower, epilogue)))
        return lower

    return register
