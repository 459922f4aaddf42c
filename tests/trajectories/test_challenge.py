"""The share that a model captures, against known algebra, and a seeded sample of generated worlds."""

import numpy as np
import pytest

from benchmarks.worlds import draw
from latentcert.inputs.state import State, Variable
from latentcert.trajectories.availability import Readings, probe_checks
from latentcert.trajectories.search import miss_and_size
from latentcert.trajectories.settings import StateGates
from latentcert.trajectories.space import Quantity, Space
from tests.families import episodes, play
from tests.worlds import judge_rollout


@pytest.mark.parametrize("noise", [0.0, 1.0])
@pytest.mark.parametrize(("gain", "verdict"), [(0.8, "SUPPORTED"), (0.2, "NOT_SUPPORTED")])
def test_a_gain_captures_one_less_its_squared_miss_whatever_the_noise(gain, verdict, noise):
    rng = np.random.default_rng(0)
    pushes = rng.standard_normal((300, 8, 1))
    states = play(lambda x, push: x + push + noise * rng.standard_normal(x.shape), rng.normal(size=(300, 1)), pushes)
    claims, metrics, _ = judge_rollout(episodes(states, pushes, states, predictor=lambda x, a: x + gain * a, horizon=1))
    assert claims["rollout"].verdict == verdict
    assert metrics["captured"] == pytest.approx(1 - (1 - gain) ** 2, abs=0.02 + 0.15 * noise)


@pytest.mark.parametrize("what", ["change", "effect"])
@pytest.mark.parametrize("slope", [0.0, 0.25, 0.5, 1.0])
def test_a_correction_proves_the_true_miss_at_most_and_all_of_it_when_it_is_right(what, slope):
    action, other, noise = np.random.default_rng(0).standard_normal((3, 200_000))
    miss, _ = miss_and_size(what, 0.5 * action + noise, action, other, slope * action, slope * other)
    variance = 1 if what == "change" else 2
    assert miss.mean() == pytest.approx(variance * (0.5**2 - (0.5 - slope) ** 2), abs=0.03)


@pytest.mark.parametrize(("is_read", "passed"), [(True, True), (False, False)])
def test_a_probe_of_shuffled_states_that_is_right_by_luck_refutes_no_exact_reading(is_read, passed):
    truth = np.arange(100.0)[:, None] % 2
    state = State((Variable("switch", labels=("off", "on")),))
    space, no = Space(state, (Quantity("switch", "label", (0,)),)), np.zeros(1, bool)
    readings = Readings(truth, truth * is_read, truth, np.arange(100) // 5)
    checks, _ = probe_checks(space, readings, no, no, StateGates(), "The probe")
    assert [made.passed for made in checks if made.name == "probe_over_permuted"] == [passed]


@pytest.mark.slow
def test_a_sample_of_generated_worlds_gets_no_wrong_verdict_and_most_are_decided():
    studies = [study for study in map(draw, range(400, 416)) if study.truth]
    found = [(study.truth, judge_rollout(study.arguments)[0]["rollout"].verdict) for study in studies]
    assert not {("right", "NOT_SUPPORTED"), ("wrong", "SUPPORTED")} & set(found)
    assert {("right", "SUPPORTED"), ("wrong", "NOT_SUPPORTED")} <= set(found)
    # The benchmark leaves about one in seven undecided, and so small a sample may have twice that.
    assert sum(verdict == "UNTESTABLE" for _, verdict in found) <= len(found) / 3
