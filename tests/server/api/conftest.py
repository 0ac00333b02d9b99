import httpx
import pytest

from tests.server.api.models import MAX_BODY, build_repository
from tests.server.support import PATIENCE, ServerProcess


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    repository = build_repository(tmp_path_factory.mktemp("models"))
    flags = ["--model-control-mode", "explicit", "--load-model", "*", "--max-body-bytes", MAX_BODY]
    with ServerProcess(repository, *flags, "--max-stream-requests", 8) as running:
        yield running
    assert not [record for record in running.log if "Traceback" in str(record)]


@pytest.fixture(scope="session")
def web(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=PATIENCE) as client:
        yield client
