"""The standard's string operators, and hashing."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np

from trunkline.graph import Node, Type, facts
from trunkline.ops import rules
from trunkline.ops.limits import check_bytes, check_tensor
from trunkline.ops.registry import AxisMap, op
from trunkline.ops.text.patterns import compile_pattern

STRING = np.dtype(object)


def padded(rows: Sequence[list[str]], shape: tuple[int, ...], filler: str) -> np.ndarray:
    """`rows` along a new last axis after `shape`."""
    result = np.full(check_tensor((len(rows), max(map(len, rows), default=0)), object), filler, object)
    for target, row in zip(result, rows):
        target[: len(row)] = row
    return result.reshape(*shape, result.shape[1])


def _shaped_like(x: np.ndarray, values: Iterable[Any], dtype: Any) -> np.ndarray:
    return np.fromiter(values, dtype, x.size).reshape(x.shape)


@op("StringConcat", shape=rules.elementwise_type, axes=rules.elementwise_axes)
def string_concat(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    lengths = [_shaped_like(side, map(len, side.flat), np.int64) for side in (x, y)]
    check_tensor(np.broadcast_shapes(x.shape, y.shape), object)
    check_bytes(int(np.add(*lengths).sum()), "the joined strings")
    return np.add(x, y, dtype=object)


def _full_match_type(node: Node) -> Type:
    compile_pattern(node.attrs["pattern"])
    return Type(np.dtype(bool), node.input(0).type.dims)


@op("RegexFullMatch", shape=_full_match_type, axes=rules.elementwise_axes)
def regex_full_match(x: np.ndarray, *, pattern: str = "") -> np.ndarray:
    matches = compile_pattern(pattern).fullmatch
    return _shaped_like(x, (matches(text.encode()) is not None for text in x.flat), bool)


def _split_types(node: Node) -> list[Type]:
    shape = node.input(0).shape
    return [Type(STRING, (*shape, facts.fresh())), Type(np.dtype(np.int64), shape)]


@op("StringSplit", shape=_split_types)
def string_split(x: np.ndarray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[np.ndarray, np.ndarray]:
    rows = [_split(text, delimiter, maxsplit) for text in x.flat]
    return padded(rows, x.shape, ""), _shaped_like(x, map(len, rows), np.int64)


def _split(text: str, delimiter: str, maxsplit: int) -> list[str]:
    """Without a delimiter, only runs of spaces separate: not tabs or other blanks, as in ONNX Runtime."""
    if delimiter:
        return text.split(delimiter, maxsplit) if text else []
    pieces = text.split(" ")
    words = [place for place, piece in enumerate(pieces) if piece]
    if not 0 <= maxsplit < len(words):
        return [pieces[place] for place in words]
    return [*(pieces[place] for place in words[:maxsplit]), " ".join(pieces[words[maxsplit] : words[-1] + 1])]


def _normalizer_type(node: Node) -> Type:
    case_changer(node.attrs["case_change_action"], "")
    shape = node.input(0).shape
    return Type(STRING, (*shape[:-1], facts.fresh()) if node.attrs["stopwords"] else shape)


def _normalizer_axes(node: Node) -> list[AxisMap | None]:
    rank = node.input(0).rank
    return [(0,) if rank == 1 and not node.attrs["stopwords"] else (None,) * rank]


@op("StringNormalizer", shape=_normalizer_type, axes=_normalizer_axes)
def string_normalizer(
    x: np.ndarray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: tuple[str, ...] = (),
) -> np.ndarray:
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError(f"the input must have shape [C] or [1, C], not {list(x.shape)}")
    texts = x.ravel().tolist()
    if stopwords:
        fold = case_changer("NONE" if is_case_sensitive else "LOWER", locale)
        dropped = set(map(fold, stopwords))
        texts = [text for text in texts if fold(text) not in dropped] or [""]
    changed = map(case_changer(case_change_action, locale), texts)
    return np.fromiter(changed, object, len(texts)).reshape(*x.shape[:-1], len(texts))


class _CaseTable(dict[int, str]):
    """One character to one character, whatever its neighbours, as the C library's `towlower` and `towupper` do."""

    def __init__(self, upper: bool) -> None:
        self._upper = upper

    def __missing__(self, code: int) -> str:
        character = chr(code)
        candidates = (character.upper(), character.title()) if self._upper else (character.lower()[0],)
        changed = next((candidate for candidate in candidates if len(candidate) == 1), character)
        return self.setdefault(code, changed) if len(self) < 1 << 16 else changed


@cache
def case_changer(action: str, locale: str) -> Callable[[str], str]:
    if action == "NONE":
        return str
    if action not in ("LOWER", "UPPER"):
        raise ValueError(f"case_change_action {action!r} is not known")
    upper = action == "UPPER"
    if locale in ("C", "POSIX"):
        return lambda text: (text.encode().upper() if upper else text.encode().lower()).decode()
    table, change_ascii = _CaseTable(upper), str.upper if upper else str.lower
    if locale.startswith(("tr_", "az_")):
        table.update({ord("i"): "İ"} if upper else {ord("I"): "ı"})
        return lambda text: text.translate(table)
    return lambda text: change_ascii(text) if text.isascii() else text.translate(table)


def _hash_type(node: Node) -> Type:
    return Type(np.dtype(np.uint32 if node.attrs["positive"] else np.int32), node.input(0).type.dims)


@op("MurmurHash3", domain="com.microsoft", shape=_hash_type, axes=rules.elementwise_axes)
def murmur_hash3(x: np.ndarray, *, positive: int = 1, seed: int = 0) -> np.ndarray:
    import mmh3

    keys = map(str.encode, x.flat) if x.dtype == object else x.ravel().view(f"V{x.itemsize}").tolist()
    hashes = _shaped_like(x, map(mmh3.hash, keys, repeat(seed % 2**32)), np.int32)
    return hashes.view(np.uint32) if positive else hashes
