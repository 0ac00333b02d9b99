"""The benchmark models: each is built or downloaded once into a cache, and has a maker of seeded inputs.

    from benchmarks import models
    session = rt.InferenceSession(models.path("minilm"))
    session.run(None, models.feed("minilm", batch=8, length=128))

`python -m benchmarks.models [PATTERN ...]` builds the models whose names match; with no pattern it lists them.
"""

import argparse
import fnmatch
import functools
import itertools
import os
import pkgutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import feeds

CACHE = Path(os.environ.get("TRUNKLINE_BENCH_CACHE", "~/.cache/trunkline-bench")).expanduser()
EXPORTERS = ("dynamo", "script")
FAMILY_SIZE = 8


@dataclass(frozen=True)
class Model:
    # Named as "module:function" within benchmarks.builders, so that using a cached model never imports PyTorch.
    builder: str
    make_feed: Callable[..., feeds.Feed]
    arguments: dict[str, Any] = field(default_factory=dict)


MODELS: dict[str, Model] = {}


def _add(name: str, builder: str, make_feed: Callable[..., feeds.Feed], **arguments: Any) -> None:
    MODELS[name] = Model(builder, make_feed, arguments)


def _add_exports(name: str, function: str, make_feed: Callable[..., feeds.Feed], **arguments: Any) -> None:
    for exporter in EXPORTERS:
        builder = function if ":" in function else f"pytorch:{function}"
        _add(f"{name}-{exporter}", builder, make_feed, exporter=exporter, **arguments)


_bert_text = functools.partial(feeds.text, token_types=True)
_tiny_text = functools.partial(feeds.text, vocabulary=200, length=16)
_TINY_FEEDS = {
    "bert": functools.partial(_tiny_text, token_types=True),
    "distilbert": _tiny_text,
    "roberta": _tiny_text,
    "albert": _tiny_text,
    "gpt2": _tiny_text,
    "vit": functools.partial(feeds.images, side=32),
}

for _name, _file in {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}.items():
    _add(_name, "derived:download", _bert_text, repository="Xenova/all-MiniLM-L6-v2", filename=_file)

for _name in ("forest", "logreg", "mlp"):
    _add(_name, "classical:scikit_learn", feeds.rows, kind=_name)
_add("lightgbm", "classical:lightgbm", feeds.rows)

for (_name, _feed), _attention in itertools.product(_TINY_FEEDS.items(), ("eager", "sdpa")):
    _add_exports(f"tiny-{_name}-{_attention}", "tiny", _feed, architecture=_name, attention=_attention)
for _name in ("flaubert", "openai-gpt"):
    _add_exports(f"tiny-{_name}-eager", "tiny", _tiny_text, architecture=_name, attention="eager")
for _length in (512, 2048):
    _add(
        f"longformer{_length}", "pytorch:tiny_longformer", functools.partial(_tiny_text, length=_length), length=_length
    )

_add_exports(
    "distilbert", "text_classifier", feeds.text, repository="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
)
for _index in range(FAMILY_SIZE):
    _add_exports(f"family{_index}", "family_member", _bert_text, index=_index)

_add_exports("resnet50", "image_classifier", feeds.images, repository="microsoft/resnet-50")
_add_exports("vit", "image_classifier", feeds.images, repository="google/vit-base-patch16-224")
_add_exports("mobilenetv2", "seeded_image_classifier", feeds.images, architecture="mobilenet_v2", tf_padding=False)
_add_exports(
    "resnet18",
    "seeded_image_classifier",
    feeds.images,
    architecture="resnet",
    layer_type="basic",
    depths=[2, 2, 2, 2],
    hidden_sizes=[64, 128, 256, 512],
)
for _name, _form in {"resnet50-qdq": "QDQ", "resnet50-qoperator": "QOperator"}.items():
    _add(_name, "derived:quantise_statically", feeds.images, source="resnet50-script", form=_form)

