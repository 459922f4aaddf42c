"""Reasons, findings, notes and methods say what is true of the data."""

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.report.text import pairs_text
from tests import families, sensors, worlds
from tests.small_runs import closure_run

pytestmark = pytest.mark.usefixtures("no_report")


def methods(certificate):
    return (certificate.path / "dossier.json").read_text("utf-8")


def cursor():
    return families.cursor(np.random.default_rng(0), obeys=True)


def drifting(context, taken):
    return context[:, -1:] + np.cumsum(0.15 * families.DIRECTIONS[taken], axis=1)


def test_methods_give_the_sizes_the_standing_and_whether_the_test_rows_were_opened(tmp_path):
    sealed, first, second = (
        methods(closure_run(tmp_path / name, **options))
        for name, options in {"a": {"unseal": "never"}, "b": {}, "c": {"gates": {"probe": 0.9}}}.items()
    )
    assert "splits held 60, 20 and 20 units" in first
    assert ["no test row was scored" in text for text in (sealed, first, second)] == [True, False, False]
    assert ["so it is exploratory" in text for text in (sealed, first, second)] == [False, False, True]


def test_a_pass_names_the_action_that_it_leaves_out():
    data = worlds.carried(*worlds.with_no_op(), np.random.default_rng(0), width=12)
    claims = latentcert.certify_closure(data.table, data.latents, protocol={"diagnostics": []}).claims
    assert claims["closure"].verdict == "SUPPORTED" and 'leave out "wait"' in claims["closure"].reason


def test_too_few_steps_are_not_blamed_on_the_world():
    rng = np.random.default_rng(0)
    moves, keys = np.array([rng.permutation(40) for _ in range(20)]), rng.integers(20, size=(100, 4))
    states = families.play(lambda state, key: moves[key, state], rng.integers(40, size=100), keys)
    latents = np.eye(40)[states] + 0.05 * rng.standard_normal((100, 5, 40))
    certificate = latentcert.certify_closure(
        latents, actions=keys, states=states, protocol={"diagnostics": ["true_state"]}
    )
    (finding,) = certificate.diagnostics["true_state"].findings
    assert "may be too few" in finding.text and finding.advice == "Record more episodes."


def test_a_rollout_that_recovers_is_refused_at_its_early_failure():
    data = cursor() | {"representations": cursor()["states"]}

    def stumbling(context, taken):
        return drifting(context, taken) + 0.3 * (np.arange(taken.shape[1]) == 0)[:, None]

    claim = latentcert.score_rollout(**data, model=stumbling).claims["state_change"]
    assert claim.verdict == "NOT_SUPPORTED" and claim.reason.startswith("At step 1 the model misses")


def test_episodes_too_short_for_the_horizon_are_named_before_a_look_is_spent():
    data, lengths = cursor(), np.where(np.arange(120) % 6, 6, 13)
    certificate = latentcert.certify_rollout(**data, lengths=lengths, horizon=10, unseal="never")
    assert any("test units have the 11 frames" in note for note in certificate.notes)
    assert "test units last to step 6" in " ".join(certificate.notes)


def test_a_boolean_column_of_the_state_is_a_label():
    data = cursor()
    table, latents = worlds.as_table(data["representations"], data["actions"], data["states"])
    score = latentcert.score_closure(pl.DataFrame(table).with_columns(state_east=pl.col("state_0") > 0), latents)
    assert 'as labels: "state_east"' in score.notes[0]


def test_a_useless_third_sensor_is_named_and_the_pairs_are_given():
    rng = np.random.default_rng(0)
    data = sensors.related(rng) | {"smell": sensors.unrelated(rng)["sound"]}
    sealed, opened = (latentcert.certify_substitution(data, unseal=unseal) for unseal in ("if-ready", "always"))
    reasons = [each.claims["substitution"].reason for each in (sealed, opened)]
    assert all('The sensor "smell"' in reason and 'differ in "touch"' in reason for reason in reasons)
    assert ['unseal = "always"' in reason for reason in reasons] == [True, False]
    assert pairs_text(opened).startswith("SUPPORTED: sound with touch.")
