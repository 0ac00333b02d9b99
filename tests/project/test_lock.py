import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.project.processes import ROOT

LINES = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]


def declared_requirements():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    lists = [
        pyproject["build-system"]["requires"],
        pyproject["project"]["dependencies"],
        *pyproject["project"]["optional-dependencies"].values(),
        *pyproject["dependency-groups"].values(),
    ]
    requirements = {Requirement(entry) for entries in lists for entry in entries if isinstance(entry, str)}
    return sorted((requirement for requirement in requirements if requirement.name != "trunkline"), key=str)


def test_the_lock_holds_only_exact_public_versions():
    """An index option or a path does not parse; a URL has no specifier; a local build has a plus sign."""
    for pin in map(Requirement, LINES):
        (specifier,) = pin.specifier
        assert specifier.operator == "==" and "+" not in specifier.version, pin


@pytest.mark.parametrize("requirement", declared_requirements(), ids=str)
def test_the_lock_is_up_to_date(requirement):
    pins = [pin for pin in map(Requirement, LINES) if pin.name == canonicalize_name(requirement.name)]
    versions = [specifier.version for pin in pins for specifier in pin.specifier]
    assert any(version in requirement.specifier for version in versions), "run `make lock`"
