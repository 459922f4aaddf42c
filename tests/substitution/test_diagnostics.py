"""Caveats on passing for the wrong reason, the verdicts of pairs, and the worth of each query."""

import numpy as np
import pytest

import latentcert
from latentcert.inputs.measurements import repeat_share
from tests.sensors import judge, related, sensed, unrelated
from tests.substitution.conftest import FOLDS, LISTS, PANELS, SEEDS, caveats, named

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_each_way_to_pass_for_the_wrong_reason_has_its_caveat(seed):
    rng = np.random.default_rng(seed)
    assert caveats(related(rng)) == ("SUPPORTED", set())
    day = 2 * rng.standard_normal(20).repeat(5)[:, None, None, None]
    drifting = {name: values + day * rng.standard_normal(10) for name, values in unrelated(rng).items()}
    verdict, found = caveats(drifting)
    assert verdict == "UNTESTABLE" or "offset_only" in found
    relisted = {name: sensed(rng.standard_normal((20, 3)).repeat(5, axis=0), rng) for name in ("touch", "sound")}
    assert "near_copies" in caveats(relisted)[1]
    faint = related(rng, 500, noise=0.0)
    faint["touch"] = faint["touch"] + 3 * rng.standard_normal((500, 18, 1, 10))
    assert "weak" in caveats(faint)[1]
    assert "near_copies" not in caveats(related(rng, noise=2.0))[1]


def test_a_pass_that_fresh_splits_do_not_repeat_is_borderline(rng):
    data, splits = related(rng), ["train"] * 60 + ["dev"] * 20 + ["test"] * 20
    # The microphone failed on eight entities, and by luck none of them is held out.
    data["sound"][:8] += 10 * rng.standard_normal(data["sound"][:8].shape)
    claims, metrics, opened = judge(data, named(split=splits))
    assert (claims["substitution"].verdict, metrics["stability"] < 0.5) == ("SUPPORTED", True)
    assert "fresh splits" in opened.earlier["test_responses"].caveats["borderline"]


@pytest.mark.slow
def test_identical_objects_that_lost_different_repeats_of_a_drifting_rig_get_a_caveat(rng):
    gain, lost = 1 + 0.25 * np.arange(4)[:, None], rng.random(40) < 0.4
    same = {name: gain * sensed(np.ones((40, 3)), rng, noise=0.1, repeats=4) for name in ("touch", "sound")}
    honest = related(rng, 40, repeats=4)
    for values in (*same.values(), *honest.values()):
        values[lost, :, 2:] = np.nan
    verdict, found = caveats(same, protocol=FOLDS | LISTS)
    assert (verdict, "lost_repeats" in found) == ("SUPPORTED", True)
    assert caveats(honest, protocol=FOLDS | LISTS) == ("SUPPORTED", set())


def test_the_share_of_lost_repeats_is_that_of_known_effects(rng):
    own, lost = rng.standard_normal((60, 4, 1)), rng.random((60, 4, 1)) < 0.5
    later = np.where(lost, np.nan, own + 3)
    shift = np.where(lost, 0, 1.5)
    assert repeat_share([own, later]) == pytest.approx(shift.var(axis=0).sum() / (own + shift).var(axis=0).sum(), 1e-3)
    assert repeat_share([own + 5 * lost, np.where(lost, np.nan, own)]) == 0


@pytest.mark.slow
def test_near_copies_are_seen_through_lost_repeats_and_not_told_from_one_entity(rng):
    latent = rng.standard_normal((10, 3)).repeat(4, axis=0)
    copies, honest = {name: sensed(latent, rng, repeats=3) for name in ("touch", "sound")}, related(rng, 40)
    copies["touch"][:, 10, 0] = honest["touch"][1:, 10, 0] = np.nan
    assert "near_copies" in caveats(copies, protocol=FOLDS | PANELS)[1]
    assert "near_copies" not in judge(honest, protocol=FOLDS | PANELS)[1]


def test_each_pair_of_three_sensors_gets_a_verdict(rng):
    _, metrics, _ = judge(related(rng) | {"smell": unrelated(rng)["sound"]})
    pairs = {name: value for name, value in metrics.items() if name.startswith("pair.")}
    assert pairs == {"pair.smell.sound": 0, "pair.smell.touch": 0, "pair.sound.touch": 1}


def test_a_pair_that_shares_only_a_drift_is_marked(rng):
    drift = rng.standard_normal((100, 1, 1, 1))
    data = {name: drift + 0.2 * rng.standard_normal((100, 18, 2, 4)) for name in ("touch", "sound")}
    opened = judge(data | {"junk": rng.standard_normal((100, 18, 2, 4))}, unseal="always")[2]
    (table,) = (each for each in opened.earlier["test_responses"].exhibits if each.name == "pairs")
    assert [row for row in table.rows if row[-1]] == [["sound, touch", "SUPPORTED", "", "offset_only"]]


def test_the_worth_of_a_query_is_nothing_where_the_sensor_is_deaf_to_it(rng, tmp_path):
    data = related(rng)
    data["sound"][:, 9] = rng.standard_normal(data["sound"][:, 9].shape)
    worth = latentcert.certify_substitution(data, unseal="never", out=tmp_path).diagnostics["queries"].metrics
    assert worth["sound.9"] < 0.1 < 0.3 < min(worth["touch.9"], worth["sound.10"])
