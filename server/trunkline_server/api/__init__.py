"""The network front end: one transport-free core, and translators for HTTP and gRPC."""

from trunkline_server.api.listeners import Listeners, start
from trunkline_server.api.text.tasks import TextModel

__all__ = ["Listeners", "TextModel", "start"]
