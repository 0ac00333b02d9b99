"""Finding values among a model's constant keys. What follows from a key's position is standard arithmetic."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from trunkline.graph import Node, Type
from trunkline.ops import rules
from trunkline.ops.registry import INTERNAL, AxisMap, op
from trunkline.weights import intern

FIND = f"{INTERNAL}.Find"
POSITION = np.dtype(np.int32)


class Table:
    """An attribute of internal operators. Its `repr` names its content, so equal tables merge.

    A value's position is where it first occurs among the keys. One that does not occur is an error if the table is
    `strict`, and otherwise has position `size`. NaN finds NaN.
    """

    def __init__(self, keys: np.ndarray, *, strict: bool = False) -> None:
        self.size, self.dtype, self.strict, self._name = keys.size, keys.dtype, strict, intern(keys).key
        if keys.dtype == object:
            self._by_string = dict(zip(keys[::-1].tolist(), range(keys.size - 1, -1, -1)))
        else:
            self.sorted_keys, positions = np.unique(keys, return_index=True)
            self.positions = positions.astype(POSITION)

    def __repr__(self) -> str:
        return f"Table({self._name}, {self.strict})"

    def of_string(self, text: str) -> int:
        position = self._by_string.get(text, self.size)
        if self.strict and position == self.size:
            raise ValueError(unknown_category(text))
        return position

    def of_strings(self, texts: list[str]) -> Iterator[int]:
        """Raises KeyError, lazily, for an unknown text."""
        if self.strict:
            return map(self._by_string.__getitem__, texts)
        return map(self._by_string.get, texts, repeat(self.size))

    def of_numbers(self, x: np.ndarray) -> np.ndarray:
        nearest = np.minimum(self.sorted_keys.searchsorted(x), len(self.sorted_keys) - 1)
        keys = self.sorted_keys[nearest]
        known = (keys == x) | ((keys != keys) & (x != x))
        if self.strict and not known.all():
            raise ValueError(unknown_category(x.item(known.argmin())))
        return np.where(known, self.positions[nearest], self.size)


def unknown_category(value: object) -> str:
    return f"{value!r} is not a known category"


def _collected(positions: Iterator[int], count: int) -> np.ndarray:
    try:
        return np.fromiter(positions, POSITION, count)
    except KeyError as error:
        raise ValueError(unknown_category(error.args[0])) from None


def _find_type(node: Node) -> Type:
    x, keys = node.input(0), node.attrs["keys"]
    if not keys.size or (x.dtype == object) != (keys.dtype == object):
        raise ValueError(f"it has no keys for {'string' if x.dtype == object else x.dtype} input")
    return Type(POSITION, x.type.dims)


@op("Find", domain=INTERNAL, shape=_find_type, axes=rules.elementwise_axes)
def find(x: np.ndarray, *, keys: Table) -> np.ndarray:
    if keys.dtype == object:
        return _collected(keys.of_strings(x.ravel().tolist()), x.size).reshape(x.shape)
    return keys.of_numbers(x)


class Search(NamedTuple):
    input: int
    column: int
    keys: Table


def _columns_type(node: Node) -> Type:
    return Type(POSITION, (len(node.attrs["searches"]), node.input(0).shape[0]))


def _columns_axes(node: Node) -> list[AxisMap | None]:
    return [(1, *[None] * (value.rank - 1)) for value in node.operands]


@op("FindInColumns", domain=INTERNAL, shape=_columns_type, axes=_columns_axes)
def find_in_columns(*inputs: np.ndarray, searches: tuple[Search, ...]) -> np.ndarray:
    """`Find` on several columns of strings, giving a row for each. The inputs have equally many rows."""
    rows = len(inputs[0])
    if rows == 1:
        cells = [x.ravel().tolist() for x in inputs]
        return np.array([[keys.of_string(cells[input][column])] for input, column, keys in searches], POSITION)
    columns = [x.reshape(rows, -1).T.tolist() for x in inputs]
    found = [keys.of_strings(columns[input][column]) for input, column, keys in searches]
    return _collected(chain.from_iterable(found), len(searches) * rows).reshape(len(searches), rows)