_add_exports("whisper-encoder", "whisper_encoder", feeds.spectrograms)
_add_exports("wav2vec2", "wav2vec2", feeds.waveforms)
_add_exports("detr", "detr", feeds.scenes)
_add(
    "piper",
    "derived:download",
    feeds.phonemes,
    repository="rhasspy/piper-voices",
    filename="en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
)

_add_exports("gpt2", "decoders:gpt2", feeds.gpt2_step)
_add_exports("t5-encoder", "decoders:t5_encoder", feeds.text)
for _name, _step in {"t5": feeds.t5_step, "whisper": feeds.whisper_step}.items():
    _add_exports(f"{_name}-first", f"decoders:{_name}_decoder", _step, past=0)
    _add_exports(f"{_name}-next", f"decoders:{_name}_decoder", functools.partial(_step, past=32), past=5)

for _name in ("lstm", "gru"):
    _add_exports(_name, "recurrent", feeds.sequences, cell=_name.upper())
    _add(f"{_name}-int8", "derived:quantise_dynamically", feeds.sequences, source=f"{_name}-script")


def _add_variant(suffix: str, function: str, source: str, **arguments: Any) -> None:
    _add(f"{source}-{suffix}", f"derived:{function}", MODELS[source].make_feed, source=source, **arguments)


def exports(*names: str) -> list[str]:
    return [f"{name}-{exporter}" for name in names for exporter in EXPORTERS]


# By the rules that ONNX Runtime's transformer optimiser applies to them.
_TRANSFORMERS = {
    "bert": exports("family0", "distilbert", "wav2vec2", "detr"),
    "gpt2": exports("gpt2"),
    "t5": exports("t5-encoder", "t5-first", "t5-next"),
    "vit": exports("vit"),
    "bart": exports("whisper-encoder", "whisper-first", "whisper-next"),
}
PRETRAINED = [*itertools.chain(*_TRANSFORMERS.values()), "piper"]
"""Real weights in each kind of architecture. Each has variants, named by a suffix, from ONNX Runtime's tools."""

for _architecture, _names in _TRANSFORMERS.items():
    for _name in _names:
        _add_variant("fused", "fuse_transformer", _name, architecture=_architecture)
for _name in PRETRAINED:
    _add_variant("optimised", "optimise", _name)
    # Quantised durations would change the length of a voice's audio, and leave nothing to compare.
    _add_variant("int8", "quantise_dynamically", _name, sparing=("/enc_p/", "/dp/") if _name == "piper" else ())
for _name in exports("family0", "gpt2"):
    _add_variant("fp16", "halve", _name)
for _name in [*exports("family0"), "gpt2-script"]:  # the other GPT-2 has no MatMul by a stored weight
    _add_variant("int4", "quantise_blockwise", _name)
for _name in exports("family0"):
    _add_variant("qdq", "quantise_statically", _name, form="QDQ")


def path(name: str) -> Path:
    """The model's file, built first if the cache lacks it."""
    model, target = MODELS[name], CACHE / f"{name}.onnx"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        build = pkgutil.resolve_name(f"benchmarks.builders.{model.builder}")
        # An interrupted build must not leave a file that looks finished.
        with tempfile.TemporaryDirectory(dir=CACHE, prefix=".") as scratch:
            draft = Path(scratch, target.name)
            build(draft, **model.arguments)
            draft.replace(target)
    return target


def feed(name: str, batch: int = 1, *, seed: int = 0, **options: Any) -> feeds.Feed:
    """Inputs for the model. Text models take `length=` or `ragged=True`; see benchmarks.feeds for the others."""
    return MODELS[name].make_feed(np.random.default_rng(seed), batch, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build benchmark models into the cache, or list them.")
    parser.add_argument("patterns", nargs="*", help="names, with shell wildcards")
    patterns = parser.parse_args().patterns
    if not patterns:
        print(*MODELS, sep="\n")
    for pattern in patterns:
        names = fnmatch.filter(MODELS, pattern)
        if not names:
            parser.error(f"no model matches {pattern!r}")
        for name in names:
            print(path(name), flush=True)


if __name__ == "__main__":
    main()
