"""The auditor accepts SciPy's p-values and intervals, whatever their seed, and refuses figures beyond their error."""

import numpy as np
import pytest
from scipy import stats

from latentcert.audit.figures import Claimed, Sampled, Stage, agrees
from latentcert.audit.inference import Paired, adjusted, mean_interval

SHAPES = {
    "normal": lambda rng, units: rng.standard_normal(units) + 1.5 / np.sqrt(units),
    "lumpy": lambda rng, units: rng.choice([-1 / 3, 0, 1 / 3], units, p=[0.2, 0.5, 0.3]),
    "one outlier": lambda rng, units: 1e3 * (np.arange(units) == 0),
    "heavy tails": lambda rng, units: rng.standard_cauchy(units),
}


def sign_flip_p(values, rng):
    draws = 9999 if len(values) <= 2000 else 999
    options = {"permutation_type": "samples", "alternative": "greater", "n_resamples": draws, "rng": rng}
    return stats.permutation_test([values], np.mean, **options).pvalue


def bootstrap(values, rng, level=0.95):
    options = {"method": "percentile", "n_resamples": 2000 if len(values) <= 2000 else 500, "rng": rng}
    return stats.bootstrap([values], np.mean, confidence_level=level, **options).confidence_interval


def allows(mine, stored):
    return mine.allows(stored) if isinstance(mine, Sampled) else agrees(stored, mine)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("units", [2, 3, 8, 14, 40, pytest.param(2001, marks=pytest.mark.slow)])
def test_scipys_figures_are_accepted(shape, units):
    rng = np.random.default_rng(units)
    for _ in range(2):
        values = SHAPES[shape](rng, units)
        paired = Paired(values, np.zeros(units))
        assert allows(paired.p(), sign_flip_p(values, rng))
        assert all(map(allows, paired.interval(), bootstrap(values, rng)))


@pytest.mark.parametrize("units", [8, 14, 40])
def test_figures_beyond_sampling_error_are_refused(units):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(units)
    values += 1.3 * values.std() / np.sqrt(units) - values.mean()
    p = Paired(values, np.zeros(units)).p()
    assert 0.085 < p < 0.15
    assert not allows(p, 0.05)
    assert not allows(p, sign_flip_p(-values, rng))
    for level in (0.85, 0.9999):
        assert not any(map(allows, mean_interval(values), bootstrap(values, rng, level)))


def test_an_exact_p_value_has_no_sampling_error():
    p = Paired(np.arange(1.0, 14), np.zeros(13)).p()
    assert allows(p, 2.0**-13)
    assert not allows(p, 2.0**-12)


@pytest.mark.parametrize(("stored", "passed"), [(0.049, True), (0.051, False)])
def test_the_audit_goes_on_from_the_stored_value(stored, passed):
    check = {"name": "beats", "scope": {}, "value": stored, "passed": passed}
    stage, p = Stage(claimed=Claimed({"claim": [check]}, {"p": 0.045})), Sampled(0.05, 0.03, 0.07)
    stage.check("claim", "beats", p, "<=", 0.05)
    stage.measure("p", p)
    assert stage.passes("claim") == passed
    assert stage.metrics["p"] == stored


def test_q_values_and_their_ranges_are_those_worked_out_by_hand():
    found = adjusted([0.04, Sampled(0.01, 0.005, 0.02), 0.03, 0.5])
    assert found == pytest.approx([0.16 / 3, 0.04, 0.16 / 3, 0.5])
    assert (found[1].least, found[1].most) == pytest.approx((0.02, 0.16 / 3))
    assert not found[0].allows(0.04)
    assert adjusted([0.3]) == [0.3]
