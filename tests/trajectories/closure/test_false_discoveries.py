"""The actions' tests against one control are adjusted together, by Benjamini–Hochberg."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import stats

from latentcert.trajectories.closure.one_step import one_step_checks
from latentcert.trajectories.closure.scoring import ScoringContext, stored_evidence
from tests import worlds

WINS = {"flip": 10, "turn": 9, "turn_twice": 5}
"""In how many of ten test units each action's map beats the identity."""
P = {action: stats.binomtest(wins, 10, alternative="greater").pvalue for action, wins in WINS.items()}


@pytest.fixture(scope="module")
def evidence():
    """Each unit's lead over the identity is ±1/2, so that the sign-flip test is the binomial sign test."""
    opened = worlds.judge(worlds.carried(*worlds.dihedral(), np.random.default_rng(0), trees=50), sources="roots")[2]
    context = ScoringContext(opened)
    site = stored_evidence(context, opened.earlier["test"], context.fitted.primary)
    wins = pl.col("unit").rank("dense") <= pl.col("key").replace_strict(WINS)
    steps = site.tables["steps"].with_columns(moved=1.0, identity=1.0, map=pl.when(wins).then(0.5).otherwise(1.5))
    return replace(site, tables={**site.tables, "steps": steps}, cache={})


def against_identity(evidence, alpha=0.05):
    cell = replace(evidence.cell, gates=evidence.cell.gates.model_copy(update={"alpha": alpha}))
    checks, _ = one_step_checks(replace(evidence, cell=cell), readable=True)
    return {made.scope.get("action"): made for made in checks if made.name == "beats_identity"}


def adjusted(*actions):
    return pytest.approx(dict(zip(actions, stats.false_discovery_control([P[a] for a in actions]), strict=True)))


def test_each_value_is_scipys_q(evidence):
    assert {action: made.value for action, made in against_identity(evidence).items()} == adjusted(*WINS)


def test_an_action_whose_own_p_meets_alpha_can_fail_but_not_where_all_do(evidence):
    assert [made.passed for made in against_identity(evidence, 1.01 * P["turn"]).values()] == [True, False, False]
    assert all(made.passed for made in against_identity(evidence, 1.01 * max(P.values())).values())


def test_a_rare_action_is_in_no_family(evidence):
    steps = evidence.tables["steps"].filter((pl.col("key") != "turn_twice") | (pl.col("unit").rank("dense") < 4))
    made = against_identity(replace(evidence, tables={**evidence.tables, "steps": steps}, cache={}))
    assert made.pop(None).measure == "p against staying put"
    assert {action: each.value for action, each in made.items()} == adjusted("flip", "turn")


def test_a_map_with_too_few_steps_raises_no_other_actions_q(evidence):
    maps = evidence.fit.maps["action"] | {("turn_twice",): replace(evidence.fit.map("turn_twice"), rows=3)}
    fit = replace(evidence.fit, maps=evidence.fit.maps | {"action": maps})
    made = against_identity(replace(evidence, evaluation=replace(evidence.evaluation, fit=fit)))
    assert made.pop("turn_twice").value == pytest.approx(P["turn_twice"])
    assert {action: each.value for action, each in made.items()} == adjusted("flip", "turn")
