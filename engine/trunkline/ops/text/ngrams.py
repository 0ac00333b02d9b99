"""TfIdfVectorizer. After a tokenizer it counts straight from the texts, so that no row is padded to fit another."""

from collections.abc import Collection
from typing import Any

import numpy as np

from trunkline.graph import Node, Type, Value
from trunkline.ops.builder import Builder
from trunkline.ops.limits import check_bytes
from trunkline.ops.registry import INTERNAL, AxisMap, lowering, op
from trunkline.ops.text.strings import case_changer
from trunkline.ops.text.tokens import MARKS, SPLIT_TEXTS, Splitter
from trunkline.ops.text.vocabulary import Vocabulary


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
    owners, numbers = vocabulary.find(list(map(splitter.split, map(case_changer(*case), rows))) if splitter else rows)
    counts = np.zeros((len(rows), width), np.float32)
    places = columns[numbers] if len(rows) <= 1 else columns[numbers] + owners * width
    (np.put if once else np.add.at)(counts.ravel(), places, weights[numbers])
    return counts if splitter or x.ndim == 2 else counts[0]
