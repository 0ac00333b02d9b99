"""Finds providers by name, starts them, and tells where each node runs."""

import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeAlias

from trunkline.errors import Fail, InvalidArgument, TrunklineError
from trunkline.providers import Provider, Step

ProviderRequest: TypeAlias = str | tuple[str, Mapping[str, Any]]

ENTRY_POINT_GROUP = "trunkline.providers"
_CPU = "CPUExecutionProvider"
_BUILT_IN = {
    "CUDAExecutionProvider": "trunkline.providers.cuda:CudaProvider",
    "OpenVINOExecutionProvider": "trunkline.providers.openvino:OpenVinoProvider",
    _CPU: "trunkline.providers.cpu:CpuProvider",
}


class Placement(NamedTuple):
    node: str
    """The name of the model's node that this operator came from."""
    operator: str
    provider: str


def get_all_providers() -> list[str]:
    return list(_locations())


def get_available_providers() -> list[str]:
    """Those whose packages are installed. Whether the hardware is there only shows when one starts."""
    return [name for name in _locations() if _is_installed(name)]


def start(requests: Sequence[ProviderRequest] | None, options: Sequence[Mapping[str, Any]] | None) -> list[Provider]:
    """The providers asked for, with the CPU last if it is not among them."""
    named = [(request, {}) if isinstance(request, str) else request for request in requests or ()]
    if options is not None and len(options) != len(named):
        raise InvalidArgument("provider_options must have one entry for each provider")
    wanted = {name: {**own, **(options[position] if options else {})} for position, (name, own) in enumerate(named)}
    wanted.setdefault(_CPU, {})
    return [_start(name, {key: str(value) for key, value in own.items()}) for name, own in wanted.items()]


def placements(steps: Iterable[Step]) -> list[Placement]:
    return [Placement(node.name, node.kind, step.provider) for step in steps for node in step.nodes]


def _start(name: str, options: Mapping[str, str]) -> Provider:
    if name not in _BUILT_IN and name not in _locations():
        raise InvalidArgument(f"unknown provider {name!r}; these are available: {get_available_providers()}")
    try:
        return _installed(name)(options)
    except InvalidArgument:
        raise
    except Exception as error:  # a plug-in or a driver may raise anything
        reason = error if isinstance(error, TrunklineError) else f"{type(error).__name__}: {error}"
        raise Fail(f"{name} cannot start: {reason}") from error


def _installed(name: str) -> type[Provider]:
    kind: type[Provider] = pkgutil.resolve_name(_BUILT_IN.get(name) or _locations()[name])
    if missing := [module for module in kind.requires if find_spec(module) is None]:
        advice = f" (pip install '.[{kind.extra}]')" if kind.extra else ""
        raise Fail(f"the package {missing[0]} is not installed{advice}")
    return kind


def _is_installed(name: str) -> bool:
    try:
        return bool(_installed(name))
    except Exception:  # a broken plug-in must not hide the others; asking for it gives the reason
        return False


def _locations() -> dict[str, str]:
    return {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINT_GROUP)} | _BUILT_IN
