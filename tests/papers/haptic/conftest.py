import shutil

import pytest

from tests.papers.haptic.recordings import TINY, features, plan_of, planned


@pytest.fixture(scope="package")
def original(tmp_path_factory):
    """Synthetic recordings that no test changes."""
    folder = tmp_path_factory.mktemp("recordings")
    table = plan_of({"kind": "haptic-synthetic", **TINY}).cells[0].source.export(folder)
    return folder / table["path"]


@pytest.fixture(scope="package")
def expected(original):
    return features(planned(original))


@pytest.fixture
def root(original, tmp_path):
    """A copy to damage."""
    return shutil.copytree(original, tmp_path / "copy")
