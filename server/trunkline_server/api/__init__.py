"""The network front end: one transport-free core, and translators for HTTP and gRPC."""

from trunkline_server.api.listeners import Listeners, start

__all__ = ["Listeners", "start"]
