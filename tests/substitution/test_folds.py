"""Cross-fitting: what it can judge, what no fit may see, and what it does to the holdout."""

import json

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert import InputError
from latentcert.stored.run import StoredRun
from tests import sensors
from tests.sensors import judge, related, shared_latent, unrelated
from tests.substitution.conftest import FOLDS, PANELS, SEEDS, named, verdict

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize("seed", SEEDS)
def test_thirty_entities_are_too_few_for_one_split_and_enough_for_five_folds(seed):
    rng = np.random.default_rng(seed)
    assert verdict(data := related(rng, 30)) == "UNTESTABLE"
    assert verdict(data, protocol=FOLDS) == "SUPPORTED"
    assert verdict(unrelated(rng, 30), protocol=FOLDS) != "SUPPORTED"


@pytest.mark.slow
def test_no_entity_is_scored_by_a_fit_that_saw_it_or_its_group(rng):
    data, entities = related(rng, 40), named(group=[f"g{index // 2}" for index in range(40)])

    def changed(kind, rows):
        """The errors that move when these entities' responses to the panels do. Only a fit reads those."""
        other = {name: values.copy() for name, values in data.items()}
        other["touch"][rows, :6, 1] += 50 * kind
        protocol = FOLDS | PANELS | {"ridge": 1.0}  # So that dev chooses nothing.
        errors = judge(other, entities, protocol=protocol)[2].earlier["test_responses"].tables["errors"]
        return errors.filter(modality="sound", panel=0)

    before = changed(0, [])
    assert sorted(before["entity"]) == sorted(entities["entity"])
    assert before.group_by("group").agg(pl.col("fold").n_unique())["fold"].max() == 1
    for row in (0, 13):
        moved = (changed(1, [row])["error"] - before["error"]).abs() > 1e-9
        fold = before.filter(entity=str(row))["fold"][0]
        # Its own fold tests it, and the one before has it as dev.
        assert set(before.filter(~moved)["fold"]) == {fold, (fold - 1) % 5}


def test_each_fold_gives_the_errors_of_a_plain_study_with_that_split(rng):
    data = related(rng, 40)
    claims, metrics, opened = judge(data, protocol=FOLDS | PANELS)
    pooled = opened.earlier["test_responses"].tables["errors"]
    folds = dict(pooled.select("entity", "fold").rows())
    splits = [{2: "test", 3: "dev"}.get(folds[str(index)], "train") for index in range(40)]
    alone = judge(data, named(split=splits), protocol=PANELS)[2].earlier["test_responses"].tables["errors"]
    assert pooled.filter(fold=2)["error"].to_list() == pytest.approx(alone["error"].to_list())
    branch = pooled.filter(modality="touch", panel=1)
    assert metrics["nmmse.test.touch.1"] == pytest.approx(branch["error"].sum() / branch["population"].sum())
    assert metrics["nmmse.test.touch.1.low"] < metrics["nmmse.test.touch.1"] < metrics["nmmse.test.touch.1.high"]
    assert '"touch" explains' in claims["substitution"].reason


@pytest.mark.slow
def test_folds_spend_the_look_and_all_else_works(rng, cli, tmp_path):
    data = related(rng, 30)
    certificate = latentcert.certify_substitution(data, protocol=FOLDS, out=tmp_path / "run")
    assert latentcert.certify_substitution(data, out=tmp_path / "plain").standing == "outcome_aware"
    methods = json.loads((certificate.path / "dossier.json").read_text())["methods"]
    assert ("5 folds" in methods, "before the test" in methods) == (True, False)
    chart = certificate.chart()
    responses = data["touch"][:, [int(query) for query in chart.queries], 1]
    assert chart(responses).mean(axis=0) == pytest.approx(0, abs=1e-9)
    assert StoredRun(certificate.path).bundle("fitted").arrays["chart/axes"].shape[1] == chart.rank >= 3
    found = json.loads(cli("calibrate", certificate.path, "--trials", 3, "--power-trials", 1, "--json")[1])
    assert (found["null"]["passes"], found["power"][0]["passes"]) == (0, 1)


def _with_splits(given):
    return named(split=["train"] * 30 + ["dev"] * 10 + ["test"] * 10) if given else None


@pytest.mark.parametrize("split_column", [True, False])
def test_exploring_with_folds_is_refused_and_leaves_the_holdout_unspent(split_column, rng, tmp_path, home):
    data, entities = related(rng, 50), _with_splits(split_column)
    with pytest.raises(InputError, match=r"fits on every entity.*leave out protocol\.folds"):
        latentcert.certify_substitution(data, entities, protocol=FOLDS, unseal="never", out=tmp_path / "explore")
    assert not [*tmp_path.rglob("frozen.json"), *home.rglob("looks")]
    latentcert.certify_substitution(data, entities, unseal="never", out=tmp_path / "explore")
    final = latentcert.certify_substitution(data, entities, protocol=FOLDS, out=tmp_path / "final")
    assert (final.verdict, final.standing) == ("SUPPORTED", "first_look")


@pytest.mark.parametrize("command", ["check", "freeze", "run"])
def test_every_command_refuses_to_explore_a_sweep_of_folds(command, rng, cli, tmp_path, home):
    study = sensors.write(tmp_path / "files", shared_latent(rng))
    study.write_text(study.read_text() + '[[sweep]]\n"protocol.folds" = [3, 4]\n')
    out = [] if command == "check" else ["--out", tmp_path / "run"]
    status, _, message = cli(command, study, "--set", "unseal=never", *out)
    assert (status, "cannot keep a holdout" in message) == (2, True)
    assert not [*tmp_path.rglob("frozen.json"), *home.rglob("looks")]


def test_a_check_before_the_run_says_that_folds_open_the_entities_marked_test(rng, cli, tmp_path):
    status, *said = cli("check", sensors.write(tmp_path, shared_latent(rng)), "--set", "protocol.folds=5")
    assert (status, "A split column is not used" in " ".join("".join(said).split())) == (0, True)


def test_folds_spend_the_look_even_where_development_fails(rng, tmp_path):
    data, entities = unrelated(rng, 50), _with_splits(True)
    refused = latentcert.certify_substitution(data, entities, protocol=FOLDS, out=tmp_path / "folds")
    assert (refused.verdict, any("those marked test too" in note for note in refused.notes)) == ("NOT_TESTED", True)
    assert latentcert.certify_substitution(data, entities, out=tmp_path / "plain").standing == "outcome_aware"
