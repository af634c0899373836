"""constraints.txt keeps up with pyproject.toml."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def test_every_direct_dependency_has_a_tested_version_within_its_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    required = [Requirement(line) for group in groups for line in group if not line.startswith(project["name"])]
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    pinned = dict(line.split("==") for line in lines if not line.startswith("#"))

    assert pinned.keys() == {one.name for one in required}
    assert [str(one) for one in required if pinned[one.name] not in one.specifier] == []
    # A build's own suffix, such as +cpu, exists only on some indexes and machines.
    assert [name for name, version in pinned.items() if "+" in version] == []
