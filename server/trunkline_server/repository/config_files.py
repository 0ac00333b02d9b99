"""Finds a model's configuration file, in whichever dialect it has."""

import tomllib
from pathlib import Path

from trunkline_server.repository import triton_config
from trunkline_server.repository.config import ModelConfig, validate_config
from trunkline_server.repository.discovery import MLSERVER_CONFIG, MODEL_TOML, TRITON_CONFIG, ModelSource
from trunkline_server.repository.errors import LoadError
from trunkline_server.repository.files import Files, read_json, read_text, stays_below


def read_config(source: ModelSource, files: Files, override: str | None = None) -> tuple[ModelConfig, list[str]]:
    """The settings, and notes on what in them has no effect. `override` is Triton's JSON from a load request."""
    if source.problem:
        raise LoadError(source.problem)
    if override:
        return _from_request(override, source)
    if source.file:
        toml = files.find(f"{source.file.stem}.toml", [source.folder])
        return (_from_toml(toml) if toml else ModelConfig()), _empty(toml)

    if pbtxt := files.find(TRITON_CONFIG, [source.folder]):
        config, notes = triton_config.from_pbtxt(read_text(pbtxt), source.name)
    elif json := files.find(MLSERVER_CONFIG, [source.folder]):
        config, notes = _from_mlserver(json)
    else:
        config, notes = ModelConfig(), []
    toml = files.find(MODEL_TOML, [source.folder])
    return (_from_toml(toml, config) if toml else config), [*notes, *_empty(pbtxt, toml)]


def _empty(*paths: Path | None) -> list[str]:
    """An empty file is valid, but it is also what a failed copy leaves."""
    return [f"{path.name} is empty, so it sets nothing" for path in paths if path and not path.stat().st_size]


def _from_request(text: str, source: ModelSource) -> tuple[ModelConfig, list[str]]:
    """Labels are shown to clients, so a client may name only a file that is the model's own."""
    config, notes = triton_config.from_json(text, source.name)
    for name in (output.labels_file for output in config.outputs.values() if output.labels_file):
        if source.file or not stays_below(name):
            raise LoadError(f"config: label_filename {name!r} is not in a folder of the model's own")
    return config, notes


def _from_toml(path: Path, base: ModelConfig | None = None) -> ModelConfig:
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise LoadError(f"{path.name}: {error}") from None
    return validate_config(_overlay(base.model_dump() if base else {}, values), path.name)


def _overlay(under: dict, over: dict) -> dict:
    both_tables = (key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict))
    return under | over | {key: _overlay(under[key], over[key]) for key in both_tables}


def _from_mlserver(path: Path) -> tuple[ModelConfig, list[str]]:
    settings = read_json(path)
    if not isinstance(settings, dict) or not isinstance(parameters := settings.pop("parameters", None) or {}, dict):
        raise LoadError(f"{path.name} must be an object, and so must its parameters")
    implementation = str(settings.pop("implementation", "mlserver_onnx"))
    if not implementation.startswith("mlserver_onnx"):
        # Any other runtime is Python code, which may do more than run the graph.
        raise LoadError(f"{path.name}: the '{implementation}' runtime is not supported; {triton_config.EXPORT_HINT}")
    uri = str(parameters.pop("uri", None) or "")
    unused = [*(key for key in settings if key != "name"), *(f"parameters.{key}" for key in parameters)]
    config = validate_config({"file": uri if uri.lower().endswith(".onnx") else ""}, path.name)
    return config, [f"{path.name}: {key} has no effect" for key in unused]
