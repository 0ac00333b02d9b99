"""Splitting texts into tokens: the contrib operator that skl2onnx writes."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trunkline.graph import Node, Type, Value, facts
from trunkline.ops.builder import Builder
from trunkline.ops.registry import INTERNAL, lowering, op
from trunkline.ops.text.patterns import compile_pattern
from trunkline.ops.text.strings import STRING, padded

SPLIT_TEXTS = f"{INTERNAL}.SplitTexts"
MARKS = ("\x02", "\x03")

_RUN_OF_A_CLASS = re.compile(r"\[\^?(?:\w-\w|[\w '])+\]\+", re.ASCII)
"""Patterns such as skl2onnx's default, which Python's own, faster `findall` reads exactly as RE2 does."""


class Splitter:
    """An attribute of internal operators. Its `repr` names its settings, so equal splitters merge."""

    split: Callable[[str], list[str]]

    def __init__(self, tokenexp: str, separators: tuple[str, ...], shortest: int) -> None:
        if not (tokenexp or separators) or shortest < 1:
            raise ValueError("it needs separators or a tokenexp, and a positive mincharnum")
        self._name, self._shortest = f"Splitter{tokenexp, separators, shortest}", shortest
        if separators == ("",) or (not separators and tokenexp == "."):
            if shortest > 1:
                raise ValueError("mincharnum must be 1 when the tokens are characters")
            self.split = list
        elif separators:
            self._separators = [compile_pattern(separator, longest=True) for separator in separators]
            self.split = self._between_separators
        else:
            self._token = compile_pattern(tokenexp, longest=True)
            plain = shortest == 1 and _RUN_OF_A_CLASS.fullmatch(tokenexp)
            self.split = _run_finder(re.compile(tokenexp)) if plain else self._matches

    def __repr__(self) -> str:
        return self._name

    def _matches(self, text: str) -> list[str]:
        encoded, tokens, start = text.encode(), [], 0
        while start < len(encoded) and (match := self._token.search(encoded, start)):
            if len(token := match.group().decode()) >= self._shortest:
                tokens.append(token)
                start = match.end()
            else:
                start = _next_character(encoded, match.start())
        return tokens

    def _between_separators(self, text: str) -> list[str]:
        tokens = [text]
        for separator in self._separators:
            pieces = (piece.decode() for token in tokens for piece in _pieces(separator, token.encode()))
            tokens = [piece for piece in pieces if len(piece) >= self._shortest]
        return tokens


def _run_finder(run: re.Pattern[str]) -> Callable[[str], list[str]]:
    """Blanking the other characters and splitting there takes a third of the time, where the text is ASCII."""
    if any(run.match(blank) for blank in map(chr, range(128)) if blank.isspace()):
        return run.findall
    blanked = bytes(code if run.match(chr(code)) else ord(" ") for code in range(256))
    return lambda text: text.encode().translate(blanked).decode().split() if text.isascii() else run.findall(text)


def _pieces(separator: Any, encoded: bytes) -> Iterator[bytes]:
    """A separator that matches nothing swallows the character after it, as in ONNX Runtime."""
    start = 0
    while start < len(encoded) and (match := separator.search(encoded, start)):
        yield encoded[start : match.start()]
        start = max(match.end(), _next_character(encoded, match.start()))
    yield encoded[start:]


def _next_character(encoded: bytes, position: int) -> int:
    position += 1
    while position < len(encoded) and encoded[position] & 0xC0 == 0x80:
        position += 1
    return position


@lowering("Tokenizer", domain="com.microsoft")
def tokenizer(
    b: Builder,
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> Value:
    splitter = Splitter(tokenexp, separators, mincharnum)
    return b.op("SplitTexts", x, domain=INTERNAL, splitter=splitter, mark=bool(mark), pad_value=pad_value)


def _tokens_type(node: Node) -> Type:
    return Type(STRING, (*node.input(0).shape, facts.fresh()))


@op("SplitTexts", domain=INTERNAL, shape=_tokens_type)
def split_texts(x: np.ndarray, *, splitter: Splitter, mark: bool, pad_value: str) -> np.ndarray:
    rows = list(map(splitter.split, x.flat))
    if mark and any(rows):
        rows = [[MARKS[0], *row, MARKS[1]] for row in rows]
    return padded(rows, x.shape, pad_value)
