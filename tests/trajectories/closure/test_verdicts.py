"""How closure's verdict is reached and explained: long words, intervals, scant data, angles and the rehearsal."""

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.audit.run import audit_run
from tests import families, worlds
from tests.families import FAMILIES, without_predictor
from tests.worlds import carried, judge, judge_closure

QUICK = {"record": False, "progress": False}


def make(name, seed=0):
    return FAMILIES[name].make(np.random.default_rng(seed))


def unmet(claims):
    return {made.name for part in claims["closure"].parts for made in claims[part].checks if not made.passed}


def test_an_error_that_grows_past_its_gate_diverges():
    claims, metrics, _ = judge_closure(make("swelling predictor"))
    (made,) = (made for made in claims["composition"].checks if not made.passed)
    assert (made.name, made.passed, claims["one_step"].verdict) == ("diverges", False, "SUPPORTED")
    assert metrics["word_error.3"] < 0.5 <= made.interval[0] <= metrics[f"word_error.{made.scope['length']}"]


def test_a_predictor_that_overflows_on_long_words_diverges_and_crashes_nothing():
    data = make("swelling predictor")
    swell = data["predictor"]
    data["predictor"] = lambda x, a: np.where(np.linalg.norm(x, axis=1, keepdims=True) > 1.7, np.inf, swell(x, a))
    claims, _, _ = judge_closure(data)
    assert (claims["closure"].verdict, unmet(claims)) == ("NOT_SUPPORTED", {"diverges"})


def test_a_gate_inside_the_interval_of_an_error_is_undecided():
    data = families.wheel(np.random.default_rng(0), noise=0.004)
    error = judge_closure(data)[1]["one_step.worst_action"]
    for share, verdict in ((0.99, "UNTESTABLE"), (1.01, "UNTESTABLE"), (0.5, "NOT_SUPPORTED")):
        assert judge_closure(data, gates={"one_step_error": share * error})[0]["closure"].verdict == verdict


def test_a_state_that_the_last_action_decides_is_untestable_though_the_paper_passes_it():
    claims, _, opened = judge(carried(*worlds.setters(), np.random.default_rng(0)))
    assert (claims["closure"].verdict, claims["closure"].paper_verdict) == ("UNTESTABLE", "SUPPORTED")
    assert (unmet(claims), opened.earlier["test"].caveats) == ({"last_action"}, {})


@pytest.mark.parametrize("error", ["relative", "nrmse"])
def test_every_gated_figure_of_the_headline_lies_in_its_interval(error):
    data = carried(*worlds.dihedral(), np.random.default_rng(0), noise=0.1)
    claims, _, _ = judge(data, error=error)
    checks = [made for part in claims["closure"].parts for made in claims[part].checks]
    assert {made.name for made in checks if made.interval is None} <= {
        *("probe_over_permuted", "beats_identity", "beats_random", "beats_translation", "beats_reversed"),
        "wild",
    }
    assert all(made.interval[0] - 1e-9 <= made.value <= made.interval[1] + 1e-9 for made in checks if made.interval)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("stored", ["", "stored"])
def test_exploring_rehearses_the_users_own_predictor_on_dev_and_spends_no_look(stored, home):
    found = {}
    for felt in (1.0, -5.0):
        data = families.double_well(np.random.default_rng(0), felt=felt, stored=bool(stored), force=3)
        found[felt] = latentcert.certify_closure(**data, unseal="never", progress=False)
        assert (found[felt].verdict, found[felt].unsealed, audit_run(found[felt].path).faults) == (
            "NOT_TESTED",
            False,
            [],
        )
    exact, garbage = (certificate.metrics for certificate in found.values())
    assert (exact["dev.closure"], garbage["dev.closure"]) == (1, 0)
    assert exact["dev.one_step.relative"] < 1e-9 < 0.5 < garbage["dev.one_step.relative"]
    assert not (home / "data").exists()


@pytest.mark.usefixtures("no_report")
def test_stored_predictions_of_the_test_rows_alone_are_enough_and_a_note_says_what_is_lost():
    data = carried(*worlds.dihedral(), np.random.default_rng(0), trees=50)
    predictions = np.where(data.is_test[:, None], data.latents, np.nan)
    certificate = latentcert.certify_closure(data.table, data.latents, predictions=predictions, **QUICK)
    assert certificate.claims["one_step"].verdict == "SUPPORTED"
    assert any("do not cover the dev rows" in note for note in certificate.notes)


