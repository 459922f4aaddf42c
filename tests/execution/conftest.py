import os

import pytest

import latentcert
from latentcert.method import Opened
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import read_study
from latentcert.stored.run import StoredRun
from latentcert.workers.scheduler import Scheduler
from tests.execution import tanks
from tests.execution.judging import judged


@pytest.fixture(scope="session")
def tank_run(tmp_path_factory):
    """The study of the tanks, its certificate, and the home that holds its cache."""
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("tanks")
    study = tanks.write(folder / "files", tanks.tables())
    return study, latentcert.run(study, folder / "run", record=False), os.environ["LATENTCERT_HOME"]


@pytest.fixture
def opened(tank_run):
    study, certificate, _ = tank_run
    stored, cell = StoredRun(certificate.path), make_plan(read_study(study, {}), Scheduler()).first_primary.cell
    parts = {part: stored.bundle("loaded", subject=part) for part in ("train", "dev", "test")}
    return Opened(cell, parts, stored.bundle("fitted"), {}, Scheduler())


@pytest.fixture(scope="session")
def networks():
    """Two of the tanks' sensors, judged with the paper's networks."""
    pytest.importorskip("torch")
    given = tanks.arguments(executor="step", compiler="gru", executor_updates=600, compiler_updates=40)
    del given["modalities"]["weight"]
    return judged(given)
