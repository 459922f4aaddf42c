"""What stands beside closure's verdict: caveats, intervals, the rehearsal on dev, and the reference `true_state`."""

import html

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.audit.run import audit_run
from tests import families, worlds
from tests.families import FAMILIES
from tests.worlds import carried, judge, judge_closure

QUICK = {"record": False, "progress": False}


def make(name, seed=0):
    return FAMILIES[name].make(np.random.default_rng(seed))


def caveats(judged):
    return set(judged[2].earlier["test"].caveats)


def test_a_clear_pass_and_a_clear_refusal_have_no_caveat():
    assert caveats(judge_closure(make("cursor that obeys"))) == set()
    assert caveats(judge_closure(make("paddle with a frozen block"))) == set()


def test_an_error_that_grows_past_its_gate_diverges():
    judged = judge_closure(make("swelling predictor"))
    assert caveats(judged) == {"diverges"}
    assert judged[1]["word_error.3"] < 0.5 <= max(v for name, v in judged[1].items() if name.startswith("word_error"))


def test_a_predictor_that_overflows_on_long_words_diverges_and_crashes_nothing():
    data = make("swelling predictor")
    swell = data["predictor"]
    data["predictor"] = lambda x, a: np.where(np.linalg.norm(x, axis=1, keepdims=True) > 1.7, np.inf, swell(x, a))
    judged = judge_closure(data)
    assert (judged[0]["closure"].verdict, caveats(judged)) == ("SUPPORTED", {"diverges"})


@pytest.mark.parametrize(("share", "verdict"), [(1.01, "SUPPORTED"), (0.99, "NOT_SUPPORTED")])
def test_a_verdict_within_the_interval_of_its_gate_is_borderline(share, verdict):
    data = families.wheel(np.random.default_rng(0), noise=0.004)
    error = judge_closure(data)[1]["one_step.worst_action"]
    judged = judge_closure(data, gates={"one_step_error": share * error})
    assert (judged[0]["closure"].verdict, caveats(judged)) == (verdict, {"borderline"})


def test_a_close_check_does_not_make_a_clear_refusal_borderline():
    data = families.wheel(np.random.default_rng(0), noise=0.004)
    gates = {"one_step_error": 0.99 * judge_closure(data)[1]["one_step.worst_action"], "composition_error": 1e-4}
    assert caveats(judge_closure(data, gates=gates)) == set()


@pytest.mark.parametrize("error", ["relative", "nrmse"])
def test_every_gated_figure_of_the_headline_lies_in_its_interval(error):
    data = carried(*worlds.setters(), np.random.default_rng(0), noise=0.1)
    claims, _, _ = judge(data, error=error)
    checks = [made for part in claims["closure"].parts for made in claims[part].checks]
    assert {made.name for made in checks if made.interval is None} <= {
        *("probe_over_permuted", "beats_identity", "beats_random", "beats_translation", "beats_reversed"),
        "guard_missed",
    }
    assert all(made.interval[0] - 1e-9 <= made.value <= made.interval[1] + 1e-9 for made in checks if made.interval)


@pytest.mark.slow
def test_caveats_stand_wherever_the_headline_does(tmp_path, cli):
    data = carried(*worlds.setters(), np.random.default_rng(0), trees=50)
    data = worlds.replace(data, table=data.table.with_columns(answer="state", model_answer=pl.lit("0")))
    study = data.write(tmp_path / "files")
    _, terminal, _ = cli("run", study, "--out", tmp_path / "run")
    certificate = latentcert.load(tmp_path / "run")
    assert (certificate.verdict, set(certificate.caveats)) == ("SUPPORTED", {"last_action", "behaviour"})
    _, table, warnings = cli("compare", tmp_path / "run", "--out", tmp_path / "compared.html")
    places = [
        *(terminal, warnings, str(certificate), repr(certificate), html.unescape(certificate._repr_html_())),
        *(html.unescape((tmp_path / name).read_text()) for name in ("compared.html", "run/report.html")),
        *((tmp_path / "run" / name).read_text() for name in ("certificate.json", "methods.txt", "tables/claims.csv")),
    ]
    for place in places:
        assert all(text in " ".join(place.split()) for text in certificate.caveats.values())
    assert "last_action" in table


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
    assert [made.scope for made in claims["one_step"].checks if not made.passed] == [{"action": "5"}]
    assert claims["closure"].verdict == "UNTESTABLE"
