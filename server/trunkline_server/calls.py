"""Who is asking, and what is noted of their call, for whichever code ends up answering it."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from trunkline_server.errors import Forbidden, ServerError

Role: TypeAlias = Literal["read", "infer", "admin"]
_ROLES = get_args(Role)


@dataclass(frozen=True, slots=True)
class Caller:
    """The holder of an API key. Each role may do all that the ones before it may."""

    name: str
    role: Role
    most_urgent_priority: int = 1

    def require(self, role: Role, action: str) -> None:
        if _ROLES.index(self.role) < _ROLES.index(role):
            raise Forbidden(f"the API key '{self.name}' has the role '{self.role}', and {action} needs '{role}'")

    def check_inference(self, priority: int) -> None:
        self.require("infer", "running a model")
        if 0 < priority < (cap := self.most_urgent_priority):
            raise Forbidden(f"the API key '{self.name}' may not claim priority {priority}; its most urgent is {cap}")


ANYONE = Caller("", "admin")
"""Every caller of a server that has no keys."""


@dataclass(slots=True)
class Run:
    """One pass through the scheduler, timed by `time.monotonic`."""

    submitted: float
    started: float
    ended: float


@dataclass(slots=True)
class Call:
    request_id: str
    caller: Caller = ANYONE
    status: int | str = ""
    """In the protocol's own terms."""
    failure: ServerError | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    """For the log and the trace."""
    runs: list[Run] = field(default_factory=list)


CALL: ContextVar[Call | None] = ContextVar("call", default=None)
"""None when nothing needs to know: no keys, no access log and no traces."""


def require(role: Role, action: str) -> None:
    if call := CALL.get():
        call.caller.require(role, action)
