import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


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
