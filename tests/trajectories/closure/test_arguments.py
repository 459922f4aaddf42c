"""Actions with arguments: maps from shared parts, and the claim on combinations that training never had."""

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.inputs.observations import Observations
from latentcert.trajectories.closure.sites import Fitted
from tests.beakers import Beakers
from tests.worlds import judge_closure, judge_rollout

WORLD = Beakers(beakers=5, verbs=("pour", "swap", "level"), width=10)


def verdicts(claims):
    return claims["closure"].verdict, claims["combinations"].verdict


@pytest.fixture(scope="module")
def poured():
    return judge_closure(WORLD.play(300, held_out=True).table())


def test_combinations_that_only_the_test_rows_have_are_predicted(poured):
    claims, metrics, _ = poured
    assert verdicts(claims) == ("SUPPORTED", "SUPPORTED")
    assert metrics["combinations.error"] < 0.15
    assert metrics["combinations.captured"] > 0.95
    assert 'that train lacks are left to the claim "combinations"' in claims["closure"].reason
    checked = {made.scope.get("action") for made in claims["one_step"].checks}
    assert {"verb=pour", "source=3", "target=0"} <= checked


def test_held_out_combinations_that_behave_differently_fail_that_claim_alone():
    claims, metrics, _ = judge_closure(WORLD.play(300, held_out=True, odd=True).table())
    assert verdicts(claims) == ("SUPPORTED", "NOT_SUPPORTED")
    assert metrics["combinations.captured"] < 0.5
    assert {"error", "captured"} <= {made.name for made in claims["combinations"].checks if made.passed is False}


def with_last_steps(change):
    """A study whose held-out combinations are taken last in the test episodes, with `change` made to those steps."""
    played = WORLD.play(1500, steps=1, held_out=True)
    taken = np.column_stack([each[:, 0] for each in played.actions.values()])
    marked = [(WORLD.verbs[verb], str(a), str(b)) for verb, a, b in WORLD.every[WORLD.marked] if a != b]
    change(played, [(taken == each).all(axis=1) for each in marked])
    return judge_closure(played.table())[0]


@pytest.mark.slow
def test_a_representation_that_follows_the_usual_rule_where_the_world_does_not_fails():
    def change(played, marked):
        rows = np.any(marked[:4], axis=0)
        played.amounts[rows, 1] = 2 * played.amounts[rows, 0] - played.amounts[rows, 1]

    claims = with_last_steps(change)
    assert {made.name for made in claims["combinations"].checks if made.passed is False} == {"true_change"}


@pytest.mark.slow
def test_one_held_out_combination_that_does_nothing_is_named():
    def change(played, marked):
        for each in (played.amounts, played.latents):
            each[marked[0], 1] = each[marked[0], 0]

    claim = with_last_steps(change)["combinations"]
    assert claim.verdict == "NOT_SUPPORTED"
    assert [made.name for made in claim.checks if made.passed is False and "action" in made.scope] == ["error"]


def test_a_search_that_too_few_steps_would_cut_short_is_refused():
    with pytest.raises(latentcert.InputError, match="needs 30 training steps of each"):
        latentcert.certify_closure(**WORLD.play(300).table(), protocol={"subspace": "closed"})


def test_a_verb_in_the_column_action_is_refused_and_a_second_name_for_it_is_not():
    study = WORLD.play(20).table()
    table = study["observations"].rename({"action_verb": "action"})
    with pytest.raises(latentcert.InputError, match='rename "action" to "action_verb"'):
        Observations.read(table, "the table", 0)
    table = table.drop("action_source", "action_target").with_columns(action_id=pl.col("action").rank("dense"))
    assert Observations.read(table, "the table", 0).rows["action"].n_unique() == 4


