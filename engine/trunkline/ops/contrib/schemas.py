"""What each contrib operator accepts. `schemas.toml` declares it, and every node is checked against it."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from trunkline.graph import Value

_ATTRIBUTE_TYPES = {"int": int, "float": float, "string": str, "ints": tuple, "floats": tuple, "strings": tuple}


class Parameter(NamedTuple):
    """Written `name:type`, with `?` after the name if it is optional and `*` if it repeats."""

    name: str
    mark: str
    type: str

    @property
    def required(self) -> bool:
        return self.mark != "?"


@dataclass(frozen=True)
class Schema:
    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]
    attributes: Mapping[str, Parameter]
    types: Mapping[str, Sequence[str]]
    version: int = 1

    def dtypes(self, parameter: Parameter) -> Sequence[str]:
        return self.types.get(parameter.type, [parameter.type])

    def check(self, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> None:
        extra = len(inputs) - len(self.inputs)
        if extra > 0 and self.inputs[-1].mark != "*":
            raise ValueError(f"it takes at most {len(self.inputs)} inputs, not {len(inputs)}")
        for parameter, value in zip([*self.inputs, *[self.inputs[-1]] * extra], [*inputs, *[None] * -extra]):
            if value is None and parameter.required:
                raise ValueError(f"input {parameter.name} is missing")
            if value and value.dtype.name not in self.dtypes(parameter):
                raise ValueError(
                    f"input {parameter.name} must be {' or '.join(self.dtypes(parameter))}, not {value.dtype}"
                )
        if unknown := attrs.keys() - self.attributes.keys():
            raise ValueError(f"it has no attribute {min(unknown)}")
        for name, attribute in self.attributes.items():
            if (name in attrs or attribute.required) and not isinstance(
                attrs.get(name), _ATTRIBUTE_TYPES[attribute.type]
            ):
                raise ValueError(f"it needs attribute {name} as {attribute.type}")


def _parameters(text: str) -> list[Parameter]:
    pairs = (word.split(":") for word in text.split())
    return [Parameter(name.rstrip("?*"), name[-1] if name[-1] in "?*" else "", type) for name, type in pairs]


def parse(text: str) -> dict[str, Schema]:
    return {
        name: Schema(
            _parameters(entry["inputs"]),
            _parameters(entry["outputs"]),
            {attribute.name: attribute for attribute in _parameters(entry.get("attributes", ""))},
            {variable: dtypes.split() for variable, dtypes in entry.get("types", {}).items()},
            entry.get("version", 1),
        )
        for name, entry in tomllib.loads(text).items()
    }


@cache
def schemas() -> dict[str, Schema]:
    return parse(files(__package__).joinpath("schemas.toml").read_text())
