"""The bounds on a study's work change no verdict, and leave out no test row."""

import sys

import numpy as np
import pytest

from benchmarks.tall import write_closure
from latentcert.runs.studies import read_study
from latentcert.trajectories.closure.relations import sampled_pairs
from latentcert.trajectories.closure.settings import Bounds
from latentcert.trajectories.closure.sites import Fitted
from tests.families import FAMILIES
from tests.worlds import judge_closure, judge_draft

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]


def set_bounds(monkeypatch, walks, pairs):
    for name in ("dev_walks", "spacing_starts", "probing_starts"):
        monkeypatch.setattr(Bounds, name, walks)
    monkeypatch.setattr(Bounds, "pairs", pairs)


def test_many_actions_are_bounded_in_pairs_and_lose_no_test_row(tmp_path, monkeypatch):
    draft = read_study(write_closure(tmp_path, 9_000, 16, 18), {})
    claims, metrics, opened = judge_draft(draft)
    set_bounds(monkeypatch, 2_000, sys.maxsize)
    all_claims, all_metrics, whole = judge_draft(draft)
    (ours, theirs) = (next(iter(Fitted.from_bundle(o.fitted).sites.values())).maps["direct"] for o in (opened, whole))
    assert [any("306 ordered pairs" in n for n in o.earlier["test"].notes) for o in (opened, whole)] == [True, False]
    assert (len(ours), len(theirs)) == (128, 18 * 17)
    # Common pairs are not favoured, or a policy could choose which gaps are seen.
    assert np.mean([m.rows for m in ours.values()]) == pytest.approx(np.mean([m.rows for m in theirs.values()]), 0.06)
    assert {name: claim.verdict for name, claim in claims.items()} == {n: c.verdict for n, c in all_claims.items()}
    assert metrics["composition.paths"] == pytest.approx(all_metrics["composition.paths"], abs=2)
    assert metrics["one_step.relative"] == pytest.approx(all_metrics["one_step.relative"], rel=0.01)


def test_the_few_pairs_that_commute_are_all_kept():
    pairs = [(f"a{i}", f"b{i}") for i in range(1_000)]
    kept = sampled_pairs(pairs, lambda a, b: None if a.endswith("1") else a.endswith("00"), seed=0)
    assert (len(kept), sum(a.endswith("00") for a, _ in kept)) == (64 + 9, 9)
    assert kept != sampled_pairs(pairs, lambda a, b: None if a.endswith("1") else a.endswith("00"), seed=1)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.closure is not None][::4])
def test_far_tighter_bounds_than_ours_change_no_family_s_verdict(name, monkeypatch):
    set_bounds(monkeypatch, 40, 4)
    claims, _, _ = judge_closure(FAMILIES[name].make(np.random.default_rng(0)))
    assert (claims["closure"].verdict == "SUPPORTED") == FAMILIES[name].closure
