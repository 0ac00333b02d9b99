"""The text tasks, free of any transport."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from trunkline_server.api.signature import conform
from trunkline_server.api.text.pooling import EMBEDDING, with_pooling
from trunkline_server.errors import InvalidRequest, Unavailable
from trunkline_server.repository import Repository, ServedModel, TextAssets
from trunkline_server.repository.text import TextInput
from trunkline_server.request import DTYPES, InferRequest, Tensors

Task: TypeAlias = Literal["embed", "rerank", "classify"]
Row: TypeAlias = tuple[str, ...]
"""One text, or a pair."""

MAX_TEXTS = 2048
MAX_CHARACTERS_A_TOKEN = 100
"""Text past this many characters for each token that the model takes is too long without being tokenized."""
_ROWS_AT_ONCE = 32
_FINISHED_EMBEDDINGS = ("sentence_embedding", "text_embeds")
_TRUNCATE_HINT = '; set "truncate": true to have it cut'


@dataclass(frozen=True)
class Options:
    truncate: bool = False
    priority: int = 0


@dataclass(frozen=True)
class Answer:
    values: np.ndarray
    """One row for each text."""
    tokens: int


def _embedding_output(model: ServedModel) -> str | None:
    """A finished sentence embedding if the graph has one, or else the token states to pool."""
    known = (*_FINISHED_EMBEDDINGS, "last_hidden_state", "token_embeddings")
    per_token = [name for name, spec in model.outputs.items() if len(spec.shape or ()) == 3 and name != "logits"]
    return next((name for name in known if name in model.outputs), per_token[0] if len(per_token) == 1 else None)


def _logits_output(model: ServedModel) -> str | None:
    name = "logits" if len(model.outputs) > 1 else next(iter(model.outputs))
    per_text = name in model.outputs and len(model.outputs[name].shape or ()) == 2
    return name if per_text and name != _embedding_output(model) else None


def _relevance_output(model: ServedModel) -> str | None:
    name = _logits_output(model)
    return name if name and (model.outputs[name].shape or ())[1] in (1, -1) else None


_OUTPUT_FOR: dict[Task, tuple[Callable[[ServedModel], str | None], str]] = {
    "embed": (_embedding_output, "an output 'last_hidden_state' or 'sentence_embedding'"),
    "classify": (_logits_output, "an output 'logits' of shape [batch, classes]"),
    "rerank": (_relevance_output, "an output 'logits' of shape [batch, 1]"),
}


def _output_for(task: Task, model: ServedModel) -> str | None:
    return _OUTPUT_FOR[task][0](model) if model.text and "input_ids" in model.inputs else None


@dataclass(frozen=True)
class TextModel:
    """A served model with the output that answers one task."""

    served: ServedModel
    assets: TextAssets
    output: str

    @classmethod
    async def find(cls, repository: Repository, name: str, task: Task) -> "TextModel":
        """`name` may be empty if only one loaded model can do the task."""
        model = await repository.resolve(_served_name(repository, name) or _only_candidate(repository, task))
        if model.text is None or "input_ids" not in model.inputs:
            raise InvalidRequest(f"model '{model.name}' takes no text: it needs a tokenizer.json and 'input_ids'")
        if not (output := _output_for(task, model)):
            raise InvalidRequest(f"model '{model.name}' cannot {task}: that needs {_OUTPUT_FOR[task][1]}")
        return cls(model, model.text, output)

    @property
    def labels(self) -> Sequence[str]:
        return self.served.outputs[self.output].labels or self.assets.labels

    @property
    def _takes_padding(self) -> bool:
        return "attention_mask" in self.served.inputs

    async def embed(
        self, texts: Sequence[str], options: Options, normalize: bool | None, dimensions: int | None
    ) -> Answer:
        """With `normalize` None the model's own settings decide."""
        finished = self.output in _FINISHED_EMBEDDINGS
        model, output = (self.served, self.output) if finished else (await self._pooled(), EMBEDDING)
        answer = await self._run(model, output, [(text,) for text in texts], options)
        vectors = answer.values
        if dimensions and dimensions > vectors.shape[1]:
            raise InvalidRequest(f"model '{model.name}' has {vectors.shape[1]} dimensions, fewer than {dimensions}")
        vectors = np.ascontiguousarray(vectors[:, :dimensions])
        if normalize is None:
            normalize = self.assets.normalize and (not finished or dimensions is not None)
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return Answer(vectors, answer.tokens)

    async def _pooled(self) -> ServedModel:
        if problem := self.assets.embedding_problem:
            raise InvalidRequest(f"model '{self.served.name}' cannot embed: {problem}")
        return await self.served.derive(with_pooling, self.output, self.assets.pooling)

    @classmethod
    async def prepare(cls, model: ServedModel) -> None:
        """Compose and warm the pooled graph of a model that embeds, so that its first caller does not wait for it."""
        output = _output_for("embed", model)
        if model.text and output and output not in _FINISHED_EMBEDDINGS:
            text_model = cls(model, model.text, output)
            with contextlib.suppress(Exception):  # it still takes tensors, and a caller that sends text is told why
                pooled = await text_model._pooled()
                feed, _ = text_model._feed(pooled, [("warm up",)], Options(truncate=True))
                await asyncio.to_thread(pooled.session.run, (EMBEDDING,), feed)

    async def score(self, rows: Sequence[Row], options: Options, raw: bool) -> np.ndarray:
        """For each row and class, the logit if `raw`; otherwise a softmax over the classes, or a sigmoid for one."""
        logits = (await self._run(self.served, self.output, rows, options)).values
        if raw:
            return logits
        log_total = np.logaddexp(0, logits) if logits.shape[1] == 1 else np.logaddexp.reduce(logits, 1, keepdims=True)
        return np.exp(logits - log_total)

    async def _run(self, model: ServedModel, output: str, rows: Sequence[Row], options: Options) -> Answer:
        """Texts of like length go together, and all are tokenized first, so that a refusal wastes no compute."""
        try:
            groups = self._group(model, rows)
            feeds = await asyncio.to_thread(lambda: [self._feed(model, [rows[i] for i in g], options) for g in groups])
        except InvalidRequest:
            model.stats.count_failure()
            raise
        results = []
        for inputs, _ in feeds:
            request = InferRequest(model.name, model.version, inputs, (output,), priority=options.priority)
            conform(request, model)
            results.append((await model.infer(request))[output])
        values = np.concatenate(results).astype(np.float32, copy=False)
        return Answer(values[np.argsort(np.concatenate(groups))], sum(tokens for _, tokens in feeds))

    def _group(self, model: ServedModel, rows: Sequence[Row]) -> list[list[int]]:
        if not 0 < len(rows) <= MAX_TEXTS:
            raise InvalidRequest(f"a request needs from 1 to {MAX_TEXTS} texts, not {len(rows)}")
        # Unless rows are known not to affect each other, a text's answer must not depend on its neighbours.
        together = model.lane.batched and self._takes_padding
        size = min(_ROWS_AT_ONCE, model.config.max_batch_size or _ROWS_AT_ONCE) if together else 1
        groups = []
        for width in (1, 2):
            order = sorted((i for i, row in enumerate(rows) if len(row) == width), key=lambda i: sum(map(len, rows[i])))
            groups += [order[start : start + size] for start in range(0, len(order), size)]
        return groups

    def _feed(self, model: ServedModel, rows: Sequence[Row], options: Options) -> tuple[Tensors, int]:
        """The model's inputs for a group of rows, and how many tokens they hold."""
        most = self.assets.max_tokens * MAX_CHARACTERS_A_TOKEN
        if not options.truncate and any(len(text) > most for row in rows for text in row):
            raise InvalidRequest(f"a text has over {most} characters{_TRUNCATE_HINT}")
        reader = TextInput("text", self.assets, options.truncate)
        try:
            tokenized = reader.tokenize(np.array([[text[:most] for text in row] for row in rows], object))
        except InvalidRequest as error:
            raise InvalidRequest(f"{error}{_TRUNCATE_HINT}") from None
        fields = {field: tokenized[name] for field, name in reader.feeds.items()}
        mask = fields["attention_mask"]
        if not mask.any(axis=1).all():
            raise InvalidRequest("a text is empty")
        fields["position_ids"] = np.broadcast_to(np.arange(mask.shape[1]), mask.shape)

        inputs = {}
        for name in fields.keys() & model.inputs.keys():
            spec, values = model.inputs[name], fields[name]
            if self._takes_padding and (missing := (spec.shape or (-1,))[-1] - values.shape[1]) > 0:
                values = np.pad(
                    values, ((0, 0), (0, missing)), constant_values=self.assets.pad_id * (name == "input_ids")
                )
            inputs[name] = np.ascontiguousarray(values, DTYPES[spec.datatype])
        return inputs, int(mask.sum())


def _served_name(repository: Repository, name: str) -> str:
    """Clients know a model from the Hugging Face hub as OWNER/NAME."""
    sources = (address.partition("@")[0].split("/")[:4] for address in repository.settings.model_repository)
    return name.partition("/")[2] if f"hf://{name}".split("/") in sources else name


def _only_candidate(repository: Repository, task: Task) -> str:
    names = sorted({model.name for model in repository.models() if _output_for(task, model)})
    if len(names) == 1:
        return names[0]
    if names:
        raise InvalidRequest(f"set 'model' to one of those that can {task}: {', '.join(names)}")
    raise (InvalidRequest if repository.ready else Unavailable)(f"no loaded model can {task} text")
