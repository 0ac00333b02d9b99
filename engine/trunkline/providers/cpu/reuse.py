"""Writing a kernel's text costs more than all else in lowering, and most kernels are asked for again.

Every layer of a model, and every model of the same architecture, calls the same functions with views that differ only
in their buffers. So a launch is remembered under its arguments, with the buffers replaced by their order of appearance.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from trunkline.bounded import Bounded
from trunkline.graph import Expr, Node
from trunkline.providers.cpu.segment import Launch
from trunkline.providers.strided import Buffer, View

_MOST_LAUNCHES = 1024
_LARGEST_KEPT_BYTES = 1024
"""Of a constant that the kernel makes for itself, which stays alive with the memory of it."""


class _Position(NamedTuple):
    number: int


_launches: Bounded[Hashable, tuple[Launch, list[Any]]] = Bounded(_MOST_LAUNCHES)


def remembered(call: Sequence[Any], nodes: Sequence[Node], make: Callable[[], Launch]) -> Launch:
    """`call` is all that `make` depends on: functions, views, plain values, and tuples or dataclasses of them."""
    outline = _Outline()
    key = outline.of(tuple(call))
    if found := _launches.get(key):
        (launch, arguments), buffers = found, list(outline.buffers)
        return launch._replace(
            nodes=nodes, arguments=[buffers[each.number] if type(each) is _Position else each for each in arguments]
        )
    launch = make()
    own = [each for each in launch.arguments if isinstance(each, Buffer) and each not in outline.buffers]
    if all(buffer.weight and buffer.weight.nbytes <= _LARGEST_KEPT_BYTES for buffer in own):
        arguments = [outline.buffers.get(each, each) if isinstance(each, Buffer) else each for each in launch.arguments]
        _launches.put(key, (launch._replace(nodes=(), arguments=[]), arguments))
    return launch


class _Outline:
    def __init__(self) -> None:
        self.buffers: dict[Buffer, _Position] = {}
        self._seen: dict[int, _Position] = {}

    def of(self, item: Any) -> Hashable:
        if isinstance(item, View):
            buffer = item.buffer
            position = self.buffers.setdefault(buffer, _Position(len(self.buffers)))
            return position, buffer.nbytes, buffer.weight is None, item.dtype, item.shape, item.strides, item.offset
        if isinstance(item, tuple | list | range | set | frozenset):
            return type(item), *map(self.of, item)
        if item is None or isinstance(item, int | float | str | bytes | np.generic):
            return repr(item)  # `==` would not tell 0.0 from -0.0, or 1 from True
        if isinstance(item, np.dtype | Expr) or (isinstance(item, FunctionType) and not item.__closure__):
            return item
        if not dataclasses.is_dataclass(item):
            raise TypeError(f"a kernel that takes a {type(item).__name__} cannot be remembered: use `low.kernel()`")
        if id(item) in self._seen:  # a term that is used twice is computed once
            return self._seen[id(item)]
        self._seen[id(item)] = _Position(len(self._seen))
        values = [getattr(item, field.name) for field in dataclasses.fields(item)]
        return type(item).__qualname__, *map(self.of, values)
