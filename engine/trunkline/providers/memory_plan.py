"""Shares memory between buffers whose lives do not overlap, before their sizes are known."""

from collections.abc import Collection, Sequence

from trunkline.graph.dims import estimate
from trunkline.providers.strided import Buffer


def assign_slots(uses: Sequence[Collection[Buffer]]) -> list[list[Buffer]]:
    """`uses` lists the temporary buffers of each kernel in turn. A slot is as large as its largest buffer."""
    last_use = {buffer: position for position, buffers in enumerate(uses) for buffer in buffers}
    slots: list[list[Buffer]] = []
    capacities: list[int] = []
    placed: set[Buffer] = set()
    for position, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in placed:
                continue
            placed.add(buffer)
            size = estimate(buffer.nbytes, 64)
            free = [index for index, slot in enumerate(slots) if last_use[slot[-1]] < position]
            if not free:
                slots.append([buffer])
                capacities.append(size)
                continue
            # The slot that must grow least, and then the one that wastes least.
            best = min(free, key=lambda index: (max(size - capacities[index], 0), capacities[index]))
            slots[best].append(buffer)
            capacities[best] = max(capacities[best], size)
    return slots
