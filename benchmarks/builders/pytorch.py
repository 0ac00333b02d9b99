"""PyTorch models, written by either exporter: "dynamo" (torch.export) or "script" (TorchScript tracing)."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

from benchmarks import feeds

TINY_VOCABULARY = 200
_TINY_ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
_TINY_CONFIGS: dict[str, dict[str, Any]] = {
    "bert": _TINY_ENCODER | {"vocab_size": TINY_VOCABULARY},
    "roberta": _TINY_ENCODER | {"vocab_size": TINY_VOCABULARY},
    "distilbert": {"vocab_size": TINY_VOCABULARY, "dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 96},
    "gpt2": {"vocab_size": TINY_VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4, "use_cache": False},
    "albert": _TINY_ENCODER | {"vocab_size": TINY_VOCABULARY, "embedding_size": 32},
    "flaubert": {"vocab_size": TINY_VOCABULARY, "emb_dim": 64, "n_layers": 2, "n_heads": 4},
    "openai-gpt": {"vocab_size": TINY_VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4},
    "vit": _TINY_ENCODER | {"image_size": 32, "patch_size": 8},
}


class ByName(nn.Module):
    """Calls a transformers model with keyword inputs and keeps the named outputs, as export tools do."""

    def __init__(self, model: nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors)))
        return tuple(result[name] for name in self.outputs)


class _Recurrent(nn.Module):
    def __init__(self, cell: str) -> None:
        super().__init__()
        self.layers = getattr(nn, cell)(128, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.head(self.layers(x)[0])}


def export(target: Path, exporter: str, model: nn.Module, feed: feeds.Feed, outputs: list[str], axes: int) -> None:
    """Export with the first `axes` axes of every input (batch, then sequence) left open."""
    open_axes = {name: dict(enumerate(["batch", "sequence"][:axes])) for name in feed}
    export_module(target, exporter, ByName(model, list(feed), outputs), feed, outputs, open_axes)


def export_module(
    target: Path,
    exporter: str,
    module: nn.Module,
    feed: feeds.Feed,
    outputs: list[str],
    axes: dict[str, dict[int, str]],
) -> None:
    """`module` takes the feed's tensors in order; `axes` names each input's open axes."""
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(axes[name] for name in feed),), "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": axes | {name: {0: "batch"} for name in outputs}, "opset_version": 17}
    torch.onnx.export(
        module.eval(),
        tuple(torch.from_numpy(array) for array in feed.values()),
        target,
        input_names=list(feed),
        output_names=outputs,
        dynamo=exporter == "dynamo",
        **options,
    )


def _example_text(**options: Any) -> feeds.Feed:
    # A trace of rows without padding may leave the mask out of the graph.
    return feeds.text(np.random.default_rng(0), 3, ragged=True, **options)


def _example_images(side: int = 224) -> feeds.Feed:
    return feeds.images(np.random.default_rng(0), 2, side=side)


def text_classifier(target: Path, exporter: str, repository: str) -> None:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repository)
    export(target, exporter, model, _example_text(), ["logits"], axes=2)


def family_member(target: Path, exporter: str, index: int) -> None:
    """One shared encoder under a seeded head of `index + 2` classes."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    torch.manual_seed(index)
    model.classifier = nn.Linear(model.config.hidden_size, index + 2)
    export(target, exporter, model, _example_text(token_types=True), ["logits"], axes=2)


def image_classifier(target: Path, exporter: str, repository: str) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    export(target, exporter, model, _example_images(), ["logits"], axes=1)


def seeded_image_model(architecture: str, **settings: Any) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, num_labels=1000, **settings)
    model = transformers.AutoModelForImageClassification.from_config(config)
    # Without batch statistics, the activations of an untrained network fade to denormals.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model


def seeded_image_classifier(target: Path, exporter: str, architecture: str, **settings: Any) -> None:
    export(target, exporter, seeded_image_model(architecture, **settings), _example_images(), ["logits"], axes=1)


def whisper_encoder(target: Path, exporter: str) -> None:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(target, exporter, model, feeds.spectrograms(np.random.default_rng(0), 2), ["last_hidden_state"], axes=1)


def wav2vec2(target: Path, exporter: str) -> None:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    export(target, exporter, model, feeds.waveforms(np.random.default_rng(0), 2, length=16_000), ["logits"], axes=2)


def _without_timm_names(key: str) -> str:
    key = re.sub(r"layer(\d)\.(\d+)", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.{found[2]}", key)
    for position, (old, new) in enumerate({"conv": "convolution", "bn": "normalization"}.items()):
        key = key.replace(f"model.{old}1", f"model.embedder.embedder.{new}")
        key = key.replace(f"downsample.{position}", f"shortcut.{new}")
        for index in range(3):
            key = key.replace(f".{old}{index + 1}.", f".layer.{index}.{new}.")
    return key


def detr(target: Path, exporter: str) -> None:
    """The checkpoint's backbone goes into transformers' own ResNet, since timm's would bring in torchvision."""
    state = safetensors.torch.load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    config = transformers.DetrConfig(num_labels=91, backbone_config=transformers.ResNetConfig(out_indices=[1, 2, 3, 4]))
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None,
        config=config,
        state_dict={_without_timm_names(key): state[key] for key in state},
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise ValueError(f"the checkpoint lacks {report['missing_keys']}")
    feed, outputs = feeds.scenes(np.random.default_rng(0), 2, height=160, width=224), ["logits", "pred_boxes"]
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    export_module(target, exporter, ByName(model, list(feed), outputs), feed, outputs, axes)


def recurrent(target: Path, exporter: str, cell: str) -> None:
    torch.manual_seed(0)
    feed = feeds.sequences(np.random.default_rng(0), 2, length=8)  # torch.export traces every step
    export(target, exporter, _Recurrent(cell), feed, ["logits"], axes=2)


def tiny_longformer(target: Path, length: int) -> None:
    """Of one shape: neither exporter can follow its chunking for an open length."""
    torch.manual_seed(0)
    sizes = {"vocab_size": TINY_VOCABULARY, "attention_window": 16, "max_position_embeddings": length + 2}
    model = transformers.LongformerModel(transformers.LongformerConfig(**_TINY_ENCODER, **sizes))
    feed = feeds.text(np.random.default_rng(0), 1, length=length, vocabulary=TINY_VOCABULARY)
    export(target, "script", model, feed, ["last_hidden_state"], axes=0)


def tiny(target: Path, exporter: str, architecture: str, attention: str) -> None:
    """Two seeded layers of a real architecture: the exporters' spelling without the size."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **_TINY_CONFIGS[architecture])
    classifies = architecture == "distilbert"
    factory = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    model = factory.from_config(config, attn_implementation=attention)
    # Fresh biases are all zero and fresh norm scales all one: exporters would merge or drop them.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    outputs = ["logits"] if classifies else ["last_hidden_state"]
    if architecture == "vit":
        export(target, exporter, model, _example_images(config.image_size), outputs, axes=1)
    else:
        feed = _example_text(vocabulary=TINY_VOCABULARY, token_types=architecture == "bert")
        export(target, exporter, model, feed, outputs, axes=2)
