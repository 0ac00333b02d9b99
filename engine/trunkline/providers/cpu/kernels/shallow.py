"""Products so shallow that calling a register tile would cost as much as its arithmetic.

The tile is written into the kernel with its epilogue, and goes along whole rows, which makes its stores one stream.
"""

from collections.abc import Callable

from trunkline.graph.dims import product, symbols_in
from trunkline.providers.cpu.jit import Pointer, Val
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels.elements import cost
from trunkline.providers.cpu.kernels.epilogue import Epilogue, Finished
from trunkline.providers.cpu.kernels.register_tile import Rows, accumulate, types_for
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

_DEEPEST = 64
_LARGEST_WEIGHTS = 1 << 15
_COSTLIEST_EPILOGUE = 24
"""It is written out for every row, and a long one hides the call anyway."""


def suits_shallow(panels: View, epilogue: Term) -> bool:
    sizes = panels.shape[-3:]
    small = not symbols_in(sizes) and sizes[1] <= _DEEPEST and product(sizes) <= _LARGEST_WEIGHTS
    return small and cost(epilogue) <= _COSTLIEST_EPILOGUE


def shallow_tiles(
    k: Kernel,
    rows: Rows,
    panels: Pointer,
    panel_range: tuple[Val, Val],
    width: int,
    finish: Epilogue,
    start_of: Callable[[Val, View], Pointer],
) -> None:
    runs, length = k.size(rows.runs) if rows.runs != 1 else 1, k.size(rows.run_length)
    spill = k.array(types_for(panels.dtype)[1], width)
    next_strip = k.size(finish.out.strides[-2] * rows.height)
    with k.loop(0, rows.count, rows.height) as top:
        indices = [(top + row).at_most(rows.count - 1) for row in range(rows.height)]  # the last row may repeat
        starts = [rows.start + rows.offsets[index] for index in indices]
        ends = [{view: start_of(index, view) for view in finish.views} for index in indices]
        with k.loop(*panel_range) as panel:
            for end in ends:
                (end[finish.out] + next_strip + panel * width).prefetch_all(width, to_write=True)
            sums = [k.variable(0.0, spill.dtype, width) for _ in indices]
            with k.loop(0, runs) as run:
                part, offset = panels + (panel * runs + run) * length * width, rows.run_offsets[run]
                accumulate(k, sums, [start + offset for start in starts], k.stride(rows.step), part, length)
            for total, end in zip(sums, ends):
                spill.store(total.value)
                finish.store([Finished(spill, end.__getitem__)], panel * width, width)
