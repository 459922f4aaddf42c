"""Closure on actions with arguments, in the synthetic world of beakers."""

import shutil

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.audit.closure.arguments import held_out
from latentcert.audit.run import audit_run
from tests.audit.forging import (
    bundle,
    certificate,
    edit,
    edit_array,
    edit_table,
    facts,
    first,
    forge_check,
    nudge,
    rewrite_all,
)
from tests.beakers import Beakers

WORLD = Beakers(beakers=4, verbs=("pour", "swap", "level"), width=10)
MAPS = ["facts", "sites", "latent", "maps"]
WRONG = "verb=pour, source=0, target=1"


def certify(out, study, **protocol):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("latentcert.report.files.report_files", lambda *_: {"report.html": "<!doctype html>"})
        latentcert.certify_closure(**study, out=out, protocol={"diagnostics": []} | protocol)
    return out


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """One combination ends at random, so that the search names it."""
    played = WORLD.play(2500, steps=1)
    verb, source, target = (each[:, 0] for each in played.actions.values())
    wrong = (verb == "pour") & (source == 0) & (target == 1)
    jolt = 3 * np.random.default_rng(0).standard_normal((wrong.sum(), 4))
    played.amounts[wrong, 1] += jolt
    played.latents[wrong, 1] += jolt @ WORLD.mix[:4]
    return certify(tmp_path_factory.mktemp("beakers") / "run", played.table())


@pytest.fixture
def run(honest, tmp_path):
    return shutil.copytree(honest, tmp_path / "run")


def missed(run, *faults):
    """Those of the faults, each a list of words, that the audit does not find once the traces are covered."""
    rewrite_all(run)
    found = audit_run(run).faults
    return [words for words in faults if not any(all(word in fault for word in words) for fault in found)]


def from_parts(run, kind):
    """The place and entry of the first map of a moving combination that has that kind and no penalty."""
    site = facts(bundle(run, "fitted"))["sites"]["latent"]
    return next(
        (place, each)
        for place, each in enumerate(site["maps"])
        if (each["kind"], each["penalty"]) == (kind, None) and each["word"][0] not in site["left_out"]
    )


def test_an_honest_run_passes_and_says_what_it_took_on_trust(honest):
    audit, stored = audit_run(honest), certificate(honest)
    assert audit.faults == []
    names = [f"combinations.{name}" for name in ("held_out", "error", "captured")]
    assert [audit.recomputed[name] for name in names] == pytest.approx([stored["metrics"][name] for name in names])
    assert {"verb=pour", WRONG} <= {check["scope"].get("action") for check in stored["claims"]["one_step"]["checks"]}
    assert any("shared parts" in sentence for sentence in audit.not_verified)


def test_forged_maps(run):
    for kind in ("action", "held_out"):
        edit_array(bundle(run, "fitted"), from_parts(run, kind)[1]["displacement"]["bias"], lambda bias: bias + 1e-3)
    faults = ["action map", "dev errors"], ["table steps/", "column map"], ["table held_out/", "column map"]
    assert missed(run, *faults) == []


def test_forged_rows_checks_and_verdicts(run):
    for column in ("moved", "read_0"):
        edit_table(bundle(run, "scored", "test"), "held_out/latent", first(column, nudge))
    forge_check(run, "one_step", "error", lambda _: [], {"action": WRONG})
    forge_check(run, "one_step", "beats_random", lambda check: [check | {"value": 0.04}], {"action": "source=2"})
    forge_check(run, "combinations", "captured", lambda check: [check | {"interval": [0.999, 1.0]}])
    forge_check(run, "combinations", "true_change", lambda check: [check | {"value": check["value"] - 1e-3}])
    edit(run / "certificate.json", ["claims", "combinations", "verdict"], "SUPPORTED")
    faults = [
        ["table held_out/", "column moved"],
        ["table held_out/", "column read_0"],
        [WRONG, "is missing"],
        ["beats_random", "source=2", "recomputed"],
        ["captured", "of combinations", "interval"],
        ["true_change", "of combinations", "recomputed"],
        ["certificate.json", "combinations", "verdict"],
    ]
    assert missed(run, *faults) == []


def test_another_combination_in_place_of_a_held_out_one(run):
    place, entry = from_parts(run, "held_out")
    edit(bundle(run, "fitted") / "bundle.json", [*MAPS, place, "word"], [WRONG])
    assert missed(run, ["held_out map", entry["word"][0], "is missing"]) == []


@pytest.mark.slow
def test_a_control_with_a_penalty_that_its_own_steps_do_not_choose(run):
    word, maps = from_parts(run, "action")[1]["word"], facts(bundle(run, "fitted"))["sites"]["latent"]["maps"]
    place = [(each["kind"], each["word"]) for each in maps].index(("random", word))
    edit(bundle(run, "fitted") / "bundle.json", [*MAPS, place, "penalty"], 1e3)
    assert missed(run, ["random map", "dev selects"]) == []


@pytest.mark.slow
def test_a_predictor_on_combinations_that_only_the_test_rows_have(tmp_path):
    world = Beakers(beakers=5, verbs=WORLD.verbs, width=10)
    study = world.play(300, held_out=True).table() | {"predictor": world.predictor, "gates": {"models": 3}}
    run = certify(tmp_path / "run", study)
    assert certificate(run)["claims"]["combinations"]["verdict"] == "SUPPORTED"
    assert audit_run(run).faults == []
    edit_array(bundle(run, "scored", "test"), "predicted/held_out", nudge)
    assert missed(run, ["table held_out/", "column map"]) == []


@pytest.mark.slow
def test_blanks_a_verb_that_training_lacks_and_too_few_steps(tmp_path):
    study = Beakers(beakers=5, verbs=WORLD.verbs, width=10).play(200).table()
    verb, late = pl.col("action_verb"), (pl.col("split") == "test") & (pl.col("action_source") == 0)
    study["observations"] = study["observations"].with_columns(
        action_verb=pl.when(late & (verb == "pour")).then(pl.lit("tip")).otherwise(verb),
        action_target=pl.when(~(late & (verb == "swap"))).then("action_target"),
    )
    run = certify(tmp_path / "run", study, error="nrmse")
    scopes = {check["scope"].get("action", "") for check in certificate(run)["claims"]["one_step"]["checks"]}
    assert any(scope.startswith("verb=tip, ") for scope in scopes)
    assert audit_run(run).faults == []


def test_which_combinations_are_held_out():
    values = {f"{a}{b}": [f"a={a}", f"b={b}"] for a in range(5) for b in range(5)}
    trained = [label for label in values if label[0] != "4" and label != "00"]
    assert held_out(values, trained, [], 0) == ["00"]
    assert len(held_out(values, trained, trained, 0)) == 5
    # The value a=1 must keep three of its five combinations.
    assert len(held_out(values, trained, [label for label in trained if label[0] == "1"], 0)) == 1 + 2
