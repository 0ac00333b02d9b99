"""The `trunkline` command. Its modules import the engine and the server only inside the command that needs them."""

from trunkline_server.cli.app import app, main

__all__ = ["app", "main"]
