"""The work that the engine benchmark times, with the speed each case should reach against the faster peer."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks import feeds, models


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    target: float
    floor: float | None = None  # below this, a release is held back
    original: str | None = None  # the float model that a quantised one is judged against
    options: dict[str, Any] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()  # inputs that the exporter removed, since the graph does not read them

    @property
    def name(self) -> str:
        sizes = [str(key if value is True else value) for key, value in self.options.items()]
        return f"{self.model}/{'x'.join([str(self.batch), *sizes])}"

    def feed(self, seed: int = 0) -> feeds.Feed:
        feed = models.feed(self.model, self.batch, seed=seed, **self.options)
        return {name: array for name, array in feed.items() if name not in self.dropped}


def _exports(model: str, batch: int, **fields: Any) -> list[Case]:
    return [Case(f"{model}-{exporter}", batch, **fields) for exporter in models.EXPORTERS]


CASES = [
    Case("minilm", 1, target=1.5, options={"length": 16}),
    Case("minilm", 1, target=1.2, floor=0.9, options={"length": 128}),
    Case("minilm", 8, target=1.15, options={"length": 128}),
    Case("minilm-int8", 1, target=1.5, original="minilm", options={"length": 128}),
    *_exports("distilbert", 1, target=1.35, options={"length": 128}),
    *_exports("distilbert", 32, target=2.5, options={"ragged": True}),
    *_exports("resnet50", 1, target=1.2, floor=0.75),
    *_exports("resnet18", 1, target=1.5),
    Case("resnet50-qdq", 1, target=1.2, original="resnet50-script"),
    Case("resnet50-qoperator", 1, target=1.2, original="resnet50-script"),
    *_exports("vit", 1, target=1.2),
    *_exports("mobilenetv2", 1, target=1.2),
    *_exports("whisper-encoder", 1, target=1.2),
    *_exports("wav2vec2", 1, target=1.2),
    *_exports("detr", 1, target=1),
    *_exports("gpt2", 1, target=1, options={"length": 32}),
    *_exports("gpt2", 1, target=1, options={"length": 1, "past": 200}),
    *_exports("t5-encoder", 1, target=1, options={"length": 64}),
    *_exports("t5-first", 1, target=1),
    *_exports("t5-next", 1, target=1),
    *_exports("whisper-first", 1, target=1, options={"length": 4}),
    Case("whisper-next-dynamo", 1, target=1),
    Case("whisper-next-script", 1, target=1, dropped=("encoder_hidden_states",)),
    Case("piper", 1, target=1, options={"length": 32}),
    *_exports("lstm", 1, target=1.5, options={"length": 128}),
    *_exports("gru", 1, target=1.5, options={"length": 128}),
    Case("lstm-int8", 1, target=1.5, original="lstm-script", options={"length": 128}),
    Case("gru-int8", 1, target=1.5, original="gru-script", options={"length": 128}),
    Case("forest", 10_000, target=10, floor=3),
    Case("lightgbm", 10_000, target=5),
    Case("logreg", 10_000, target=3),
    Case("mlp", 10_000, target=2),
    Case("forest", 1, target=1),
    Case("logreg", 1, target=1),
]
