"""The console: a few static files, and the routes that feed them."""

from trunkline_server.api.console.routes import FILES, console_router

__all__ = ["FILES", "console_router"]