@pytest.mark.usefixtures("no_report")
def test_the_first_finding_blames_the_world_only_where_the_true_state_fails_too():
    curved = {key: value for key, value in make("double well simulator, long steps").items() if key != "predictor"}
    for data, label in ((curved, "WORLD_NOT_AFFINE"), (make("wheel with a flickering column"), "WORLD_AFFINE")):
        certificate = latentcert.certify_closure(**data, **QUICK)
        findings = [finding for each in certificate.diagnostics.values() for finding in each.findings]
        assert (certificate.verdict, certificate.diagnostics["true_state"].label) == ("NOT_SUPPORTED", label)
        assert ("not affine" in max(findings, key=lambda finding: finding.weight).text) == (data is curved)


def test_numbers_and_labels_share_a_state():
    data = make("latch")
    places, shut = data["states"].reshape(-1, 2).T
    episode, step = np.indices(data["states"].shape[:2]).reshape(2, -1)
    keys = pl.Series(np.pad(data["actions"], ((0, 0), (1, 0)), constant_values=-1).ravel()).replace(-1, None)
    columns = {"episode": episode, "step": step, "action": keys, "state_place": places}
    table = pl.DataFrame(columns | {"state_latch": np.where(shut, "shut", "open").tolist()})
    arguments = {"observations": table, "representations": data["representations"].reshape(len(table), -1)}
    claims, metrics, _ = judge_closure(arguments)
    assert claims["closure"].verdict == "SUPPORTED"
    assert (metrics["one_step.captured.state_latch"], metrics["probe.state_latch"]) == (1, 1)
    with_units = table.with_columns(state_place=pl.format("{} m", "state_place"))
    with pytest.raises(latentcert.InputError, match="state_place"):
        judge_closure(arguments | {"observations": with_units})


def test_an_action_that_changes_the_state_and_not_the_latent_is_not_passed_over():
    data = make("cursor that obeys")
    keys = data["actions"]
    felt = families.play(lambda x, key: x + 0.15 * families.DIRECTIONS[key], data["states"][:, 0], keys)
    unfelt = families.play(lambda x, key: x + 0.15 * families.DIRECTIONS[key] * (key < 5)[:, None], felt[:, 0], keys)
    claims, _, _ = judge_closure(families.episodes(unfelt, keys, felt))
    assert claims["closure"].verdict == "NOT_SUPPORTED"
    assert '"state_2"' in claims["closure"].reason


def gliding(rng, episodes, steps, gain=1.0):
    pushes = rng.standard_normal((episodes, steps, 2))
    places = families.play(lambda x, push: 0.9 * x + push, 2 * rng.standard_normal((episodes, 2)), pushes)
    return families.episodes(places, pushes, places, predictor=lambda x, push: 0.9 * x + gain * push)


@pytest.mark.parametrize(("gain", "verdict"), [(1.0, "SUPPORTED"), (-1.0, "NOT_SUPPORTED")])
def test_a_few_long_episodes_get_a_verdict(gain, verdict):
    assert judge_closure(gliding(np.random.default_rng(0), 20, 200, gain))[0]["closure"].verdict == verdict


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(("low", "turn", "wrapped"), [(-np.pi, 2 * np.pi, False), (0, 360, False), (0, 360, True)])
def test_an_angle_is_read_on_its_circle_and_given_back_in_its_own_range(low, turn, wrapped):
    rng = np.random.default_rng(0)
    keys = rng.integers(3, size=(60, 12))
    radians = families.play(lambda x, key: x + 0.3 * key - 0.2, rng.uniform(0, 2 * np.pi, 60), keys)[..., None]
    angles = (radians * turn / (2 * np.pi) - low) % turn + low
    latents = angles if wrapped else families.embed(rng, np.cos(radians), np.sin(radians), noise=0.0)
    own = {"predictor": lambda x, key: (x + np.degrees(0.3 * key - 0.2)) % turn} if wrapped else {}
    certificate = latentcert.certify_closure(**families.episodes(latents, keys, angles, **own), **QUICK)
    assert certificate.verdict == "SUPPORTED"
    assert certificate.probe()(latents) == pytest.approx(angles, abs=1e-3)
    predictions = certificate.predictions()
    assert predictions["predicted_state_0"].to_numpy() == pytest.approx(predictions["state_0"].to_numpy(), abs=1e-3)


def test_a_number_that_cannot_be_read_is_not_called_an_angle():
    reason = judge_closure(make("counter that the latent lacks"))[0]["closure"].reason
    assert ('cannot read "state_6"' in reason, "angle" in reason) == (True, False)


