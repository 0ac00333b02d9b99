"""Models that generate a token at a time, with their attention state as inputs and outputs under Optimum's names."""

from pathlib import Path

import numpy as np
import torch
import transformers
from torch import nn

from benchmarks import feeds
from benchmarks.builders.pytorch import export, export_module

_OPEN_AXES = {
    "input_ids": {1: "sequence"},
    "position_ids": {1: "sequence"},
    "attention_mask": {1: "total"},
    "encoder_attention_mask": {1: "source"},
    "encoder_hidden_states": {1: "source"},
}
_T5_ATTENTION = {"script": "sdpa", "dynamo": "eager"}  # torch.export fails on T5's sdpa


class _Step(nn.Module):
    """Logits and the new state. State that attends to the encoder is returned only by the step that computes it."""

    def __init__(self, model: transformers.PreTrainedModel, inputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs = model, inputs

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        given = dict(zip(self.inputs, tensors))
        own, cross = (self._cache(given, side) for side in ("decoder", "encoder"))
        has_cross = bool(cross.layers)
        if self.model.config.is_encoder_decoder:
            logits = self.model(
                decoder_input_ids=given["input_ids"],
                encoder_outputs=(given["encoder_hidden_states"],),
                attention_mask=given.get("encoder_attention_mask"),
                past_key_values=transformers.EncoderDecoderCache(own, cross),
                use_cache=True,
            ).logits
        else:
            logits = self.model(**given, past_key_values=own, use_cache=True).logits
        results = {"logits": logits}
        for side, cache in {"decoder": own}.items() if has_cross else {"decoder": own, "encoder": cross}.items():
            for index, layer in enumerate(cache.layers):
                results |= {f"present.{index}.{side}.key": layer.keys, f"present.{index}.{side}.value": layer.values}
        return results

    @staticmethod
    def _cache(given: dict[str, torch.Tensor], side: str) -> transformers.DynamicCache:
        """Takes one side's state out of `given`."""
        cache = transformers.DynamicCache()
        for index, name in enumerate([name for name in given if name.endswith(f".{side}.key")]):
            keys, values = given.pop(name), given.pop(name.removesuffix("key") + "value")
            cache.update(keys[:, :, :0], values[:, :, :0], index)
            # As they are: `update` would put a copy of the whole state into the graph.
            cache.layers[index].keys, cache.layers[index].values = keys, values
        return cache


def _export_step(target: Path, exporter: str, model: transformers.PreTrainedModel, feed: feeds.Feed) -> None:
    step = _Step(model, list(feed)).eval()
    with torch.no_grad():
        outputs = list(step(*map(torch.from_numpy, feed.values())))
    axes = {
        name: {0: "batch"} | _OPEN_AXES.get(name, {2: "past" if ".decoder." in name else "source"}) for name in feed
    }
    export_module(target, exporter, step, feed, outputs, axes)


def gpt2(target: Path, exporter: str) -> None:
    """One file for every step: the first has a past of length zero."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    feed = feeds.gpt2_step(np.random.default_rng(0), 2, length=3, past=5)
    feed["attention_mask"][0, 0] = 0  # a trace of rows without padding may leave the mask out of the graph
    _export_step(target, exporter, model, feed)


def t5_encoder(target: Path, exporter: str) -> None:
    model = transformers.T5EncoderModel.from_pretrained(
        "google-t5/t5-small", attn_implementation=_T5_ATTENTION[exporter]
    )
    export(target, exporter, model, feeds.text(np.random.default_rng(0), 3, ragged=True), ["last_hidden_state"], axes=2)


def t5_decoder(target: Path, exporter: str, past: int) -> None:
    model = transformers.T5ForConditionalGeneration.from_pretrained(
        "google-t5/t5-small", attn_implementation=_T5_ATTENTION[exporter]
    )
    feed = feeds.t5_step(np.random.default_rng(0), 2, length=3, past=past, source=7)
    feed["encoder_attention_mask"][0, -1] = 0
    _export_step(target, exporter, model, feed)


def whisper_decoder(target: Path, exporter: str, past: int) -> None:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    _export_step(target, exporter, model, feeds.whisper_step(np.random.default_rng(0), 2, length=3, past=past))
