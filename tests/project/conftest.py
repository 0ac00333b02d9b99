import pytest

from examples import build_repository


@pytest.fixture(scope="session")
def example_repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    build_repository.build(folder)
    return folder