@pytest.mark.parametrize("copies", [False, True])
def test_where_test_starts_repeat_training_ones_the_reason_says_so(copies):
    rng = np.random.default_rng(0)
    if copies:
        data = {name: np.tile(each[:3], (30, 1, 1)) for name, each in without_predictor(gliding(rng, 3, 12)).items()}
    else:
        keys = rng.integers(2, size=(90, 12))
        places = families.play(lambda place, key: (place + key + 1) % 5, rng.integers(5, size=90), keys)
        data = families.episodes(np.eye(5)[places], keys, places)
    claims, _, _ = judge_closure(data)
    assert (claims["closure"].verdict, claims["state_available"].verdict) == ("UNTESTABLE", "SUPPORTED")
    assert "repeat a train or dev start" in claims["closure"].reason


def test_a_nearly_constant_label_that_is_coded_exactly_can_be_read():
    rng = np.random.default_rng(0)
    keys = rng.integers(2, size=(100, 10))
    dial = families.play(lambda place, key: (place + key + 1) % 5, rng.integers(5, size=100), keys)
    lit = (np.arange(100)[:, None] % 6 == 0) & (np.arange(11) == 10)
    latents = np.dstack([np.eye(5)[dial], lit, np.tile(rng.standard_normal((100, 1, 2)), (1, 11, 1))])
    claims, metrics, _ = judge_closure(families.episodes(latents, keys, np.array([*"abcde"])[np.dstack([dial, lit])]))
    assert (claims["state_available"].verdict, metrics["probe.state_1"]) == ("SUPPORTED", 1)


def hopping(rng, episodes, steps, odds):
    """Each key turns and shifts a point in its own way."""
    turns, shifts = np.linalg.qr(rng.standard_normal((len(odds), 3, 3)))[0], rng.standard_normal((len(odds), 3))

    def hop(x, key):
        return 0.8 * (turns[key] @ x[..., None])[..., 0] + shifts[key]

    keys = rng.choice(len(odds), (episodes, steps), p=np.divide(odds, sum(odds)))
    places = families.play(hop, rng.standard_normal((episodes, 3)), keys)
    return families.episodes(places, keys, places, predictor=hop)


@pytest.mark.parametrize(("ignored", "verdict"), [(None, "SUPPORTED"), (4, "NOT_SUPPORTED")])
def test_an_action_that_few_test_episodes_take_can_refute_and_blocks_nothing(ignored, verdict):
    data = hopping(np.random.default_rng(0), 100, 10, [1, 1, 1, 1, 0.1])
    hop = data["predictor"]
    claims, _, _ = judge_closure(data | {"predictor": lambda x, key: x if key == ignored else hop(x, key)})
    assert claims["closure"].verdict == verdict
    assert [made.name for made in claims["one_step"].checks if made.scope == {"action": "4"}] == ["error"]


@pytest.mark.usefixtures("no_report")
def test_maps_with_too_few_training_steps_refute_nothing():
    data = without_predictor(hopping(np.random.default_rng(0), 50, 4, [1] * 40))
    certificate = latentcert.certify_closure(**data, protocol={"diagnostics": []}, **QUICK)
    assert (certificate.claims["one_step"].verdict, certificate.verdict) == ("UNTESTABLE", "UNTESTABLE")
    assert "training steps" in certificate.claims["closure"].reason
    assert any("training steps" in note for note in certificate.notes)


@pytest.mark.parametrize("forgets", [False, True])
def test_a_representation_that_ignores_a_repeated_action_does_not_pass_from_roots(forgets):
    rng, swaps = np.random.default_rng(0), np.array([[1, 0, 2], [0, 2, 1], [2, 1, 0]])
    actions = rng.integers(3, size=(900, 2))
    states = families.play(lambda cup, swap: swaps[swap, cup], rng.integers(3, size=900), actions)
    held = states.copy()
    held[:, 2] = np.where(forgets & (actions[:, 0] == actions[:, 1]), states[:, 1], states[:, 2])
    latents = families.embed(rng, np.eye(3)[held], np.repeat(0.3 * rng.normal(size=(900, 1, 5)), 3, axis=1))
    claims, _, _ = judge_closure(families.episodes(latents, actions, states), protocol={"sources": "roots"})
    assert (claims["closure"].verdict == "SUPPORTED") != forgets, claims["closure"].reason
