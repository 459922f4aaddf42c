"""What can be said of the lower bounds without installing them. `make test-lowest` does the rest."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
CORE = {requirement.name: requirement for requirement in map(Requirement, PROJECT["dependencies"])}


def test_each_dependency_has_one_lower_bound_and_a_pin_within_it():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    pins = {canonicalize_name(name): pin for name, _, pin in (line.partition("==") for line in lines)}
    for name, requirement in CORE.items():
        assert [bound.operator for bound in requirement.specifier] == [">="], name
        assert pins[name] in requirement.specifier, name


@pytest.mark.parametrize(("name", "version"), [("filelock", "3.13.4"), ("typer", "0.15.0")])
def test_versions_that_break_are_ruled_out(name, version):
    assert version not in CORE[name].specifier


def test_the_ray_extra_brings_the_client_that_a_ray_address_needs():
    assert [Requirement(line).extras for line in PROJECT["optional-dependencies"]["ray"]] == [{"client"}]
