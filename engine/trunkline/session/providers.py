"""Finds providers by name."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from trunkline.errors import InvalidArgument
from trunkline.providers import Provider
from trunkline.providers.cpu import CpuProvider

ProviderRequest: TypeAlias = str | tuple[str, Mapping[str, Any]]

_PROVIDERS: dict[str, type[Provider]] = {CpuProvider.name: CpuProvider}


def get_available_providers() -> list[str]:
    return list(_PROVIDERS)


def get_all_providers() -> list[str]:
    return list(_PROVIDERS)


def start(requests: Sequence[ProviderRequest] | None, options: Sequence[Mapping[str, Any]] | None) -> list[Provider]:
    """The providers asked for, with the CPU last if it is not among them."""
    named = [(request, {}) if isinstance(request, str) else request for request in requests or ()]
    if options is not None and len(options) != len(named):
        raise InvalidArgument("provider_options must have one entry for each provider")
    wanted = {name: {**own, **(options[position] if options else {})} for position, (name, own) in enumerate(named)}
    wanted.setdefault(CpuProvider.name, {})
    if unknown := [name for name in wanted if name not in _PROVIDERS]:
        raise InvalidArgument(f"unknown provider {unknown[0]!r}; these are available: {get_available_providers()}")
    return [_PROVIDERS[name]({key: str(value) for key, value in own.items()}) for name, own in wanted.items()]
