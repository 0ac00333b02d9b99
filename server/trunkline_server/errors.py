"""Errors that reach callers. Their text is sent as it is, so it must hold no paths or tracebacks."""

import logging
import os

from trunkline import errors as engine_errors

logger = logging.getLogger("trunkline")


class ServerError(Exception):
    """A failure with its status in both protocols and its `reason` label in the failure metric."""

    http_status = 500
    grpc_status = "INTERNAL"  # a member of grpc.StatusCode, by name, so that lower layers need no grpc
    reason = "BACKEND"


class InvalidRequest(ServerError):
    http_status, grpc_status, reason = 400, "INVALID_ARGUMENT", "OTHER"


class Cancelled(ServerError):
    http_status, grpc_status, reason = 400, "CANCELLED", "CANCELED"


class Unauthenticated(ServerError):
    http_status, grpc_status, reason = 401, "UNAUTHENTICATED", "OTHER"


class Forbidden(ServerError):
    http_status, grpc_status, reason = 403, "PERMISSION_DENIED", "OTHER"


class NotFound(ServerError):
    http_status, grpc_status, reason = 404, "NOT_FOUND", "OTHER"


class TooLarge(ServerError):
    """The request is past a stated limit; sending it again cannot help."""

    http_status, grpc_status, reason = 413, "RESOURCE_EXHAUSTED", "OTHER"


class Unsupported(ServerError):
    http_status, grpc_status, reason = 501, "UNIMPLEMENTED", "OTHER"


class Unavailable(ServerError):
    """The model or the server cannot take the request now: not loaded, shutting down, model control off."""

    http_status, grpc_status, reason = 503, "UNAVAILABLE", "OTHER"


class Overloaded(Unavailable):
    """The scheduler shed the request; `retry_after` is its estimate, in seconds, of when there will be room."""

    reason = "REJECTED"

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class DeadlineExceeded(Unavailable):
    """The request's timeout expired. Triton reports that as unavailable, and its clients expect so."""

    reason = "REJECTED"


_FROM_ENGINE: tuple[tuple[type[Exception], type[ServerError]], ...] = (
    (engine_errors.InvalidArgument, InvalidRequest),
    (engine_errors.ResourceExhausted, TooLarge),
    (engine_errors.Terminated, Cancelled),
    (engine_errors.NotImplemented, Unsupported),
    (engine_errors.TrunklineError, ServerError),
)


def new_request_id() -> str:
    return os.urandom(8).hex()


def as_server_error(error: BaseException, request_id: str = "") -> ServerError:
    """Return what a caller may be told of `error`. An unexpected one is logged in full and told in outline."""
    if isinstance(error, ServerError):
        return error
    if isinstance(error, MemoryError) or isinstance(error.__context__, MemoryError):  # unlike a limit, this may pass
        return Unavailable("the server has too little free memory for this request")
    for engine_kind, kind in _FROM_ENGINE:
        if isinstance(error, engine_kind):
            return kind(str(error))
    request_id = request_id or new_request_id()
    logger.error("unexpected error while answering a request", exc_info=error, extra={"request_id": request_id})
    return ServerError(f"internal error ({type(error).__name__}); the server's log has the details under {request_id}")
