"""`compare` sets runs side by side, and pairs them on what they share."""

import json
import shutil

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.stored.run import StoredRun
from tests import families
from tests.small_runs import closure_run, substitution_run
from tests.stored.answers import finished_runs

pytestmark = pytest.mark.usefixtures("no_report")


def test_compare_pairs_shared_items_and_warns_of_what_differs(cli, tmp_path):
    clean, noisy = closure_run(tmp_path / "clean"), closure_run(tmp_path / "noisy", 0.3, gates={"probe": 0.7})
    status, printed, errors = cli("compare", clean.path, noisy.path, "--json", "--out", tmp_path / "page.html")
    found = json.loads(printed)
    (name, items, units, difference, low, high, p) = found["paired"]["rows"][0]
    assert (status, name, items, units, p) == (0, "noisy", 180, 20, pytest.approx(2 / 10_000))
    assert low < difference < high
    assert difference == pytest.approx(
        noisy.metrics["one_step.relative"] - clean.metrics["one_step.relative"], rel=0.05
    )
    assert 'their gates: "probe"' in errors and "their data" not in errors
    assert "one_step.relative" in (tmp_path / "page.html").read_text()
    assert cli("compare", clean.path, "--out", clean.path / "page.html")[0] == 2
    assert cli("compare", clean.path, substitution_run(tmp_path / "other").path)[0] == 2


def test_compare_takes_certificates_and_folders_and_writes_only_when_asked(tmp_path, monkeypatch):
    run, noisier = closure_run(tmp_path / "run"), closure_run(tmp_path / "noisier", noise=0.2)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    comparison = latentcert.compare([run, noisier.path])
    assert comparison.paired.rows[0][0] == "noisier" and comparison.paired.rows[0][4] > 0
    assert "Paired differences" in str(comparison) and not list((tmp_path / "here").iterdir())
    with pytest.raises(latentcert.InputError, match="Give a list"):
        latentcert.compare(str(run.path))


def walker(out, drift=0.0, scale=1.0, episodes=0, **options):
    """A rollout run on a walk of unit steps, whose latent is `scale` times its place. The model drifts each step.

    The run's loss after k steps is therefore (k · drift / the training places' SD)² from every start.
    """
    rng = np.random.default_rng(episodes)
    moves = rng.choice([-1.0, 1.0], size=(50, 6, 1))
    places = families.play(np.add, rng.standard_normal((50, 1)), moves)
    return latentcert.certify_rollout(
        scale * places,
        actions=moves,
        states=places,
        predictor=lambda h, move: h + scale * (move + drift),
        out=out,
        protocol={"diagnostics": []},
        **options,
    )


def loss_of_one_step(run, drift):
    return drift**2 / np.var(np.asarray(run.latents("train")))


def test_checkpoints_on_the_same_episodes_do_not_differ_in_their_data_and_are_paired(tmp_path):
    early, late = walker(tmp_path / "early", horizon=2), walker(tmp_path / "late", 0.1, scale=3.0, horizon=2)
    comparison = latentcert.compare([early, late])
    assert [warning for warning in comparison.warnings if "caveat" not in warning] == []
    # Ten test episodes of seven frames have five starts each.
    assert comparison.paired.rows[0][:4] == ["late", 50, 10, pytest.approx(4 * loss_of_one_step(early, 0.1), rel=1e-3)]


def test_other_episodes_under_the_same_ids_differ_in_their_data_and_are_not_paired(tmp_path):
    comparison = latentcert.compare([walker(tmp_path / name, episodes=n, horizon=2) for n, name in enumerate("ab")])
    assert "b and a differ in their data." in comparison.warnings and comparison.paired.rows == []


def test_two_horizons_are_paired_on_the_same_starts_at_the_last_step_that_both_have(tmp_path):
    short, long = walker(tmp_path / "short", horizon=2), walker(tmp_path / "long", 0.1, horizon=4)
    for runs, sign in (([short, long], 1), ([long, short], -1)):
        comparison = latentcert.compare(runs)
        # Five starts of each test episode have two steps to follow, whether or not they last to the longer horizon.
        expected = pytest.approx(sign * 4 * loss_of_one_step(short, 0.1), rel=1e-3)
        assert comparison.paired.rows[0][1:4] == [50, 10, expected]
        assert any("are paired at step 2" in warning for warning in comparison.warnings)


def test_a_model_that_diverges_is_paired_too(tmp_path):
    runs = [walker(tmp_path / "exact", horizon=2), walker(tmp_path / "lost", np.nan, horizon=2)]
    assert latentcert.compare(runs).paired.rows[0][3] > 0


def test_a_sweep_shows_and_pairs_every_cell(tmp_path):
    sweep = latentcert.load(finished_runs()["0.2.0-closure-sweep"])
    comparison = latentcert.compare([sweep], out=tmp_path / "page.html")
    names = [f"finished (seed={seed}, protocol.target_noise={noise})" for seed in (0, 1) for noise in (0.0, 4.0)]
    rows = {name: values for name, *values in comparison.table.rows}
    assert comparison.table.columns == ["", "finished", *names]
    assert rows["closure"] == [each.claims["closure"].verdict for each in (sweep, *sweep.cells)]
    assert rows["one_step.relative"] == [each.metrics["one_step.relative"] for each in (sweep, *sweep.cells)]
    assert [(row[0], row[-1]) for row in comparison.paired.rows] == [(name, names[0]) for name in names[1:]]
    assert all(name in (tmp_path / "page.html").read_text("utf-8") for name in names)

    def mean_error(cell):
        steps = StoredRun(sweep.path).bundle("scored", cell, "test").tables
        steps = next(rows for name, rows in steps.items() if name.startswith("steps/")).filter(~pl.col("repeat"))
        return steps.group_by("unit").agg(error=(pl.col("map") / pl.col("moved")).mean())["error"].mean()

    assert comparison.paired.rows[0][3] == pytest.approx(mean_error(1) - mean_error(0))


def test_the_cells_of_two_sweeps_are_paired_by_their_settings(tmp_path):
    first, second = (shutil.copytree(finished_runs()["0.2.0-closure-sweep"], tmp_path / name) for name in "ab")
    rows = [row for row in latentcert.compare([first, second]).paired.rows if row[0].startswith("b")]
    assert [(row[0][1:], row[3]) for row in rows] == [(row[-1][1:], 0.0) for row in rows] and len(rows) == 4
