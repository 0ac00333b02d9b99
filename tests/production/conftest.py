import httpx
import pytest

from tests.production.support import NUMBERS
from tests.server.conftest import serve  # noqa: F401
from tests.server.repository.support import write
from tests.server.support import PATIENCE


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Read-only: `double` and `triple` multiply four numbers."""
    return write(tmp_path_factory.mktemp("models"), NUMBERS)


@pytest.fixture(scope="session")
def web():
    with httpx.Client(timeout=PATIENCE, trust_env=False) as client:
        yield client
