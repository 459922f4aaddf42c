"""The core, as a user installs it."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import latentcert
from tests import sensors, worlds

WITHOUT_EXTRAS = """
import sys
from importlib.machinery import PathFinder
absent, find = {"torch", "transformers", "ray", "gymnasium", "pandas", "pyarrow"}, PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)
sys.path.insert(0, sys.argv.pop(1))
from latentcert import cli
assert cli.__file__.startswith(sys.path[0])
cli.main()
"""


@pytest.mark.slow
def test_the_built_wheel_runs_and_audits_two_certificates_without_any_extra(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    def command(*arguments):
        call = [sys.executable, "-c", WITHOUT_EXTRAS, tmp_path / "site", *arguments]
        return subprocess.run(call, cwd=tmp_path, capture_output=True, text=True, check=False)

    rng = np.random.default_rng(0)
    studies = {
        "closure": worlds.carried(*worlds.dihedral(), rng, trees=50, width=12).write(tmp_path / "a"),
        "substitution": sensors.write(tmp_path / "b", sensors.shared_latent(rng)),
    }
    for name, study in studies.items():
        for arguments in (("run", study, "--out", name, "--require", name), ("audit", name)):
            result = command(*arguments)
            assert result.returncode == 0, result.stderr
    lacking = command("run", "alchemy")
    assert (lacking.returncode, 'pip install ".[lm]"' in lacking.stderr) == (2, True)


def test_help_imports_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "latentcert", "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "sklearn", "scipy", "matplotlib", "polars"}


def test_every_public_name_resolves():
    found = [getattr(latentcert, name).__name__.removeprefix("latentcert.") for name in latentcert.__all__]
    assert found == latentcert.__all__
