"""ONNX Runtime's functions about the process as a whole."""

import logging

from trunkline.errors import InvalidArgument
from trunkline.session.providers import get_available_providers

_LEVELS = dict(enumerate((logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)))


def get_device() -> str:
    return "GPU" if "CUDAExecutionProvider" in get_available_providers() else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """From 0 (verbose) to 4 (fatal). It sets the level of the standard library's logger `trunkline`."""
    if severity not in _LEVELS:
        raise InvalidArgument(f"the severity must be from 0 to 4, not {severity!r}")
    logging.getLogger("trunkline").setLevel(_LEVELS[severity])
