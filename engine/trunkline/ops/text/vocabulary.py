"""The n-grams that a TfIdfVectorizer knows, and where they occur."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, count, repeat
from typing import Any

import numpy as np
from blake3 import blake3

_FEWEST_TOKENS_FOR_TABLES = 256
_LARGEST_TABLE = 1 << 20
"""Entries. That admits single words, and characters up to three or four at a time."""


class Vocabulary:
    """An attribute of internal operators. Its `repr` names its content, so equal vocabularies merge."""

    def __init__(self, pool: Sequence[Any], starts: Sequence[int], lengths: range, most_skipped: int) -> None:
        if lengths.start < 1 or not lengths or most_skipped < 0:
            raise ValueError("its n-gram lengths or its skip count are out of range")
        self.size, self._most_skipped = 0, most_skipped
        self._name = blake3(repr((pool, starts, lengths, most_skipped)).encode()).hexdigest()
        self._numbers: dict[int, dict[Any, int]] = {}
        for length, (start, stop) in enumerate(zip(starts, [*starts[1:], len(pool)]), 1):
            if not 0 <= start <= stop <= len(pool) or (stop - start) % length:
                raise ValueError(f"ngram_counts does not mark out whole {length}-grams")
            if stop > start and length in lengths:
                grams = pool[start:stop] if length == 1 else zip(*[iter(pool[start:stop])] * length)
                self._numbers[length] = dict(zip(grams, count(self.size + 1)))
            self.size += (stop - start) // length

    def __repr__(self) -> str:
        return f"Vocabulary({self._name})"

    def find(self, rows: Sequence[list[Any]]) -> tuple[np.ndarray | int, np.ndarray]:
        """The row and the number, from 1, of each known n-gram, once for each time that it occurs."""
        if sum(map(len, rows)) >= _FEWEST_TOKENS_FOR_TABLES and self._tables:
            return self._find_by_tables(rows, *self._tables)
        found = list(map(self._find_in_row, rows))
        owners = 0 if len(rows) <= 1 else np.arange(len(rows)).repeat(list(map(len, found)))
        return owners, np.fromiter(chain.from_iterable(found), np.int64)

    def _find_in_row(self, tokens: list[Any]) -> list[int]:
        found: list[int] = []
        for length, numbers in self._numbers.items():
            if length == 1:
                found += filter(None, map(numbers.get, tokens))
                continue
            for stride in range(1, min(self._most_skipped + 1, len(tokens) // (length - 1)) + 1):
                shifted = [tokens[start:] for start in range(0, length * stride, stride)]
                found += filter(None, map(numbers.get, zip(*shifted)))
        return found

    @cached_property
    def _tables(self) -> tuple[dict[Any, int], dict[int, np.ndarray]] | None:
        """A digit for each token and, for each length, the n-grams' numbers by their digits. None if too large."""
        if self._most_skipped or not self._numbers:
            return None
        grams = {length: zip(numbers) if length == 1 else numbers for length, numbers in self._numbers.items()}
        digits = dict(zip(dict.fromkeys(chain.from_iterable(chain.from_iterable(grams.values()))), count(1)))
        base = len(digits) + 1
        if base ** min(max(self._numbers), 64) > _LARGEST_TABLE:
            return None
        tables = {}
        for length, numbers in self._numbers.items():
            tokens = numbers if length == 1 else chain.from_iterable(numbers)
            by_place = np.array([digits[token] for token in tokens]).reshape(-1, length).T
            tables[length] = table = np.zeros(base**length, np.int32)
            table[np.ravel_multi_index(tuple(by_place), (base,) * length)] = list(numbers.values())
        return digits, tables

    @staticmethod
    def _find_by_tables(
        rows: Sequence[list[Any]], digits: dict[Any, int], tables: dict[int, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """One look-up in Python for each token, not for each n-gram. With a 0 after each row, none spans two."""
        lengths = np.fromiter(map(len, rows), np.intp)
        known = np.fromiter(map(digits.get, chain.from_iterable(rows), repeat(0)), np.intp)
        text, owners = np.insert(known, lengths.cumsum(), 0), np.arange(len(rows)).repeat(lengths + 1)
        keys, found = text, []
        for length in range(1, max(tables) + 1):
            if length in tables:
                starts = np.flatnonzero(numbers := tables[length][keys])
                found.append((owners[starts], numbers[starts]))
            keys = keys[:-1] * (len(digits) + 1) + text[length:]
        return np.concatenate([each for each, _ in found]), np.concatenate([each for _, each in found])
