"""Builds one version of a model, from its files or its members, up to the point where it can take traffic."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import trunkline as rt
from trunkline_server.repository import adapters, ensemble, signature
from trunkline_server.repository.config import ModelConfig
from trunkline_server.repository.discovery import ModelSource
from trunkline_server.repository.errors import LoadError
from trunkline_server.repository.files import Files, unchanged
from trunkline_server.repository.graph_file import find_graph, open_graph
from trunkline_server.repository.model import Graph, ServedModel
from trunkline_server.repository.providers import provider_requests
from trunkline_server.repository.text import TextAssets, TextInput, TextUnavailable, read_text_assets
from trunkline_server.repository.warmup import warm_up
from trunkline_server.request import TensorSpec
from trunkline_server.scheduler import Scheduler


@dataclass
class Recipe:
    """Everything that a version is made from. While it holds, the version needs no reload."""

    source: ModelSource
    version: int
    config: ModelConfig
    members: tuple[ServedModel, ...]
    notes: list[str]
    files: Files = field(init=False)

    def __post_init__(self) -> None:
        self.files = Files(self.source.root, self.source.folder)

    def holds_for(self, other: "Recipe") -> bool:
        folders = self.source.versions.get(self.version), other.source.versions.get(other.version)
        same = folders[0] == folders[1] and self.members == other.members and self._settings() == other._settings()
        return same and unchanged(self.files.seen)

    def _settings(self) -> dict[str, Any]:
        return self.config.model_dump(exclude={"versions", "latest_versions"})


def load_version(recipe: Recipe, scheduler: Scheduler, default_providers: Sequence[str]) -> ServedModel:
    started = time.perf_counter()
    source, config, files, notes = recipe.source, recipe.config, recipe.files, recipe.notes
    if recipe.version not in source.versions:
        raise LoadError(f"the version policy asks for version {recipe.version}, which has no folder")
    providers = provider_requests(config, default_providers, notes)
    graph, text = _build(recipe, _options(config, scheduler.threads), providers)

    inputs = signature.configure_inputs(graph.inputs, config, notes)
    outputs = signature.configure_outputs(graph.outputs, config, source.folder, files, notes)
    session = adapters.with_reshapes(
        graph.session, inputs, outputs, config, _options(config, scheduler.threads), providers
    )
    for name in {text_input.name for text_input in graph.text_inputs}:
        inputs[name] = replace(inputs[name], shape=inputs[name].shape or (-1,))
    graph = Graph(session, inputs, outputs, graph.text_inputs)
    warm_up(graph, config.warmup, source.folder, files)
    if not unchanged(files.seen):
        raise LoadError("its files changed while they were being read")

    model = ServedModel(source.name, str(recipe.version), config, graph, scheduler, text, tuple(notes))
    model.stats.load_seconds = time.perf_counter() - started
    return model


def _build(recipe: Recipe, options: Any, providers: list) -> tuple[Graph, TextAssets | None]:
    source, config, files = recipe.source, recipe.config, recipe.files
    if config.steps:
        return ensemble.compose(config, recipe.members, options, providers), None
    if config.operator:
        return _described(adapters.single_operator(config.operator, config, options, providers), {}, recipe), None

    if config.file.endswith(".json"):
        return _tokenizer_graph(recipe, options), None

    path = find_graph(source, recipe.version, config, files)
    opened = open_graph(path, source.folder, config, files, options, providers)
    graph = _described(opened.session, opened.labels, recipe)
    if "input_ids" not in graph.inputs:
        return graph, None
    try:
        return graph, read_text_assets([path.parent, *_text_folders(recipe)], config.text, files)
    except TextUnavailable as error:
        recipe.notes.append(f"it takes only tensors: {error}")
        return graph, None


def _text_folders(recipe: Recipe) -> list[Path]:
    source = recipe.source
    above = [source.root] if source.file else []
    return [source.versions[recipe.version], source.folder, *above]


def _described(session: Any, labels: dict[str, tuple[str, ...]], recipe: Recipe) -> Graph:
    inputs = signature.graph_inputs(session, recipe.config)
    return Graph(session, inputs, signature.graph_outputs(session, labels, recipe.notes))


def _tokenizer_graph(recipe: Recipe, options: Any) -> Graph:
    """The graph only passes the tokens on, which lets an ensemble compose it like any other."""
    config = recipe.config
    text = read_text_assets(_text_folders(recipe), config.text, recipe.files, config.file)
    if text is None:
        raise LoadError(f"{config.file!r} is missing")
    text_input = TextInput(next(iter(config.inputs), "text"), text, config.text.truncate)
    session = adapters.pass_through({name: token_field for token_field, name in text_input.feeds.items()}, options)
    inputs = {text_input.name: TensorSpec(text_input.name, "BYTES", None)}
    return Graph(session, inputs, signature.graph_outputs(session, {}, []), (text_input,))


def _options(config: ModelConfig, threads: int) -> Any:
    options = rt.SessionOptions()
    options.intra_op_num_threads = min(config.threads or threads, threads)
    packing = {} if config.packing else {"trunkline.pack_tokens": "0"}
    for key, value in (config.session_config | packing).items():
        options.add_session_config_entry(key, value)
    return options
