"""A user's own executor in place of ours."""

import numpy as np
import pytest

import latentcert
from latentcert import compare
from latentcert.errors import InputError
from latentcert.execution.readout_chart import stored_chart
from latentcert.stored.run import StoredRun
from tests.execution import tanks
from tests.execution.judging import judged

pytestmark = pytest.mark.usefixtures("no_report")


class Bilinear:
    """Least squares on products of (observation, action) with (1, θ)."""

    def features(self, observation, action, theta):
        terms = np.column_stack([np.ones(len(theta)), theta])
        return (np.hstack([observation, action])[:, :, None] * terms[:, None]).reshape(len(theta), -1)

    def fit(self, observation, action, theta, next_observation):
        self.weights = np.linalg.lstsq(self.features(observation, action, theta), next_observation)[0]

    def __call__(self, observation, action, theta):
        return self.features(observation, action, theta) @ self.weights


def with_executor(executor, out, **protocol):
    return latentcert.certify_execution(**tanks.with_executor(executor, **protocol), out=out, record=False)


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    executor = Bilinear()
    return executor, with_executor(executor, tmp_path_factory.mktemp("own") / "run", compiler_updates=40)


@pytest.mark.slow
def test_an_own_executor_is_fitted_on_a_copy_judged_and_recorded(own_run):
    executor, certificate = own_run
    assert (certificate.claims["ordered_execution"].verdict, hasattr(executor, "weights")) == ("SUPPORTED", False)
    stored = StoredRun(certificate.path)
    assert not stored.bundle("fitted").under("executor")
    true = stored_chart(stored.bundle("fitted")).responses(stored.bundle("loaded", subject="test"), tanks.TEST)
    fused, prior = (stored.bundle("scored", subject="test").arrays[f"test/{n}/responses"] for n in ("fused", "prior"))
    nmse = np.square(fused - true).sum() / np.square(prior - true).sum()
    assert certificate.metrics["nmse.fused"] == pytest.approx(nmse)


@pytest.mark.slow
def test_its_run_passes_the_audit(own_run, cli):
    assert cli("audit", own_run[1].path)[0] == 0


@pytest.mark.slow
def test_gru_compilers_train_through_a_table_of_it_and_its_rank_is_three_unless_set():
    given = tanks.with_executor(Bilinear(), compiler="gru", compiler_updates=2, table_error=1.0, chart_rank="auto")
    facts = judged(given).facts
    assert (facts["rank"], facts["table"]["used"]) == (3, True)


@pytest.mark.slow
def test_the_predictions_hold_each_entitys_share_of_the_energy_score(own_run):
    certificate = own_run[1]
    fused = certificate.predictions().filter(row="fused")
    assert len(fused) == 60
    assert fused["energy"].mean() == pytest.approx(certificate.metrics["energy.fused"])


@pytest.mark.slow
def test_calibration_says_that_it_lacks_the_executor(own_run, cli):
    status, _, message = cli("calibrate", own_run[1].path, "--trials", 1)
    assert (status, "your own executor" in message) == (2, True)


@pytest.mark.slow
def test_its_paired_difference_from_ours_is_that_of_the_fused_energy_scores(own_run, tank_run, tmp_path):
    own, ours = own_run[1], tank_run[1]
    bare = with_executor(Bilinear(), tmp_path / "bare", compiler_updates=0)
    comparison = compare([ours.path, own.path, bare.path], tmp_path / "page.html")
    ((_, items, units, difference, *_),) = comparison.paired.rows
    assert (items, units) == (60, 60)
    assert difference == pytest.approx(own.metrics["energy.fused"] - ours.metrics["energy.fused"])
    assert "no paired difference" in comparison.warnings[-1]


@pytest.mark.parametrize(
    "executor",
    [lambda o, a, t: tanks.step(o, a, np.full(len(o), 0.25), np.ones(len(o))), lambda o, a, t: 1e30 * (o + a)],
    ids=["ignores theta", "explodes"],
)
def test_a_poor_own_executor_is_refused(tmp_path, executor):
    assert with_executor(executor, tmp_path).claims["oracle_development"].verdict == "NOT_SUPPORTED"


@pytest.mark.parametrize(
    ("executor", "message"),
    [
        (lambda o, a, t: o[:, :1], "returned shape"),
        (lambda o, a, t: o * np.nan, "NaN"),
        (lambda o, a, t: o + np.random.default_rng().random(), "differently twice"),
        (lambda o, a, t, state: o, r"return \(next observation, next state\)"),
        ("model.pt", "must be a callable"),
    ],
)
def test_a_broken_own_executor_is_named(tmp_path, executor, message):
    with pytest.raises(InputError, match=message):
        with_executor(executor, tmp_path)
