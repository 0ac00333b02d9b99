"""What a model's Hugging Face files say about its text: the tokenizer, the pooling, the length limit, the labels."""

import hashlib
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from trunkline_server.errors import InvalidRequest
from trunkline_server.repository.config import Pooling, TextConfig
from trunkline_server.repository.discovery import TOKENIZER
from trunkline_server.repository.errors import LoadError
from trunkline_server.repository.files import Files, read_json, read_text
from trunkline_server.request import Tensors

TOKEN_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
"""From a graph's customary input names to the attributes of a `tokenizers.Encoding`."""

_POOLING_FLAGS: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_lasttoken": "last",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len",
    "pooling_mode_weightedmean_tokens": "weighted_mean",
}
_POOLING_NAMES: dict[str, Pooling] = {
    **{name: name for name in _POOLING_FLAGS.values()},
    "lasttoken": "last",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "weightedmean": "weighted_mean",
}
_NO_STATED_LIMIT = 1 << 20  # tokenizer_config.json spells "no limit" as 1e30
_DEFAULT_MAX_TOKENS = 512
_MAX_TOKENS_IN_A_REQUEST = 1 << 22


class TextUnavailable(LoadError):
    """The optional package is not installed."""


class Vocabulary:
    """A tokenizer that neither pads nor truncates. A family's models share one, as they do their weights."""

    _by_digest: ClassVar["weakref.WeakValueDictionary[str, Vocabulary]"] = weakref.WeakValueDictionary()

    def __init__(self, digest: str, definition: str) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise TextUnavailable("text needs the tokenizers package: pip install 'trunkline[text]'") from None
        try:
            self.tokenizer = Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise LoadError(f"{TOKENIZER} is not a tokenizer: {error}") from None
        self.digest = digest
        self.pad_id: int | None = (self.tokenizer.padding or {}).get("pad_id")
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    @classmethod
    def read(cls, path: Path) -> "Vocabulary":
        definition = read_text(path)
        digest = hashlib.sha256(definition.encode()).hexdigest()
        return cls._by_digest.get(digest) or cls._by_digest.setdefault(digest, cls(digest, definition))


@dataclass(frozen=True)
class TextAssets:
    vocabulary: Vocabulary
    max_tokens: int
    pad_id: int
    lowercase: bool
    pooling: Pooling
    normalize: bool
    labels: tuple[str, ...]
    embedding_problem: str = ""
    """Why pooling the graph's output would not give the model's own embeddings; empty if it would."""

    @property
    def tokenizer(self) -> Any:
        return self.vocabulary.tokenizer


def read_text_assets(folders: list[Path], config: TextConfig, files: Files, file: str = TOKENIZER) -> TextAssets | None:
    path = files.find(file, folders)
    if path is None:
        return None

    def settings(name: str) -> Any:
        found = files.find(name, folders)
        return read_json(found) if found else {}

    vocabulary = Vocabulary.read(path)
    try:
        model, sentence = settings("config.json"), settings("sentence_bert_config.json")
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in settings("modules.json")}
        poolings = _poolings(settings(f"{modules.get('Pooling', '1_Pooling')}/config.json"))
        return TextAssets(
            vocabulary,
            max_tokens=config.max_tokens or _max_tokens(sentence, settings("tokenizer_config.json"), model),
            pad_id=int(vocabulary.pad_id or model.get("pad_token_id") or 0),
            lowercase=bool(sentence.get("do_lower_case")),
            pooling=config.pooling or poolings[0],
            normalize=("Normalize" in modules or not modules) if config.normalize is None else config.normalize,
            labels=tuple(str(name) for _, name in sorted((int(i), n) for i, n in model.get("id2label", {}).items())),
            embedding_problem="" if config.pooling else _embedding_problem(modules, poolings),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LoadError(f"the Hugging Face settings beside {TOKENIZER} are malformed: {error!r}") from None


def _poolings(settings: dict[str, Any]) -> list[Pooling]:
    named = settings.get("pooling_mode", [])
    modes = [_POOLING_NAMES[name] for name in ([named] if isinstance(named, str) else named)]
    return modes or [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)] or ["mean"]


def _embedding_problem(modules: dict[str, str], poolings: list[Pooling]) -> str:
    for module in modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        return f"its {module} module is not in the graph; export the whole sentence-transformers model"
    return "it joins several poolings; export the whole sentence-transformers model" if len(poolings) > 1 else ""


def _max_tokens(sentence: dict[str, Any], tokenizer: dict[str, Any], model: dict[str, Any]) -> int:
    if sentence.get("max_seq_length"):
        return int(sentence["max_seq_length"])
    stated = [tokenizer.get("model_max_length"), model.get("max_position_embeddings"), model.get("n_positions")]
    return int(min((limit for limit in stated if limit and limit < _NO_STATED_LIMIT), default=_DEFAULT_MAX_TOKENS))


@dataclass(frozen=True)
class TextInput:
    """A BYTES input that is tokenized before the graph runs."""

    name: str
    assets: TextAssets
    truncate: bool

    @property
    def feeds(self) -> dict[str, str]:
        """The graph's input for each token field. Equal names hold equal tokens, so models share what follows."""
        assets = self.assets
        recipe = (assets.vocabulary.digest[:16], assets.max_tokens, assets.pad_id, assets.lowercase, self.truncate)
        return {field: "/".join(map(str, (self.name, *recipe, field))) for field in TOKEN_FIELDS}

    def tokenize(self, texts: np.ndarray) -> Tensors:
        """Each row is one text, or a pair. Rows are padded on the right; the engine does not compute padding."""
        if texts.shape[1:] not in ((), (1,), (2,)):
            raise InvalidRequest(f"input '{self.name}' must have shape [n], [n, 1] or, for pairs, [n, 2]")
        columns = [
            self.assets.tokenizer.encode_batch_fast(
                [text.lower() for text in column] if self.assets.lowercase else column, add_special_tokens=False
            )
            for column in np.atleast_2d(texts.T).tolist()
        ]
        encodings = [self._finish(parts) for parts in zip(*columns)]
        shape = len(encodings), max(map(len, encodings), default=0)
        if shape[0] * shape[1] > _MAX_TOKENS_IN_A_REQUEST:
            raise InvalidRequest(
                f"input '{self.name}' has over {_MAX_TOKENS_IN_A_REQUEST} tokens with padding; split it"
            )
        tensors = {}
        for field, name in self.feeds.items():
            tensors[name] = np.full(shape, self.assets.pad_id if field == "input_ids" else 0, np.int64)
            for row, encoding in zip(tensors[name], encodings):
                row[: len(encoding)] = getattr(encoding, TOKEN_FIELDS[field])
        return tensors

    def _finish(self, parts: tuple[Any, ...]) -> Any:
        special = self.assets.tokenizer.num_special_tokens_to_add(len(parts) == 2)
        room, length = max(self.assets.max_tokens - special, 0), sum(map(len, parts))
        if length > room:
            if not self.truncate:
                raise InvalidRequest(
                    f"input '{self.name}' has a text of {length + special} tokens; the most is {self.assets.max_tokens}"
                )
            # Longest first, as `tokenizers` does it: the shorter of a pair keeps up to half.
            *shorter, longer = sorted(parts, key=len)
            for part in shorter:
                part.truncate(room // 2)
            longer.truncate(room - sum(map(len, shorter)))
        return self.assets.tokenizer.post_process(*parts)
