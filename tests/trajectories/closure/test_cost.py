"""The estimate of a study's cost, and the refusal of one that would not fit."""

import pytest

import latentcert
from benchmarks.tall import write_closure, write_continuous
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import read_study
from latentcert.trajectories.closure.source import ClosureFiles
from latentcert.workers.scheduler import Scheduler

pytestmark = pytest.mark.usefixtures("no_report")


def test_a_study_that_cannot_fit_is_refused_before_anything_is_written(tmp_path, monkeypatch, cli):
    study = write_continuous(tmp_path, 3_000, 400, 200)
    monkeypatch.setenv("LATENTCERT_MEMORY_GB", "1")
    status, _, warning = cli("check", study)
    assert (status, "It would be refused" in warning) == (0, True)
    with pytest.raises(latentcert.InputError, match=r"there is 1\.0 GB\. Use fewer action components"):
        latentcert.run(study, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_workers_that_do_not_fit_together_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTCERT_MEMORY_GB", "0.3")
    with pytest.raises(latentcert.InputError, match="Use fewer workers"):
        latentcert.run("carrier", tmp_path / "run", workers=4)


def test_the_estimate_grows_with_pairs_states_and_diagnostics(tmp_path):
    def cost(changes=None, **shape):
        study = write_closure(tmp_path, 8_000, 16, **shape)
        return make_plan(read_study(study, changes or {}), Scheduler()).cells[0].inventory.cost

    plain, many = cost(), cost(count=200)
    assert (
        min(many.seconds, cost(labels=8_000).seconds, cost({"protocol.diagnostics": "all"}).seconds)
        > 1.5 * plain.seconds
    )


def test_a_sweep_of_gates_reads_its_data_once(tmp_path, monkeypatch):
    calls, inventory = [], ClosureFiles.inventory
    monkeypatch.setattr(ClosureFiles, "inventory", lambda *given: calls.append(given[0].seed) or inventory(*given))
    sweep = {"sweep": [{"seed": [0, 1], "gates.one_step_error": [0.3, 0.4, 0.5]}]}
    plan = make_plan(read_study(write_closure(tmp_path, 1_000, 16), sweep), Scheduler())
    assert (sorted(calls), len({str(cell.identity) for cell in plan.cells})) == ([0, 1], 6)
