import functools
import shutil

import pytest

from tests.audit.studies import BUILDERS

# Drawing is most of a small run's time, and the audit only hashes what is drawn.
_REPORT = {"report.html": "<!doctype html>", "figures/one.svg": "<svg/>"}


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
