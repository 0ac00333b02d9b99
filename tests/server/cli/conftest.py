import contextlib
import itertools

import pytest

from tests.server.cli.launch import Launched


@pytest.fixture
def launch(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            server = Launched(tmp_path / f"server{next(numbers)}.log", *arguments)
            stack.callback(server.close)
            return server

        yield start
