import numpy as np
import pytest

from tests import worlds


@pytest.fixture
def data():
    return worlds.carried(*worlds.dihedral(), np.random.default_rng(0), trees=60, width=12, noise=0.05)


@pytest.fixture
def study(data, tmp_path, no_report):
    return data.write(tmp_path / "study", "[protocol]\ndiagnostics = []\n")
