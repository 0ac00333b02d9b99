"""TfIdfVectorizer. After a tokenizer it counts straight from the texts, so that no row is padded to fit another."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, count
from typing import Any

import numpy as np

from trunkline.graph import Node, Type, Value
from trunkline.ops.builder import Builder
from trunkline.ops.limits import check_tensor
from trunkline.ops.registry import INTERNAL, AxisMap, lowering, op
from trunkline.ops.text.tokens import MARKS, SPLIT_TEXTS, Splitter


class Vocabulary:
    """An attribute of internal operators. Its `repr` names its content, so equal vocabularies merge."""

    def __init__(self, pool: Sequence[Any], starts: Sequence[int], lengths: range, most_skipped: int) -> None:
        if lengths.start < 1 or not lengths or most_skipped < 0:
            raise ValueError("its n-gram lengths or its skip count are out of range")
        self.size, self._most_skipped = 0, most_skipped
        self._name = hashlib.sha256(repr((pool, starts, lengths, most_skipped)).encode()).hexdigest()
        self._numbers: dict[int, dict[Any, int]] = {}
        for length, (start, stop) in enumerate(zip(starts, [*starts[1:], len(pool)]), 1):
            if not 0 <= start <= stop <= len(pool) or (stop - start) % length:
                raise ValueError(f"ngram_counts does not mark out whole {length}-grams")
            if stop > start and length in lengths:
                grams = pool[start:stop] if length == 1 else zip(*[iter(pool[start:stop])] * length)
                self._numbers[length] = dict(zip(grams, count(self.size)))
            self.size += (stop - start) // length

    def __repr__(self) -> str:
        return f"Vocabulary({self._name})"

    def find(self, tokens: list[Any]) -> list[int]:
        """The number of each known n-gram, once for each time that it occurs."""
        found: list[int | None] = []
        for length, numbers in self._numbers.items():
            if length == 1:
                found += map(numbers.get, tokens)
                continue
            for stride in range(1, min(self._most_skipped + 1, len(tokens) // (length - 1)) + 1):
                found += map(numbers.get, zip(*[tokens[place * stride :] for place in range(length)]))
        return [number for number in found if number is not None]


@lowering("TfIdfVectorizer")
def tf_idf_vectorizer(
    b: Builder,
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...] = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> Value:
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ValueError(f"mode {mode!r} is not known")
    pool, lengths = pool_strings or pool_int64s, range(min_gram_length, max_gram_length + 1)
    vocabulary = Vocabulary(pool, ngram_counts, lengths, max_skip_count)
    columns = np.array(ngram_indexes, np.int64)
    factors = np.array(weights, np.float32) if weights and mode != "TF" else np.ones(len(columns), np.float32)
    if not vocabulary.size <= len(columns) == len(factors) or columns.min() < 0:
        raise ValueError("each n-gram needs a weight, and an index that is not negative")
    tokenizer = _tokenizer_of(x, pool)
    source, splitter = (tokenizer.input(0), tokenizer.attrs["splitter"]) if tokenizer else (x, None)
    if tokenizer and source.rank == 2:
        source = b.op("Squeeze", source, [1])
    attrs = {"vocabulary": vocabulary, "splitter": splitter, "width": int(columns.max()) + 1, "once": mode == "IDF"}
    return b.op("CountNgrams", source, columns, factors, domain=INTERNAL, **attrs)


def _tokenizer_of(x: Value, pool: Collection[Any]) -> Node | None:
    """The node that splits one text for each row of `x`, if nothing that it adds to the tokens is ever counted."""
    if x.rank != 2:
        return None
    if (flatten := x.made_by("Flatten")) and flatten.attrs["axis"] in (1, -1):
        x = flatten.input(0)
    node = x.made_by(SPLIT_TEXTS)
    if node is None or node.input(0).shape[1:] not in ((), (1,)) or not node.input(0).rank:
        return None
    added = [node.attrs["pad_value"], *(MARKS if node.attrs["mark"] else ())]
    return None if any(token in pool for token in added) else node


def _counts_type(node: Node) -> Type:
    shape = node.input(0).shape
    return Type(np.dtype(np.float32), (*(shape if node.attrs["splitter"] else shape[:-1]), node.attrs["width"]))


def _counts_axes(node: Node) -> list[AxisMap | None]:
    return [(0,) if node.attrs["splitter"] else (*range(node.input(0).rank - 1), None), (None,), (None,)]


@op("CountNgrams", domain=INTERNAL, shape=_counts_type, axes=_counts_axes)
def count_ngrams(
    x: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    *,
    vocabulary: Vocabulary,
    splitter: Splitter | None,
    width: int,
    once: bool,
) -> np.ndarray:
    """`x` has rows of tokens or, with a `splitter`, one text for each row."""
    if x.ndim > 2:
        raise ValueError(f"the input must have shape [C] or [N, C], not {list(x.shape)}")
    rows: Iterable[list[Any]] = map(splitter.split, x.tolist()) if splitter else np.atleast_2d(x).tolist()
    found = list(map(vocabulary.find, rows))
    counts = np.zeros(check_tensor((len(found), width), np.float32), np.float32)
    numbers = np.fromiter(chain.from_iterable(found), np.int64)
    places = np.arange(0, counts.size, width).repeat(list(map(len, found))) + columns[numbers]
    (np.put if once else np.add.at)(counts.ravel(), places, weights[numbers])
    return counts if splitter or x.ndim == 2 else counts[0]
