import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

# These test an extra throughout. Any other test that needs one says so with `pytest.importorskip`.
NEEDING = {
    "torch": [
        f"execution/test_{name}.py"
        for name in ("certificate", "hidden_state", "networks", "own_executor", "scores", "sensors")
    ],
    "transformers": [
        "lm",
        "papers/learned/test_training.py",
        "trajectories/closure/prompts",
        "audit/test_recapture.py",
    ],
}
collect_ignore = [path for module, paths in NEEDING.items() if not find_spec(module) for path in paths]


@pytest.fixture(autouse=True, scope="session")
def _session_home(tmp_path_factory):
    """Fixtures wider than one test must not touch the user's folders either."""
    os.environ["LATENTCERT_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A fresh cache and record of looks for each test."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("LATENTCERT_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data sets are not beside this checkout, in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives (exit status, standard output, standard error)."""
    from latentcert.cli import main

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def no_report(monkeypatch):
    """Drawing is most of a small run's time, and many tests never look at it."""
    monkeypatch.setattr("latentcert.report.files.report_files", lambda *_: {"report.html": "<!doctype html>"})
