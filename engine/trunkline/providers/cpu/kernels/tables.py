"""Looks bytes up in a table of 256."""

import numpy as np

from trunkline.providers.cpu.jit import I64, U8, Val
from trunkline.providers.cpu.jit.integers import I8, has_byte_shuffles, shuffled_bytes
from trunkline.providers.cpu.jit.values import joined
from trunkline.providers.cpu.kernel import Kernel

_ROW, _AT_ONCE = 16, 32


def looked_up(k: Kernel, table: np.ndarray, x: Val) -> Val:
    if x.lanes == 1 or not has_byte_shuffles(k.target):
        return k.constants(table).gather(x.to(U8).to(I64))
    # A shuffle reads one row. A byte gets an entry from its own row and from each before it in its half of the table.
    halves = table.reshape(2, -1, _ROW)
    changes = k.constants(halves ^ np.pad(halves, ((0, 0), (1, 0), (0, 0)))[:, :-1])
    answers = []
    for start in range(0, x.lanes, _AT_ONCE):
        piece = x.to(I8).shuffle([min(lane, x.lanes - 1) for lane in range(start, start + _AT_ONCE)])
        answer = k.const(0, U8)
        for half, places in enumerate((piece, piece ^ -128)):
            for row in range(128 * half, 128 * (half + 1), _ROW):
                answer ^= shuffled_bytes((changes + row).load(_ROW), places)
                places = places.apply("ssub.sat", _ROW)
        answers.append(answer)
    return joined(answers).shuffle(range(x.lanes))
