"""Whole execution studies of the leaky tanks, and what must make them fail."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.errors import InputError
from latentcert.execution.calibration import null_trial
from latentcert.execution.method import METHOD
from latentcert.execution.parts import readouts_of
from latentcert.execution.readout_chart import stored_chart
from latentcert.stored.digests import bundle_digest
from latentcert.stored.run import StoredRun
from tests.execution import tanks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
HEADLINE = ("fusion_closure", "ordered_execution", "execution")
LATER = ("attribute_access", "oracle_execution", "belief_form", "off_diagonal", *HEADLINE)


@pytest.fixture
def cached(tank_run, monkeypatch):
    monkeypatch.setenv("LATENTCERT_HOME", tank_run[2])


@pytest.fixture
def untrainable(monkeypatch):
    monkeypatch.setattr("latentcert.execution.training.Learner.step", lambda *_: pytest.fail("It trained."))


def verdicts(certificate):
    return {name: claim.verdict for name, claim in certificate.claims.items()}


def test_a_second_system_earns_every_claim_from_files(tank_run):
    _, certificate, _ = tank_run
    assert set(verdicts(certificate).values()) == {"SUPPORTED"}
    assert "16 of the paper's 16" in certificate.claims["execution"].reason
    metrics = certificate.metrics
    assert metrics["probe.modality.drip.pump"] < 0.2 < 0.8 < metrics["probe.modality.drip.leak"]
    assert metrics["nmse.fused"] < 0.2 < metrics["nmse.modality.hum"] < metrics["nmse.prior"] == 1
    page = (certificate.path / "report.html").read_text()
    titles = ("Does the instrument work?", "True and predicted", "Beliefs and controls", "Each sensor, and all fused")
    assert all(title in page for title in titles)


@pytest.mark.usefixtures("cached", "untrainable")
def test_changing_a_gate_retrains_nothing(tank_run, tmp_path):
    study, first, _ = tank_run
    strict = latentcert.run(study, tmp_path, set={"gates.attribute_r2": 0.9999}, record=False)
    assert strict.metrics == first.metrics
    assert verdicts(strict) == verdicts(first) | {"attribute_access": "NOT_SUPPORTED"}


@pytest.mark.usefixtures("cached")
def test_changing_sealed_rows_changes_nothing_fitted(tank_run, tmp_path):
    made, noise = tanks.tables(), pl.int_range(pl.len()).sin()
    held = pl.col("entity") >= "120"
    sealed = held | pl.col("word").is_in(tanks.TEST)
    made["trajectories"] = made["trajectories"].with_columns(pl.col("level_1") + sealed * noise)
    made["drip"] = made["drip"].with_columns(pl.col("x") + held * noise)
    made["entities"] = made["entities"].with_columns(pl.col("attribute_leak") + held * noise)
    other = latentcert.run(tanks.write(tmp_path / "files", made), tmp_path / "run", record=False)
    ours, theirs = (bundle_digest(StoredRun(each.path).bundle("fitted")) for each in (tank_run[1], other))
    assert ours == theirs
    assert other.metrics["oracle.nmse.test"] > 10 * tank_run[1].metrics["oracle.nmse.test"]


def test_evidence_of_other_entities_earns_nothing(tank_run, tmp_path, cached):
    made, held = tanks.tables(), pl.col("entity") >= "120"
    for name in ("drip", "hum", "weight"):
        made[name] = pl.concat([made[name].filter(~held), made[name].filter(held).with_columns(pl.col("x").reverse())])
    other = latentcert.run(tanks.write(tmp_path / "files", made), tmp_path / "run", record=False)
    assert {verdicts(other)[name] for name in ("attribute_access", *HEADLINE)} == {"NOT_SUPPORTED"}


def test_an_undertrained_executor_is_refused_on_dev_and_the_holdout_stays_sealed(tank_run, tmp_path, home):
    certificate = latentcert.run(
        tank_run[0], tmp_path, set={"protocol.executor": "step", "protocol.executor_updates": 10}
    )
    expected = {"design": "SUPPORTED", "oracle_development": "NOT_SUPPORTED"} | dict.fromkeys(LATER, "NOT_TESTED")
    assert (verdicts(certificate), certificate.unsealed) == (expected, False)
    assert not [*tmp_path.glob("data/test*"), *home.rglob("looks")]
    assert StoredRun(tmp_path).bundle("fitted").facts["compilers"] == {}


@pytest.mark.usefixtures("cached")
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"protocol.test_words": ["fill top", "swap fill"]}, ['"swap fill"']),
        ({"protocol.blind": {"drip": ["pump"]}}, ["No two entities differ"]),
    ],
)
def test_a_doubtful_design_trains_no_compiler(tank_run, tmp_path, changes, named):
    certificate = latentcert.run(tank_run[0], tmp_path, set=changes)
    assert certificate.claims["design"].verdict != "SUPPORTED"
    assert all(text in certificate.claims["design"].reason for text in named)
    assert (certificate.unsealed, StoredRun(tmp_path).bundle("fitted").facts["compilers"]) == (False, {})


def test_a_test_entity_that_copies_a_training_one_fails_design(tmp_path):
    made = tanks.tables()
    rows = made["trajectories"].filter(pl.col("entity") != "150")
    made["trajectories"] = pl.concat([rows, rows.filter(entity="007").with_columns(entity=pl.lit("150"))])
    design = latentcert.run(
        tanks.write(tmp_path / "f", made, executor="step", executor_updates=1), tmp_path / "run"
    ).claims["design"]
    assert design.verdict == "NOT_SUPPORTED"
    assert '"007" and "150"' in design.reason


def test_the_program_executor_learns_its_words_and_not_their_primitives(tank_run, tmp_path):
    axes = {"protocol.executor": ["step", "program"], "protocol.executor_updates": [10, 600]}
    study = tank_run[0] | {"unseal": "always", "sweep": [axes], "primary": {k: v[-1] for k, v in axes.items()}}
    certificate = latentcert.run(study, tmp_path, set={"protocol.compiler_updates": 0, "gates.oracle_nmse": 0.2})
    metrics = certificate.metrics
    assert max(metrics["sweep.program.fit.600"], metrics["sweep.step.test.600"]) < 0.2
    assert metrics["sweep.program.test.600"] > 5 * metrics["sweep.program.fit.600"]
    assert (metrics["crossing.step.dev.before"], metrics["crossing.step.dev.after"]) == (10, 600)
    assert "crossing.program.test.after" not in metrics
    exhibits = json.loads((tmp_path / "dossier.json").read_text())["exhibits"]
    assert [exhibit["kind"] for exhibit in exhibits if exhibit["name"].startswith("budget")] == ["figure", "table"]
    assert certificate.verdict == "NOT_TESTED"
    stopped = certificate.cells[1].claims["execution"]
    assert (stopped.verdict, "compiler_updates" in stopped.reason) == ("UNTESTABLE", True)


def test_no_fit_tells_the_two_laws_of_the_proposition_apart(tmp_path):
    gamma, fits, errors, orders = 0.8, [], [], []
    for sign in (1, -1):
        source = {"kind": "proposition", "sign": sign, "strength": gamma}
        protocol = {"executor_updates": 400, "executor_width": 32, "executor_rate": 0.01, "compiler": "auto"}
        made = latentcert.run(
            {"certificate": "execution", "source": source, "protocol": protocol}, tmp_path / str(sign)
        )
        fits.append(StoredRun(made.path).bundle("fitted"))
        rms = made.metrics["true_commutator.rms"] / fits[-1].arrays["readout/gain"][0]
        assert rms == pytest.approx(2 * gamma)
        assert made.metrics["chart.residual"] < 1e-9
        assert made.metrics["trace.fused"] < made.metrics["trace.modality.u"]
        errors.append((rms * made.metrics["commutator.fused"]) ** 2)
        orders.append(made.claims["ordered_execution"].verdict)
    assert bundle_digest(fits[0]) == bundle_digest(fits[1])
    assert max(errors) >= 4 * gamma**2
    assert orders[np.argmax(errors)] == "UNTESTABLE"


def test_the_stored_predictions_give_back_the_stored_errors(tank_run, opened):
    stored = StoredRun(tank_run[1].path).bundle("scored", subject="test")
    true = stored_chart(opened.fitted).responses(opened.parts["test"], tanks.TEST)
    errors = {
        name: np.square(stored.arrays[f"test/{name}/responses"][:60] - true).mean(axis=1)
        for name in ("oracle", "fused")
    }
    assert stored.tables["oracle_test"]["oracle"].to_numpy() == pytest.approx(errors["oracle"])
    assert stored.tables["beliefs"].filter(row="fused")["squared_error"].to_numpy() == pytest.approx(errors["fused"])
    precision = np.eye(2) + sum(
        stored.arrays[f"test/modality.{name}/information"] for name in ("drip", "hum", "weight")
    )
    assert stored.tables["information"]["trace.fused"].to_numpy() == pytest.approx(
        np.linalg.inv(precision).trace(0, 1, 2)
    )


def test_the_chart_can_be_taken_away(tank_run, opened):
    chart = pickle.loads(pickle.dumps(tank_run[1].chart()))
    readouts = readouts_of(opened.parts["train"], chart.words)
    theta = chart(readouts)
    assert np.cov(theta.T, bias=True) == pytest.approx(np.eye(2), abs=1e-9)
    assert chart(chart.decode(theta[0])) == pytest.approx(theta[0])
    with pytest.raises(InputError, match="every fitting word"):
        chart(readouts[:, 1:])


def test_null_trials_fail_where_true_evidence_passes(opened):
    unsealed = replace(opened, parts={part: opened.parts[part] for part in ("train", "dev")})
    assert null_trial(METHOD, unsealed, 0, permute=False) == "passed"
    assert [null_trial(METHOD, unsealed, trial) for trial in range(2)] == ["failed", "failed"]


def test_calibration_counts_no_trial_that_had_too_few_groups_to_pass(tank_run, tmp_path, cached, cli):
    run = latentcert.run(tank_run[0], tmp_path / "run", set={"gates.min_units": 31}, record=False)
    assert (run.verdict, cli("calibrate", run.path, "--trials", 2)[0]) == ("SUPPORTED", 0)
    null = json.loads((tmp_path / "run.calibration/calibration.json").read_text())["null"]
    assert null == {"trials": 2, "passes": 0, "untestable": 2, "undecided": 0, "low": 0, "high": 1}


def test_without_torch_a_study_freezes_and_a_run_names_the_extra(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from latentcert.cli import main\n"
        "for command in ('freeze', 'run'):\n"
        "    try: main([command, 'oscillator', '--set', 'source.levels=3', '--out', sys.argv[1]])\n"
        "    except SystemExit as stop: print('status', stop.code)\n"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert [line for line in done.stdout.splitlines() if line.startswith("status")] == ["status 0", "status 2"]
    assert '".[torch]"' in done.stderr
