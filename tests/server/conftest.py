from contextlib import ExitStack

import pytest

from tests.server.support import ServerProcess


@pytest.fixture
def serve():
    """Start servers with `serve(path, *flags)`; they stop when the test ends."""
    with ExitStack() as running:
        yield lambda *arguments, **options: running.enter_context(ServerProcess(*arguments, **options))