@pytest.mark.slow
def test_no_step_of_a_held_out_combination_reaches_its_map_and_its_own_steps_still_serve_the_headline():
    def held_out_maps(opened):
        fit = Fitted.from_bundle(opened.fitted).sites["latent"]
        return {action: each.displacement.matrix for (action,), each in fit.maps["held_out"].items()}

    # Each tree is one step, so that changing an end changes no start.
    study = WORLD.play(3000, steps=1).table()
    claims, _, opened = judge_closure(study)
    maps = held_out_maps(opened)
    assert (claims["combinations"].verdict, len(maps)) == ("SUPPORTED", 15)

    label = pl.format("verb={}, source={}, target={}", "action_verb", "action_source", "action_target")
    ends = study["observations"].select(label.is_in(list(maps)).fill_null(False)).to_series().to_numpy()
    table, latents = study["observations"], study["representations"].copy()
    amounts = table.select("^state_.*$").to_numpy(writable=True)
    change = amounts[np.flatnonzero(ends) - 1, ::-1] - amounts[ends]
    amounts[ends] += change
    latents[ends] += change @ WORLD.mix[:5]
    table = table.with_columns(pl.Series(f"state_{index}", each) for index, each in enumerate(amounts.T))
    claims, _, opened = judge_closure({"observations": table, "representations": latents})
    assert all(np.array_equal(maps[action], matrix) for action, matrix in held_out_maps(opened).items())
    assert (claims["one_step"].verdict, claims["combinations"].verdict) == ("SUPPORTED", "NOT_SUPPORTED")


@pytest.mark.slow
def test_held_out_combinations_that_do_nothing_test_nothing():
    world = Beakers(beakers=5, verbs=("pour", "swap", "level"), width=10)
    world.marked = world.every[:, 1] == world.every[:, 2]
    claims, metrics, _ = judge_closure(world.play(300, held_out=True).table())
    assert (verdicts(claims), metrics["combinations.held_out"]) == (("SUPPORTED", "UNTESTABLE"), 0)


@pytest.mark.slow
def test_a_predictor_is_judged_on_combinations_that_the_open_rows_lack_and_a_rare_wrong_one_is_named():
    def wrong(h, action):
        return h if action == {"verb": "swap", "source": 3, "target": 1} else WORLD.predictor(h, action)

    claims, _, _ = judge_closure(WORLD.play(300, held_out=True).table() | {"predictor": WORLD.predictor})
    assert verdicts(claims) == ("SUPPORTED", "SUPPORTED")
    claims, metrics, _ = judge_closure(WORLD.play(400).arrays() | {"predictor": wrong})
    assert (claims["closure"].verdict, metrics["combinations.held_out"]) == ("NOT_SUPPORTED", 0)
    assert "verb=swap, source=3, target=1" in {c.scope.get("action") for c in claims["one_step"].checks if not c.passed}


def test_a_world_model_gets_a_dictionary_and_its_fault_is_told_by_the_verb():
    def model(context, actions):
        assert [(name, each.dtype.kind) for name, each in actions.items()] == list(
            zip(episodes.actions, "Uii", strict=True)
        )
        first = {name: each[:, 0] for name, each in actions.items()}
        return WORLD.predictor(context[:, 0], first | {"verb": np.char.replace(first["verb"], "level", "swap")})[
            :, None
        ]

    episodes = WORLD.play(150)
    claims, _, _ = judge_rollout(episodes.arrays() | {"model": model, "horizon": 1})
    failed = [made for claim in claims.values() for made in claim.checks if made.passed is False]
    assert any('"verb" is "level"' in made.scope.get("where", "") for made in failed)


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_run_gives_the_map_of_any_combination(tmp_path):
    episodes = WORLD.play(300, held_out=True)
    maps = latentcert.certify_closure(**episodes.table(), out=tmp_path).maps()
    h = WORLD.play(20).latents[:, 0]
    for verb, source, target in set(zip(*(each.ravel() for each in episodes.actions.values()), strict=True)):
        exact = WORLD.predictor(h, {"verb": verb, "source": source, "target": target})
        assert np.abs(maps[f"verb={verb}, source={source}, target={target}"](h) - exact).mean() < 0.1
