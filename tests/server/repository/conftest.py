import contextlib

import pytest

from tests.server.repository.support import Served, write


@pytest.fixture
def root(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def serve(root):
    """Writes the files into `root`, and starts a repository on it or on `at`."""
    with contextlib.ExitStack() as stack:

        def start(files=None, at=None, **settings):
            write(root, files or {})
            served = Served(at or root, **settings)
            stack.callback(served.close)
            served.run(served.repository.start())
            return served

        yield start
