"""Keeping web pages from driving the server through their visitors' browsers.

A page elsewhere gives itself away by `Origin` or `Sec-Fetch-Site`. A page whose own name has been pointed at this
machine (DNS rebinding) counts as the same origin, and gives itself away by `Host`.
"""

import ipaddress
import socket
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from trunkline_server.api.http.messages import Headers
from trunkline_server.api.tensors import shown
from trunkline_server.errors import Forbidden
from trunkline_server.settings import ServerSettings

_EXPOSED = b"inference-header-content-length, retry-after, x-request-id"
PREFLIGHT: Headers = (
    (b"access-control-allow-methods", b"GET, POST"),
    (b"access-control-allow-headers", b"*, authorization"),
    (b"access-control-max-age", b"600"),
)


class Origins:
    def __init__(self, settings: ServerSettings, secured: bool) -> None:
        """A rebound page has neither a key nor a certificate for its name, so it cannot reach a `secured` port."""
        self._origins = {origin.lower().rstrip("/").encode() for origin in settings.allowed_origins}
        named = [_name_of(host) for host in settings.allowed_hosts] or (["*"] if secured else [])
        self._hosts = ["localhost", "*.localhost", socket.gethostname().lower(), settings.host.lower(), *named]
        # On a network, programs know a server by names that it cannot guess; there only browsers are asked.
        self._asks_everyone = bool(settings.allowed_hosts) or _is_local(settings.host)
        self.is_our_host = lru_cache(maxsize=64)(self._is_our_host)

    def is_plain(self, headers: Mapping[bytes, bytes]) -> bool:
        """The quick test that nearly every request passes: `check` would have nothing to say."""
        if b"origin" in headers or b"sec-fetch-site" in headers:
            return False
        return self.is_our_host(headers.get(b"host", b"")) or not self._must_know_host(headers)

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        origin, site, host = headers.get(b"origin"), headers.get(b"sec-fetch-site"), headers.get(b"host", b"")
        if self._must_know_host(headers) and not self.is_our_host(host):
            raise Forbidden(f"this server is not known as {shown(host.decode('latin-1'))}; see --allowed-hosts")
        if origin is not None and self._is_invited(origin):
            return
        if site is not None:
            foreign = site not in (b"same-origin", b"none")
        else:
            foreign = origin is not None and origin.lower().partition(b"://")[2] != (host.lower() or None)
        if foreign:
            raise Forbidden("a web page from another origin may not use this server; see --allowed-origins")

    def permission(self, headers: Mapping[bytes, bytes]) -> Headers:
        """The reply's headers that let an invited page read it."""
        if not ((origin := headers.get(b"origin")) and self._is_invited(origin)):
            return ()
        allowed = b"*" if b"*" in self._origins else origin
        return (
            (b"access-control-allow-origin", allowed),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"origin"),
        )

    def _is_invited(self, origin: bytes) -> bool:
        return origin.lower() in self._origins or b"*" in self._origins

    def _must_know_host(self, headers: Mapping[bytes, bytes]) -> bool:
        return self._asks_everyone or b"origin" in headers or headers.get(b"user-agent", b"").startswith(b"Mozilla/")

    def _is_our_host(self, host: bytes) -> bool:
        name = _name_of(host.decode("latin-1"))
        return not name or _address(name) is not None or any(fnmatchcase(name, each) for each in self._hosts)


def _name_of(host: str) -> str:
    host = host.lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].removesuffix(".")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_local(host: str) -> bool:
    return address.is_loopback if (address := _address(host)) else host.lower() == "localhost"
