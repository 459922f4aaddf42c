"""`calibrate`."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.audit.run import audit_run
from latentcert.method import Null, Power, TrialResult, Trials
from latentcert.runs.calibration import development_step
from latentcert.stored.run import StoredRun
from latentcert.trajectories.closure.method import METHOD
from latentcert.workers.scheduler import Scheduler
from tests import families, sensors, worlds
from tests.small_runs import closure_run, substitution_run

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]


def calibrated(cli, run, trials, power_trials=0):
    status, printed, said = cli("calibrate", run, "--json", "--trials", trials, "--power-trials", power_trials)
    assert status == 0, said
    return json.loads(printed)


def passes(found):
    return {name: rate["passes"] for name, rate in found["nulls"].items()}


@pytest.mark.parametrize(
    ("make", "confounded"),
    [pytest.param(closure_run, "remembered_action", marks=pytest.mark.slow), (substitution_run, "within_category")],
)
def test_calibration_fails_broken_links_and_passes_planted_ones_without_the_test_rows(cli, tmp_path, make, confounded):
    run = make(tmp_path / "run").path
    shutil.copytree(run, tmp_path / "copy")
    for sealed in (tmp_path / "copy").glob("data/test*"):
        shutil.rmtree(sealed)
    found = calibrated(cli, tmp_path / "copy", 4, 1)
    assert (found["null"]["trials"], found["null"]["passes"], found["null"]["untestable"]) == (4, 0, 0)
    assert passes(found) == {"permuted": 0, confounded: 0}
    power = {point["noise"]: point["passes"] for point in found["power"]}
    assert (power[0], power[found["own_noise"]], power[max(power)]) == (1, 1, 0)
    status, printed, _ = cli("calibrate", run, "--trials", 1, "--power-trials", 0)
    assert status == 0
    for text in (printed, *(file.read_text() for file in (tmp_path / "run.calibration").iterdir())):
        assert "permuted" in text and confounded in text
    assert audit_run(run).passed


def test_calibration_exposes_gates_that_pass_anything(cli, tmp_path):
    gates = {"one_step_error": 9.0, "shared_ratio": 9.0, "alpha": 1.0, "probe": -1.0}
    gates |= {"captured": -1e9, "effect_low": -1e9, "effect_high": 1e9}
    run = closure_run(tmp_path / "run", gates=gates).path
    assert calibrated(cli, run, 2)["null"]["passes"] == 2


def episodes_run(folder, episodes, **options):
    return latentcert.certify_closure(
        episodes.pop("representations"), out=folder, protocol={"diagnostics": []}, **episodes, **options
    )


def slow_cursor(rng):
    keys = rng.integers(6, size=(120, 8))
    places = families.play(lambda x, key: x + 0.1 * families.DIRECTIONS[key], rng.standard_normal((120, 3)), keys)
    return families.episodes(families.embed(rng, places), keys, places)


def slow_boat(rng):
    pushes = rng.standard_normal((120, 8, 3))
    places = families.play(lambda x, push: x + 0.05 * push, rng.standard_normal((120, 3)), pushes)
    return families.episodes(families.embed(rng, places), pushes, places)


@pytest.mark.parametrize("make", [slow_cursor, slow_boat])
def test_remembered_actions_do_not_pass_on_a_slow_state(cli, tmp_path, make):
    run = episodes_run(tmp_path / "run", make(np.random.default_rng(0)))
    found = calibrated(cli, run.path, 3)
    assert passes(found) == {"permuted": 0, "remembered_action": 0}
    assert [rate["untestable"] for rate in found["nulls"].values()] == [0, 0]


def test_an_angles_jumps_are_not_taken_for_the_runs_own_noise(cli, tmp_path):
    rng = np.random.default_rng(0)
    turns = 0.5 * rng.standard_normal((60, 8, 1))
    angles = families.play(lambda x, turn: (x + turn) % (2 * np.pi), rng.uniform(0, 2 * np.pi, (60, 1)), turns)
    latents = np.dstack([np.cos(angles), np.sin(angles)])
    run = latentcert.certify_rollout(latents, actions=turns, states=angles, horizon=1, out=tmp_path / "run")
    assert any("as an angle" in note for note in run.notes)
    step = development_step(StoredRun(run.path))
    assert step.method.trials.power.noises(step.method, step.opened(Scheduler()))[1] < 0.2


def noisy(make, noise, rng):
    episodes = make(rng)
    latents = episodes["representations"]
    return episodes | {"representations": latents + noise * rng.standard_normal(latents.shape)}


def two_dials(rng):
    keys = rng.integers(6, size=(150, 5))
    marks = families.play(
        lambda x, key: np.where(np.arange(2) == key[:, None] // 3, key[:, None] % 3, x),
        rng.integers(3, size=(150, 2)),
        keys,
    )
    context = np.tile(rng.standard_normal((150, 1, 4)), (1, 6, 1))
    latents = families.embed(rng, np.eye(3)[marks].reshape(150, 6, 6), context, noise=0.005)
    return families.episodes(latents, keys, np.array(["low", "mid", "high"])[marks])


def power_at_own_noise(run):
    step = development_step(StoredRun(run.path))
    power, given = step.method.trials.power, (step.method, step.opened(Scheduler()))
    _, own = power.noises(*given)
    return own, [power.trial(*given, trial, own) for trial in range(2)]


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(partial(noisy, partial(families.cursor, obeys=True), 0.06), id="discrete actions, numbers"),
        pytest.param(partial(noisy, partial(families.tanks, logged=True), 0.01), id="continuous actions, numbers"),
        pytest.param(two_dials, id="several labels"),
        pytest.param(partial(families.double_well, substeps=10), id="a predictor that no affine map matches"),
        pytest.param(partial(families.double_well, stored=True, force=3), id="stored predictions"),
    ],
)
def test_the_planted_system_passes_at_the_noise_of_a_run_that_does(tmp_path, make):
    run = episodes_run(tmp_path / "run", episodes := make(np.random.default_rng(0)))
    own, results = power_at_own_noise(run)
    assert (run.verdict, results) == ("SUPPORTED", ["passed", "passed"])
    assert (own == 0) == bool(episodes.keys() & {"predictor", "predictions"})


@pytest.mark.parametrize(
    ("noise", "verdict", "result"), [(0.2, "SUPPORTED", "passed"), (0.6, "NOT_SUPPORTED", "failed")]
)
def test_the_runs_own_noise_is_the_one_that_was_added_to_a_wide_code_of_one_label(tmp_path, noise, verdict, result):
    data = worlds.carried(*worlds.dihedral(), np.random.default_rng(0), width=40, noise=noise)
    run = latentcert.certify_closure(data.table, data.latents, out=tmp_path / "run", protocol={"diagnostics": []})
    own, results = power_at_own_noise(run)
    assert (run.verdict, results) == (verdict, [result, result])
    assert own == pytest.approx(noise, rel=0.2)


@pytest.mark.parametrize(("column", "kinds", "passed"), [("session", 4, 0), ("group", 48, 3)])
def test_knowing_only_the_group_passes_and_only_the_session_does_not(cli, tmp_path, column, kinds, passed):
    rng, kind = np.random.default_rng(0), np.arange(sensors.ENTITIES) % kinds
    latent = rng.standard_normal((kinds, 3))[kind]
    study = sensors.write(tmp_path / "files", {name: sensors.seen(latent, rng) for name in ("touch", "sound")})
    entities = pl.DataFrame({"entity": sensors.NAMES["entities"], column: [f"k{k}" for k in kind]})
    entities.write_csv(tmp_path / "files/entities.csv")
    run = latentcert.run(study, tmp_path / "run", set={"gates.min_units": 6})
    assert passes(calibrated(cli, run.path, 3)) == {"permuted": 0, f"within_{column}": passed}


def test_a_method_supplies_its_own_trials(cli, tmp_path, monkeypatch):
    run, results = closure_run(tmp_path / "run").path, list(TrialResult)
    nulls = (
        Null("each", "Each result once.", lambda method, opened, trial: results[trial]),
        Null("never", "It does not apply.", None, lambda opened: False),
    )
    power = Power("A step.", lambda method, opened, trial, noise: results[noise > 1], lambda *_: ([2.0], 0.5))
    monkeypatch.setattr("latentcert.trajectories.closure.method.METHOD", replace(METHOD, trials=Trials(nulls, power)))
    found = calibrated(cli, run, 4, 1)
    (rate,) = found["nulls"].values()
    assert [rate[count] for count in ("trials", "passes", "undecided", "untestable")] == [4, 1, 1, 1]
    assert rate["high"] == pytest.approx(0.9057, abs=1e-4)  # Clopper–Pearson, for 1 of 3.
    assert [(point["noise"], point["passes"]) for point in found["power"]] == [(0.5, 1), (2.0, 0)]
