"""Which execution providers a model gets."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from trunkline.errors import Fail
from trunkline.session.providers import start
from trunkline_server.repository.config import ModelConfig

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@cache
def why_no_gpu() -> str:
    try:
        start([CUDA], None)
    except Fail as error:
        return str(error)
    return ""


def provider_requests(
    config: ModelConfig, default: Sequence[str], notes: list[str]
) -> list[tuple[str, dict[str, Any]]]:
    """A provider that is named and cannot start fails the load."""
    names = config.providers or default or [CPU]
    notes.extend(f"provider_options for {name} have no effect" for name in config.provider_options if name not in names)
    own = {CUDA: {"device_id": config.gpu}}
    return [(name, {**own.get(name, {}), **config.provider_options.get(name, {})}) for name in names]
