"""The bounds on a study's work, and the refusal of one that would not fit."""

import numpy as np
import pytest

import latentcert
from benchmarks.tall import write_closure, write_continuous
from latentcert.run.plan import make_plan
from latentcert.run.studies import read_study
from latentcert.trajectories.closure.rules import SecondRules
from latentcert.trajectories.closure.settings import BOUNDED, UNBOUNDED, Sampling
from latentcert.trajectories.closure.sites import Fitted
from latentcert.trajectories.closure.source import ClosureFiles
from latentcert.workers.scheduler import Scheduler
from tests.families import FAMILIES
from tests.worlds import judge_closure, judge_draft

pytestmark = pytest.mark.usefixtures("no_report")


def test_many_actions_are_bounded_in_pairs_and_lose_no_test_row(tmp_path, monkeypatch):
    draft = read_study(write_closure(tmp_path, 9_000, 16, 18), {})
    claims, metrics, opened = judge_draft(draft)
    monkeypatch.setattr(SecondRules, "sampling", UNBOUNDED)
    all_claims, all_metrics, whole = judge_draft(draft)
    (ours, theirs) = (next(iter(Fitted.from_bundle(o.fitted).sites.values())).maps["direct"] for o in (opened, whole))
    assert [any("306 ordered pairs" in n for n in o.earlier["test"].notes) for o in (opened, whole)] == [True, False]
    assert (len(ours), len(theirs)) == (BOUNDED.pairs, 18 * 17)
    # Common pairs are not favoured, or a policy could choose which gaps are seen.
    assert np.mean([m.rows for m in ours.values()]) == pytest.approx(np.mean([m.rows for m in theirs.values()]), 0.06)
    assert {name: claim.verdict for name, claim in claims.items()} == {n: c.verdict for n, c in all_claims.items()}
    assert metrics["composition.paths"] == pytest.approx(all_metrics["composition.paths"], abs=2)
    assert metrics["one_step.relative"] == pytest.approx(all_metrics["one_step.relative"], rel=0.01)


def test_the_few_pairs_that_commute_are_all_kept():
    pairs = [(f"a{i}", f"b{i}") for i in range(1_000)]
    kept = BOUNDED.commutators(pairs, lambda a, b: None if a.endswith("1") else a.endswith("00"), seed=0)
    assert (len(kept), sum(a.endswith("00") for a, _ in kept)) == (64 + 9, 9)
    assert kept != BOUNDED.commutators(pairs, lambda a, b: None if a.endswith("1") else a.endswith("00"), seed=1)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.closure is not None][::4])
def test_far_tighter_bounds_than_ours_change_no_family_s_verdict(name, monkeypatch):
    monkeypatch.setattr(SecondRules, "sampling", Sampling(40, 40, 40, 4, whole_grids=False))
    claims, _, _ = judge_closure(FAMILIES[name].make(np.random.default_rng(0)))
    assert (claims["closure"].verdict == "SUPPORTED") == FAMILIES[name].closure


def test_a_study_that_cannot_fit_is_refused_before_anything_is_written(tmp_path, monkeypatch, cli):
    study = write_continuous(tmp_path, 3_000, 400, 200)
    monkeypatch.setenv("LATENTCERT_MEMORY_GB", "2")
    status, _, warning = cli("check", study)
    assert (status, "It would be refused" in warning) == (0, True)
    with pytest.raises(latentcert.InputError, match=r"there is 2\.0 GB\. Use fewer action components"):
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
    assert cost({"method_version": 1}, count=200).memory_bytes > 5 * many.memory_bytes


@pytest.mark.parametrize("preset", ["carrier", "learned-s4", "alchemy"])
def test_a_built_in_source_estimates_version_1_without_the_bounds(preset, tmp_path):
    changes = {"sweep": [], "replicates": [], "primary": {}}
    if preset == "alchemy":
        pytest.importorskip("transformers")
        from tests.tiny_models import save_tiny

        changes |= {"source.model": str(save_tiny("llama", tmp_path)), "source.sites": ["h2"]}
    first, second = (
        make_plan(read_study(preset, changes | {"method_version": version}), Scheduler()).cells[0].inventory.cost
        for version in (1, 2)
    )
    assert first.seconds > second.seconds


def test_a_sweep_of_gates_reads_its_data_once(tmp_path, monkeypatch):
    calls, inventory = [], ClosureFiles.inventory
    monkeypatch.setattr(ClosureFiles, "inventory", lambda *given: calls.append(given[0].seed) or inventory(*given))
    sweep = {"sweep": [{"seed": [0, 1], "gates.one_step_error": [0.3, 0.4, 0.5]}]}
    plan = make_plan(read_study(write_closure(tmp_path, 1_000, 16), sweep), Scheduler())
    assert (sorted(calls), len({str(cell.identity(2)) for cell in plan.cells})) == ([0, 1], 6)
