"""Runs the commands as a user does, but in this process, so that each does not import and compile afresh."""

import json

from typer.testing import CliRunner

from trunkline_server.cli import app


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*arguments, status=0):
    return json.loads(command(*arguments, "--json", status=status).stdout)


def refusal(*arguments):
    """The one line of a command that cannot do its work."""
    result = command(*arguments, status=2)
    assert not result.stdout
    return result.stderr
