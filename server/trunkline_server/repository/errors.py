"""Why a model did not load, in words that may be shown to a client."""

import logging

from trunkline.errors import TrunklineError

logger = logging.getLogger("trunkline")


class LoadError(Exception):
    """The model's files or configuration cannot be served."""


class RepositoryError(Exception):
    """A whole repository cannot be read. Its text is for the operator, and may name paths."""


def reason_for(error: Exception) -> str:
    if isinstance(error, LoadError | TrunklineError):
        return str(error)
    if isinstance(error, OSError):
        return f"cannot read the model's files: {error.strerror}"
    if isinstance(error, MemoryError):
        return "the server has too little free memory to load it"
    logger.error("unexpected error while loading a model", exc_info=error)
    return f"internal error ({type(error).__name__}); the server's log has the details"
