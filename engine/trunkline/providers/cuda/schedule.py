"""The kernels and the memory layout for one bucket of sizes."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trunkline.bounded import Bounded
from trunkline.errors import ResourceExhausted
from trunkline.graph import Dim
from trunkline.graph.dims import evaluator
from trunkline.ops import limits
from trunkline.providers import Sizes
from trunkline.providers.cuda.kernel import ALIGNMENT, COUNTERS, SCRATCH, Kernel
from trunkline.providers.cuda.launch import Call, Launch, Variant
from trunkline.providers.strided import Buffer
from trunkline.weights import Weight

if TYPE_CHECKING:
    from trunkline.providers.cuda.device import Device, Workspace

TABLE_START = int(COUNTERS.nbytes)
_MOST_ELEMENTS = 2**31 - 2**16
"""Kernels index with int32, and a last tile may reach past the end."""
_MOST_GRAPHS = 32
_winners: Bounded[Hashable, int] = Bounded(8192)


class Buffers(NamedTuple):
    """Faults lie between inputs and outputs, so that one copy clears them and one copy reads them."""

    inputs: Sequence[Buffer]
    faults: Sequence[Buffer]
    outputs: Sequence[Buffer]
    slots: Sequence[Sequence[Buffer]]
    constants: Mapping[Weight, int]
    """The address of each weight. Variants of a launch may name one weight by different buffers."""


def bucket(size: int) -> int:
    """Rounds up to one of four sizes between a power of two and the next."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


class Schedule:
    """A workspace holds the counters, the table of sizes, inputs, faults, outputs, slots and scratch, in that order."""

    def __init__(self, device: "Device", launches: Sequence[Launch], buffers: Buffers, top: Sizes) -> None:
        """`top` has the largest value of each symbol."""
        self._device, self._constants = device, buffers.constants
        self._top, self._values = top, dict[Dim, int]()
        placed = [*buffers.inputs, *buffers.outputs, *(buffer for slot in buffers.slots for buffer in slot)]
        limits.check_bytes(max(self._size(buffer.nbytes) for buffer in placed), "a tensor on the GPU")
        with device.recording:
            self._choices = [launch.variants(self._size) for launch in launches]
        calls = [call for variants in self._choices for variant in variants for call in variant]
        self._kernels = kernels = [call for call in calls if isinstance(call, Kernel)]
        counts = (count for kernel in kernels for count in (*kernel.element_counts, *kernel.table))
        if max(map(self._size, counts)) > _MOST_ELEMENTS:
            raise ResourceExhausted(f"a tensor on the GPU would have more than {_MOST_ELEMENTS} elements")
        self._lay_out(buffers, max(self._size(call.scratch_bytes) for call in calls))
        extents = list({*(buffer.nbytes for buffer in placed), *(kernel.programs for kernel in kernels)})
        self._extents, self._room = evaluator(extents), tuple(map(self._size, extents))
        self._graphs: Bounded[int, Any] = Bounded(_MOST_GRAPHS)
        self.chosen: list[Variant] = []

    def _size(self, dim: Dim) -> int:
        if not isinstance(dim, int) and dim not in self._values:
            self._values[dim] = max(evaluator([dim])(self._top)[0], 1)
        return dim if isinstance(dim, int) else self._values[dim]

    def _lay_out(self, buffers: Buffers, scratch_bytes: int) -> None:
        words: list[Dim] = []
        self._tables: dict[tuple[Dim, ...], int] = {}
        for table in dict.fromkeys(tuple(kernel.table) for kernel in self._kernels):
            self._tables[table] = TABLE_START + 4 * len(words)
            words += (*table, *[0] * (-len(table) % 4))
        self._words = evaluator(words)
        self.offsets = {COUNTERS: 0}
        end = TABLE_START + 4 * len(words)

        def place(slots: Iterable[Sequence[Buffer]]) -> int:
            nonlocal end
            start = end = -(-end // ALIGNMENT) * ALIGNMENT
            for slot in slots:
                self.offsets.update(dict.fromkeys(slot, end))
                end += -(-max(self._size(buffer.nbytes) for buffer in slot) // ALIGNMENT) * ALIGNMENT
            return start

        _, self.faults_start, self.outputs_start = (place([buffer] for buffer in kind) for kind in buffers[:3])
        self.staging_bytes = place(buffers.slots)
        self.offsets[SCRATCH] = end
        self.device_bytes = end + scratch_bytes

    def holds(self, sizes: Sizes) -> bool:
        """A size such as 512 - n shrinks as its symbol grows, so the top of a bucket is not always enough."""
        return all(extent <= room for extent, room in zip(self._extents(sizes), self._room))

    def table(self, sizes: Sizes) -> np.ndarray:
        return np.array(self._words(sizes), np.int32).view(np.uint8)

    def graph(self, workspace: "Workspace") -> Any:
        """The run's table and inputs must be in the workspace, since variants are timed on them the first time."""
        if (graph := self._graphs.get(workspace.serial)) is None:
            if not self.chosen:
                self._choose(workspace)
            with self._device.recording:
                graph = workspace.record([call for variant in self.chosen for call in self._calls(variant, workspace)])
            self._graphs.put(workspace.serial, graph)
        return graph

    def _choose(self, workspace: "Workspace") -> None:
        self._binaries = self._device.build(kernel.source for kernel in self._kernels)
        with self._device.recording:
            self.chosen = self.chosen or [
                self._fastest(variants, lambda variant: workspace.seconds(self._calls(variant, workspace)))
                for variants in self._choices
            ]

    def _fastest(self, variants: list[Variant], seconds: Callable[[Variant], float]) -> Variant:
        room = self._device.target.shared_bytes
        variants = [
            variant
            for variant in variants
            if all(self._binaries[call.source].shared_bytes <= room for call in variant if isinstance(call, Kernel))
        ]
        if not variants:
            raise NotImplementedError(f"a kernel of this model needs more shared memory than {self._device.name} has")
        key = (self._device.name, *(self._identity(call) for variant in variants for call in variant))
        if len(variants) > 1 and key not in _winners:
            _winners.put(key, int(np.argmin(list(map(seconds, variants)))))
        return variants[_winners.get(key, 0)]

    def _identity(self, call: Any) -> Hashable:
        return (call.source, *map(self._size, call.table)) if isinstance(call, Kernel) else call.identity

    def _calls(self, variant: Variant, workspace: "Workspace") -> list[Call]:
        calls = []
        for call in variant:
            addresses = [
                self._constants[b.weight] if b.weight else workspace.address + self.offsets[b] for b in call.buffers
            ]
            if isinstance(call, Kernel):
                table = workspace.address + self._tables[tuple(call.table)]
                calls.append(Call(call, self._binaries[call.source], self._size(call.programs), [table, *addresses]))
            else:
                calls.append(Call(call, None, 0, addresses))
        return calls
