"""The server's settings from flags, the environment and a file, in that order of precedence."""

import inspect
import json
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from trunkline_server.settings import ServerSettings, explain

FIELDS = ServerSettings.model_fields


class SettingsError(ValueError):
    """The settings cannot be used; the text says which one and why."""


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def default_text(field: FieldInfo) -> str:
    """The default as one would type it; empty where there is none to show."""
    default = field.default
    if isinstance(default, ByteSize):
        return default.human_readable().replace(".0", "")
    if isinstance(default, bool):
        return str(default).lower()
    return f"{default:g}" if isinstance(default, float) else str(default) if isinstance(default, int | str) else ""


def flag_parameters() -> list[inspect.Parameter]:
    """One option for each setting. None stands for "not given", and pydantic alone judges the values."""
    return [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_option(name, field))
        for name, field in FIELDS.items()
    ]


def _option(name: str, field: FieldInfo) -> Any:
    shown: dict[str, Any] = {"help": field.description, "show_default": default_text(field) or False}
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(f"{flag_of(name)}/{flag_of('no_' + name)}", **shown)]
    origin = get_origin(field.annotation)
    metavar = "|".join(get_args(field.annotation)) if origin is Literal else "VALUE"
    kind = list[str] if origin is list else str
    return Annotated[kind | None, typer.Option(flag_of(name), metavar=metavar, **shown)]


def read_settings(flags: dict[str, Any], file: Path | None = None) -> ServerSettings:
    variables = {name: _variable(name) for name in FIELDS}
    given = (pair for layer in (variables, flags) for pair in layer.items() if pair[1] not in (None, []))
    try:
        return ServerSettings.model_validate(_from_file(file) | {name: _parse(name, value) for name, value in given})
    except ValidationError as error:
        raise SettingsError(explain(error)) from None


def _variable(name: str) -> str | None:
    value = os.environ.get(f"TRUNKLINE_{name.upper()}", "")
    # Kubernetes sets TRUNKLINE_GRPC_PORT=tcp://... in every pod beside a Service that is called trunkline-grpc.
    return None if not value or (name.endswith("_port") and value.startswith("tcp://")) else value


def _parse(name: str, value: Any) -> Any:
    """Lists and tables arrive as text: JSON, or for a list also its items between commas."""
    origin = get_origin(FIELDS[name].annotation)
    if not isinstance(value, str) or origin not in (list, dict):
        return value
    if origin is list and not value.lstrip().startswith("["):
        return [item.strip() for item in value.split(",") if item.strip()]
    try:
        return json.loads(value)
    except ValueError as error:
        raise SettingsError(f"{name}: not valid JSON: {error}") from None


def _from_file(file: Path | None) -> dict[str, Any]:
    if file is None:
        return {}
    try:
        table = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from None
    values = {key.replace("-", "_"): value for key, value in table.items()}
    return {name: [value] if isinstance(value, str) and _is_list(name) else value for name, value in values.items()}


def _is_list(name: str) -> bool:
    return name in FIELDS and get_origin(FIELDS[name].annotation) is list
