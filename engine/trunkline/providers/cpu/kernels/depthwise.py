"""Depthwise convolution, channels last.

A strip of neighbouring outputs shares its loads: each input and each weight is read once for all of it. Inputs are
found through a table of addresses, which points at zeros wherever a window reaches into the padding.
"""

import numpy as np

from trunkline.graph import Dim
from trunkline.graph.dims import ceil_div, product
from trunkline.ops.windows import Window
from trunkline.providers.cpu.jit import I64, Pointer, Val
from trunkline.providers.cpu.jit.values import vector_of
from trunkline.providers.cpu.kernel import Kernel, blocks
from trunkline.providers.cpu.kernels.elements import cost
from trunkline.providers.cpu.kernels.epilogue import Epilogue
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

LONGEST_SIDE = 64
"""Of a window, whose rows are written out tap by tap."""

_STRIP_LENGTHS = (8, 7, 6, 5, 4)


def depthwise(k: Kernel, x: View, weights: View, window: Window, result: Term, out: View) -> None:
    """`weights` is [y, x, channel] and dense. The others are [batch, channel, y, x], and `x` has dense channels."""
    channels, length, finish = int(x.shape[1]), _strip_length(out.shape[3]), Epilogue(k, result, out, 1)
    (height, breadth), lanes = window.kernel, k.target.lanes * 4 // x.dtype.itemsize
    reads = [[each * window.strides[1] + tap * window.dilations[1] for tap in range(breadth)] for each in range(length)]
    columns = sorted({column for taps in reads for column in taps})
    grid = out.shape[0], out.shape[2], ceil_div(out.shape[3], length)
    strip_cost = -(-channels // lanes) * length * (height * breadth + cost(result)) // 2
    each, k.tiles = k.tiling(blocks, 2, product(grid), strip_cost)
    middle = min(breadth // 2, len(columns) - 1)
    filters, step = k.pointer(weights), k.size(channels)
    pixel_in = {view: k.pixels(view) for view in finish.views}
    table = k.array(I64, height * len(columns))
    with k.grid(*k.share(k.tile, each, product(grid)), [k.size(size) for size in grid]) as (_, (image, y, strip)):
        first = strip * length
        _locate(k, x, window, (image, y, first), columns, table)
        # Backwards, so that the true last output overwrites those beyond it, which are sent to its place.
        places = [(first + each).at_most(k.size(out.shape[3]) - 1) for each in reversed(range(length))]
        starts = [{view: pixel_in[view](image, y, place) for view in finish.views} for place in places]
        # The next strip's outputs, and its inputs that no earlier row has read, arrive a little with each channel.
        fresh = range(max(height - window.strides[0], 0), height) if max(window.strides) <= 2 else ()
        upcoming = [(k.at(table[row * len(columns) + middle], x.dtype), length * window.strides[1]) for row in fresh]
        for channel, width in k.spans(0, k.size(channels), channels, lanes):
            sums = [k.variable(0.0, x.dtype, width) for _ in reads]
            for start, pixels in upcoming:
                (start + (step + channel) * pixels).prefetch_all(pixels * width)
            (starts[-1][out] + (step + channel) * length).prefetch_all(length * width, to_write=True)
            with k.loop(0, height) as row:
                line = filters + row * breadth * step + channel
                factors = [(line + tap * step).load(width) for tap in range(breadth)]
                for position, column in enumerate(columns):
                    value = (k.at(table[row * len(columns) + position], x.dtype) + channel).load(width)
                    for total, taps in zip(sums, reads):
                        if column in taps:
                            total.value = value.fma(factors[taps.index(column)], total.value)
            finish.store_vectors([total.value for total in reversed(sums)], starts, channel)


def _strip_length(outputs: Dim) -> int:
    if not isinstance(outputs, int):
        return _STRIP_LENGTHS[0]
    return min(min(_STRIP_LENGTHS, key=lambda length: -(-outputs // length) * (length + 1)), outputs)


def _locate(
    k: Kernel, x: View, window: Window, first: tuple[Val, Val, Val], columns: list[int], table: Pointer
) -> None:
    """Fills `table` [row of the window, column] for the strip whose first output is `first`."""
    image, zeros = first[0], k.constants(np.zeros(int(x.shape[1]), x.dtype)).address()
    top, left = (at * stride - k.size(pad) for at, stride, pad in zip(first[1:], window.strides, window.pads_before))
    with k.at_entry():
        offsets = vector_of([k.const(column) for column in columns])
        distances = offsets * k.size(x.strides[3] * x.dtype.itemsize)
    inside = (offsets + left >= 0) & (offsets + left < k.size(x.shape[3]))
    with k.loop(0, window.kernel[0]) as row:
        y = top + row * window.dilations[0]
        addresses = inside.select(distances + k.pixels(x)(image, y, left).address(), zeros)
        table[row * len(columns)] = ((y >= 0) & (y < k.size(x.shape[2]))).select(addresses, zeros)
