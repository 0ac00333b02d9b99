"""API keys: reading them, and telling whose a request is."""

import hashlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, TypeAdapter, ValidationError, model_validator

from trunkline_server.api.rereading import Rereading, SecretError
from trunkline_server.calls import Caller, Role
from trunkline_server.errors import Unauthenticated
from trunkline_server.settings import ApiKey, ServerSettings, explain


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: ApiKey | None = None
    sha256: Annotated[str, StringConstraints(pattern="^[0-9a-fA-F]{64}$")] | None = None
    role: Role = "infer"
    most_urgent_priority: int = Field(1, ge=1)

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if (self.key is None) == (self.sha256 is None):
            raise ValueError("give either 'key' or 'sha256'")
        return self

    def digest(self) -> bytes:
        return _digest(self.key.get_secret_value().encode()) if self.key else bytes.fromhex(self.sha256 or "")


class Keys:
    """Keys are looked up by their digests, so the time that a refusal takes says nothing about any key."""

    def __init__(self, settings: ServerSettings) -> None:
        key, path = settings.api_key, settings.api_keys_file
        fixed = {_digest(key.get_secret_value().encode()): Caller("default", "admin")} if key else {}
        self._callers = Rereading([path] if path else [], lambda: fixed | (_read(path) if path else {}))

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        key = headers.get(b"x-api-key") or (token if scheme.lower() == b"bearer" else b"")
        if not (key := key.strip()):
            raise Unauthenticated("this server needs an API key: send the header 'Authorization: Bearer KEY'")
        if (caller := self._callers.current().get(_digest(key))) is None:
            raise Unauthenticated("the API key is not known")
        return caller


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _read(path: Path) -> dict[bytes, Caller]:
    problem = f"cannot use the API keys in {path}"
    try:
        entries = TypeAdapter(dict[str, _Entry]).validate_python(tomllib.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        raise SecretError(f"{problem}: {explain(error)}") from None
    except (OSError, ValueError) as error:
        raise SecretError(f"{problem}: {getattr(error, 'strerror', error)}") from None
    callers: dict[bytes, Caller] = {}
    for name, entry in entries.items():
        holder = callers.setdefault(entry.digest(), Caller(name, entry.role, entry.most_urgent_priority))
        if holder.name != name:
            raise SecretError(f"{problem}: '{holder.name}' and '{name}' have the same key")
    return callers
