"""Settings and helpers that the tests of substitution share."""

import os

import numpy as np
import pytest

import latentcert
from tests import sensors
from tests.sensors import judge

SEEDS = range(int(os.environ.get("LATENTCERT_TEST_SEEDS", "2")))
FOLDS = {"folds": 5}
PANELS = {"panels": [["0", "1", "2"], ["3", "4", "5"]]}
LISTS = {"evidence_repeat": [0, 2], "response_repeat": [1, 3]}


def verdict(modalities, entities=None, **options):
    """Judge a study in memory, and return its headline's verdict."""
    return judge(modalities, entities, **options)[0]["substitution"].verdict


def named(**columns):
    """An entities table with these columns, for entities that are named by their positions."""
    return {"entity": [str(index) for index in range(len(next(iter(columns.values()))))], **columns}


@pytest.fixture
def rng():
    """A seeded generator."""
    return np.random.default_rng(0)


@pytest.fixture
def certify(tmp_path):
    """A function that writes modalities as files, and runs the study into a folder."""

    def call(modalities, name="run", **changes):
        return latentcert.run(sensors.write(tmp_path / f"{name}-files", modalities), tmp_path / name, set=changes)

    return call
