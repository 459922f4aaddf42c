import functools
import shutil
from pathlib import Path

import pytest

from tests.audit.studies import BUILDERS

# Drawing is most of a small run's time, and the audit only hashes what is drawn.
_REPORT = {"report.html": "<!doctype html>", "figures/one.svg": "<svg/>"}

# The runs that the quick tests share: closures, substitutions, an execution, and the rollouts of `test_rollout`.
_QUICK_RUNS = {"noisy", "drift", "sealed", "closed", "lamp", "one_failed_part", "two_sensors", "category_only"}
_QUICK_RUNS |= {"step_executor", "linear_rollout", "discrete", "deaf"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks a test slow if its parameter `name` asks for any other run to be made."""
    for item in items:
        if item.path.parent == Path(__file__).parent and hasattr(item, "callspec"):
            runs = {*BUILDERS, *getattr(item.module, "STUDIES", ())}
            if item.callspec.params.get("name") in runs - _QUICK_RUNS:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    @functools.cache
    def build(name):
        out = tmp_path_factory.mktemp(name) / "run"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("latentcert.report.files.report_files", lambda *_: _REPORT)
            BUILDERS[name](out)
        return out

    return build


@pytest.fixture
def beside_the_model(built, monkeypatch):
    """Works in the folder that holds the model of the run `prompts`, which knows it only by its folder's name."""
    monkeypatch.chdir(built("prompts").parent)


@pytest.fixture
def copy(built, tmp_path):
    """A run by name, moved to where a test may spoil it."""
    return lambda name: shutil.copytree(built(name), tmp_path / "moved [1]" / name)
