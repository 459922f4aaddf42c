"""The share of lost repeats, the verdicts of pairs, and the worth of each query."""

import numpy as np
import pytest

import latentcert
from latentcert.inputs.measurements import repeat_share
from tests.sensors import judge, related, unrelated

pytestmark = pytest.mark.usefixtures("no_report")


def test_the_share_of_lost_repeats_is_that_of_known_effects(rng):
    own, lost = rng.standard_normal((60, 4, 1)), rng.random((60, 4, 1)) < 0.5
    later = np.where(lost, np.nan, own + 3)
    shift = np.where(lost, 0, 1.5)
    assert repeat_share([own, later]) == pytest.approx(shift.var(axis=0).sum() / (own + shift).var(axis=0).sum(), 1e-3)
    assert repeat_share([own + 5 * lost, np.where(lost, np.nan, own)]) == 0


def test_each_pair_of_three_sensors_gets_a_verdict(rng):
    _, metrics, _ = judge(related(rng) | {"smell": unrelated(rng)["sound"]})
    pairs = {name: value for name, value in metrics.items() if name.startswith("pair.")}
    assert pairs == {"pair.smell.sound": 0, "pair.smell.touch": 0, "pair.sound.touch": 1}


def test_a_pair_that_shares_only_a_drift_does_not_pass(rng):
    drift = rng.standard_normal((100, 1, 1, 1))
    data = {name: drift + 0.2 * rng.standard_normal((100, 18, 2, 4)) for name in ("touch", "sound")}
    opened = judge(data | {"junk": rng.standard_normal((100, 18, 2, 4))}, unseal="always")[2]
    (table,) = (each for each in opened.earlier["test_responses"].exhibits if each.name == "pairs")
    pair, verdict, failing = table.rows[-1]
    assert (pair, verdict != "SUPPORTED", failing.startswith("explained")) == ("sound, touch", True, True)


def test_the_worth_of_a_query_is_nothing_where_the_sensor_is_deaf_to_it(rng, tmp_path):
    data = related(rng)
    data["sound"][:, 9] = rng.standard_normal(data["sound"][:, 9].shape)
    worth = latentcert.certify_substitution(data, unseal="never", out=tmp_path).diagnostics["queries"].metrics
    assert worth["sound.9"] < 0.1 < 0.3 < min(worth["touch.9"], worth["sound.10"])


def test_a_disagreement_names_the_weaker_sensor(rng):
    claims = judge(related(rng) | {"smell": unrelated(rng)["sound"]}, unseal="always", gates={"agreement_ratio": 0.5})[
        0
    ]
    advice = {made.advice.split(", so")[0] for made in claims["agreement"].checks if made.passed is False}
    assert advice == {f'On dev, "{name}" predicts better than "smell"' for name in ("sound", "touch")}
