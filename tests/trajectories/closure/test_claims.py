"""Each closure claim, where it holds and where it does not."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LinearRegression

from tests import worlds
from tests.worlds import carried, judge


@pytest.fixture(scope="module")
def s4():
    return carried(*worlds.permutations(4), np.random.default_rng(0))


def failed(claim):
    return {check.name for check in claim.checks if check.passed is False}


def test_an_exact_group_commutes_and_inverts_as_its_states_imply(s4):
    claims, metrics, _ = judge(s4)
    assert [claims[name].verdict for name in ("commutativity", "inverse", "closure")] == ["SUPPORTED"] * 3
    assert metrics["commutativity.auroc"] == 1
    assert metrics["inverse.error"] < 1e-7
    assert metrics["one_step.control.identity"] == pytest.approx(1)
    assert metrics["chart.rank"] == 9 + 6


def test_a_wrongly_declared_algebra_is_refused(s4):
    wrong = [["swap_12", "swap_13"], ["swap_12", "swap_14"], ["swap_13", "swap_14"]]
    claims, _, _ = judge(s4, commuting=wrong, inverses={"swap_12": "swap_34"})
    assert failed(claims["commutativity"]) == {"auroc", "rank_test"}
    assert failed(claims["inverse"]) == {"round_trip"}


def test_too_few_pairs_leave_commutativity_untestable():
    claims, metrics, _ = judge(carried(*worlds.dihedral(), np.random.default_rng(0)))
    assert metrics["commutativity.auroc"] == 1
    assert claims["commutativity"].verdict == "UNTESTABLE"


def test_errors_equal_those_of_an_outside_regression():
    data = carried(*worlds.dihedral(), np.random.default_rng(1), width=12, noise=0.2)
    _, metrics, _ = judge(data, sources="roots", penalties=[1e-10], ranks=["full"])
    h, roots = data.latents, data.latents[data.depth == 0][data.tree]
    train = (data.table["split"] == "train").to_numpy()
    variance = h[train & (data.depth == 1)].var(axis=0).mean()
    relative, nrmse = [], []
    for action in range(3):
        step = (data.depth == 1) & (data.last == action)
        fit, test = LinearRegression().fit(roots[step & train], h[step & train]), step & data.is_test
        miss = fit.predict(roots[test]) - h[test]
        relative.append(np.mean(np.linalg.norm(miss, axis=1) / np.linalg.norm(h[test] - roots[test], axis=1)))
        nrmse.append(np.sqrt(np.mean(miss**2) / variance))
    assert metrics["one_step.relative"] == pytest.approx(np.mean(relative), rel=1e-6)
    assert metrics["one_step.nrmse"] == pytest.approx(np.mean(nrmse), rel=1e-6)


def test_two_steps_that_apply_the_actions_in_the_wrong_order_fail_composition_alone(s4):
    world, code = worlds.permutations(4)
    state = s4.state.copy()
    for row in np.flatnonzero(s4.depth == 2):
        tree, a, b = s4.table["id"][int(row)][1:].split("/")
        state[row] = world.table[world.table[s4.state[s4.depth == 0][int(tree)], int(b)], int(a)]
    latents = np.hstack([code[state], np.random.default_rng(0).standard_normal((100, 4))[s4.tree]])
    claims, _, _ = judge(s4.with_latents(latents), sources="roots")
    assert claims["one_step"].verdict == "SUPPORTED"
    assert {"error", "beats_reversed"} <= failed(claims["composition"])


def test_the_shared_map_guard_alone_stops_a_drift(s4):
    rng = np.random.default_rng(0)
    latents = (
        s4.depth[:, None] * 3.0
        + rng.standard_normal((100, 10))[s4.tree]
        + 0.2 * rng.standard_normal((len(s4.tree), 10))
    )
    claims, _, _ = judge(s4.with_latents(latents))
    assert failed(claims["one_step"]) == {"guard_shared"}
    assert claims["one_step"].paper_verdict == "SUPPORTED"


def test_the_checks_on_the_state_alone_stop_a_code_for_the_last_action(s4):
    rng = np.random.default_rng(0)
    latents = np.hstack(
        [10 * np.eye(7)[s4.last], 0.1 * rng.standard_normal((24, 3))[s4.state], rng.standard_normal((100, 4))[s4.tree]]
    )
    claims, _, _ = judge(s4.with_latents(latents), sources="roots")
    assert claims["state_available"].verdict == "SUPPORTED"
    assert failed(claims["one_step"]) == {"captured", "effect", "effect_captured"}


def test_a_site_of_zeros_is_not_informative(s4):
    claims, _, _ = judge(s4.with_latents(np.zeros_like(s4.latents)))
    assert claims["informative"].verdict == "NOT_SUPPORTED"
    assert claims["closure"].verdict == "NOT_TESTED"


def test_a_signal_under_the_rounding_of_its_dtype_is_not_informative(s4):
    claims, _, _ = judge(s4.with_latents((1000 + s4.latents).astype(np.float16)))
    assert claims["informative"].verdict == "NOT_SUPPORTED"


def test_without_labels_the_geometry_is_judged_and_the_headline_is_untestable(s4):
    claims, _, _ = judge(replace(s4, table=s4.table.drop("state")))
    assert claims["one_step"].verdict == "SUPPORTED"
    assert "geometry only" in claims["one_step"].reason
    assert claims["closure"].verdict == "UNTESTABLE"


def test_under_eight_units_nothing_is_beaten():
    claims, _, _ = judge(carried(*worlds.dihedral(), np.random.default_rng(0), trees=35))
    assert claims["one_step"].verdict == "UNTESTABLE"
    assert "7 independent units" in claims["one_step"].reason


def test_an_action_seen_only_in_test_is_not_silently_dropped(s4):
    renamed = (
        pl.when((pl.col("split") == "test") & (pl.col("id").str.ends_with("/0/1")))
        .then(pl.lit("new"))
        .otherwise("action")
    )
    claims, _, _ = judge(replace(s4, table=s4.table.with_columns(action=renamed)))
    assert claims["one_step"].verdict == "UNTESTABLE"
    assert '"new"' in claims["one_step"].reason


@pytest.mark.parametrize(("wrong_depth", "verdict"), [(None, "SUPPORTED"), (2, "NOT_SUPPORTED")])
def test_behaviour_is_gated_in_each_condition(s4, wrong_depth, verdict):
    said = np.where(s4.depth == wrong_depth, "wrong", s4.table["state"].to_numpy())
    table = s4.table.with_columns(answer=pl.col("state"), model_answer=pl.Series(said.tolist()))
    claims, _, _ = judge(replace(s4, table=table))
    assert claims["behaviour"].verdict == verdict


def test_a_stratum_in_which_the_probe_fails_refuses_the_state(s4):
    hard = s4.is_test & (s4.depth == 0)
    latents = np.where(hard[:, None], s4.latents[::-1], s4.latents)
    table = s4.table.with_columns(tag_kind=pl.Series(np.where(hard, "hard", "easy").tolist()))
    data = replace(s4, table=table, latents=latents)
    assert judge(data)[0]["state_available"].verdict == "SUPPORTED"
    assert judge(data, strata=["tag_kind"])[0]["state_available"].verdict == "NOT_SUPPORTED"


def test_row_order_changes_no_figure():
    data = carried(*worlds.permutations(4), np.random.default_rng(2), noise=0.1)
    order = np.random.default_rng(0).permutation(len(data.state))
    assert judge(replace(data, table=data.table[order], latents=data.latents[order]))[1] == judge(data)[1]


def test_jittered_copies_of_a_few_noise_trees_in_every_split_are_repeats():
    rng = np.random.default_rng(0)
    data = worlds.grow(worlds.dihedral()[0], rng, trees=140)
    copied = data.tree % 7 * 10 + np.arange(1400) % 10
    latents = rng.standard_normal((70, 64))[copied] + 0.01 * rng.standard_normal((1400, 64))
    claims, metrics, _ = judge(
        replace(data, table=data.table.with_columns(data.table["action", "state"][copied]), latents=latents)
    )
    assert (claims["one_step"].verdict, metrics["one_step.steps"]) == ("UNTESTABLE", 0)


def test_a_gated_stratum_cannot_be_dropped_from_the_test_rows(s4):
    table = s4.table.with_columns(tag_kind=pl.Series(np.where((s4.depth == 0) & ~s4.is_test, "hard", "easy").tolist()))
    assert judge(replace(s4, table=table), strata=["tag_kind"])[0]["state_available"].verdict == "UNTESTABLE"
