import functools
import shutil
from pathlib import Path

import pytest

from tests.audit.studies import BUILDERS

# Drawing is most of a small run's time, and the audit only hashes what is drawn.
_REPORT = {"report.html": "<!doctype html>", "figures/one.svg": "<svg/>"}

# The runs that the quick tests share: closures, rollouts, substitutions and an execution.
_QUICK_RUNS = {"noisy", "sealed", "closed", "one_failed_part", "linear_rollout", "deaf", "against_a_control"}
_QUICK_RUNS |= {"two_sensors", "own_executor", "spanned", "rough_rollout", "rough_closure"}
_QUICK_RUNS |= {"clocked_rollout", "clocked_closure", "jittery", "dithered", "glitchy", "seldom_wraps", "stumbling"}
_QUICK_RUNS |= {"edgy_rollout", "edgy_closure", "pressed_once", "pressed_twice"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks a test slow if it names any other run, in its parameter `name` or in its body."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            name = item.callspec.params.get("name") if hasattr(item, "callspec") else None
            if (BUILDERS.keys() - _QUICK_RUNS) & {name, *item.function.__code__.co_consts}:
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
