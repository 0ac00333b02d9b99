"""TfIdfVectorizer. After a tokenizer it counts straight from the texts, so that no row is padded to fit another."""

from collections.abc import Collection, Sequence
from itertools import chain, count
from typing import Any

import numpy as np
from blake3 import blake3

from trunkline.graph import Node, Type, Value
from trunkline.ops.builder import Builder
from trunkline.ops.limits import check_bytes
from trunkline.ops.registry import INTERNAL, AxisMap, lowering, op
from trunkline.ops.text.strings import case_changer
from trunkline.ops.text.tokens import MARKS, SPLIT_TEXTS, Splitter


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

    def find(self, tokens: list[Any]) -> list[int]:
        """The number, from 1, of each known n-gram, once for each time that it occurs."""
        found: list[int] = []
        for length, numbers in self._numbers.items():
            if length == 1:
                found += filter(None, map(numbers.get, tokens))
                continue
            for stride in range(1, min(self._most_skipped + 1, len(tokens) // (length - 1)) + 1):
                shifted = [tokens[start:] for start in range(0, length * stride, stride)]
                found += filter(None, map(numbers.get, zip(*shifted)))
        return found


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
    attrs = {"vocabulary": vocabulary, "width": int(columns.max()) + 1, "once": mode == "IDF"}
    splitter, case = None, ("NONE", "")
    if tokenizer := _tokenizer_of(x, pool):
        (x, case), splitter = _before_case_change(tokenizer.input(0)), tokenizer.attrs["splitter"]
        x = b.op("Squeeze", x, [1]) if x.rank == 2 else x
    by_number = np.insert(columns, 0, 0), np.insert(factors, 0, 0)
    return b.op("CountNgrams", x, *by_number, domain=INTERNAL, splitter=splitter, case=case, **attrs)


def _before_case_change(texts: Value) -> tuple[Value, tuple[str, str]]:
    node = texts.made_by("StringNormalizer")
    if node is None or node.attrs["stopwords"] or texts.rank != 1:
        return texts, ("NONE", "")
    return node.input(0), (node.attrs["case_change_action"], node.attrs["locale"])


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
    case: tuple[str, str],
    width: int,
    once: bool,
) -> np.ndarray:
    """`x` has rows of tokens or, with a `splitter`, one text for each row."""
    if x.ndim > 2:
        raise ValueError(f"the input must have shape [C] or [N, C], not {list(x.shape)}")
    rows = x.tolist() if splitter or x.ndim == 2 else [x.ravel().tolist()]
    check_bytes(4 * len(rows) * width, "the counts")
    found = list(map(vocabulary.find, map(splitter.split, map(case_changer(*case), rows)) if splitter else rows))
    counts = np.zeros((len(rows), width), np.float32)
    numbers = np.fromiter(chain.from_iterable(found), np.int64)
    places = columns[numbers]
    if len(rows) > 1:
        places += np.arange(0, counts.size, width).repeat(list(map(len, found)))
    (np.put if once else np.add.at)(counts.ravel(), places, weights[numbers])
    return counts if splitter or x.ndim == 2 else counts[0]
