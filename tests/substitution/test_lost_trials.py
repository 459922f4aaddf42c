"""Lost and stray measurements, which must neither make a pass nor switch a guard off."""

import json

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

import latentcert
from latentcert import InputError
from latentcert.inputs.measurements import repeat_share
from tests.sensors import judge, related, sensed
from tests.substitution.test_laboratory import FOLDS, PANELS, caveats

pytestmark = pytest.mark.usefixtures("no_report")
LISTS = {"evidence_repeat": [0, 2], "response_repeat": [1, 3]}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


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


@pytest.mark.parametrize("lose", [np.s_[:, 0, 0], np.s_[::2, :, 0], np.s_[::3, :, 2]])
def test_a_clock_is_found_whichever_repeats_are_lost(lose, rng):
    data, clock = related(rng, 40, repeats=4), rng.random((40, 18, 4))
    for values in data.values():
        values[..., 0] = clock
    data["touch"][lose] = np.nan
    with pytest.raises(InputError, match="is also in"):
        judge(data, protocol=FOLDS | PANELS | LISTS)


def test_a_flag_that_both_sensors_raise_for_one_object_is_no_clock(rng):
    for values in (data := related(rng)).values():
        values[..., 0] = (np.arange(100) == 7)[:, None, None]
    assert caveats(data)[0] == "SUPPORTED"


def test_near_copies_are_seen_through_lost_repeats_and_not_told_from_one_entity(rng):
    latent = rng.standard_normal((10, 3)).repeat(4, axis=0)
    copies, honest = {name: sensed(latent, rng, repeats=3) for name in ("touch", "sound")}, related(rng, 40)
    copies["touch"][:, 10, 0] = honest["touch"][1:, 10, 0] = np.nan
    assert "near_copies" in caveats(copies, protocol=FOLDS | PANELS)[1]
    assert "near_copies" not in judge(honest, protocol=FOLDS | PANELS)[1]


@pytest.mark.parametrize(("given", "both"), [({"evidence_repeat": 1}, (1, 0)), ({"response_repeat": 0}, (1, 0))])
def test_a_repeat_that_is_not_set_avoids_the_one_that_is(given, both, rng):
    protocol = judge(related(rng), protocol=given)[2].cell.protocol
    assert (protocol.evidence_repeat, protocol.response_repeat) == both


def test_a_stray_value_and_dropped_entities_are_told(rng, tmp_path):
    data = related(rng)
    data["sound"][17, 4, 0, 2], data["touch"][:5] = 9999, np.nan
    certificate = latentcert.certify_substitution(data, source={"missing": "drop"}, out=tmp_path)
    (note,) = (note for note in certificate.notes if "usual range" in note)
    assert 'entity "17", query "4" has a value in feature 2' in note
    assert "Of 100 entities, 5 lacked a measurement" in json.loads((tmp_path / "dossier.json").read_text())["methods"]


def test_a_pair_that_shares_only_a_drift_is_marked(rng):
    drift = rng.standard_normal((100, 1, 1, 1))
    data = {name: drift + 0.2 * rng.standard_normal((100, 18, 2, 4)) for name in ("touch", "sound")}
    opened = judge(data | {"junk": rng.standard_normal((100, 18, 2, 4))}, unseal="always")[2]
    (table,) = (each for each in opened.earlier["test_responses"].exhibits if each.name == "pairs")
    assert [row for row in table.rows if row[-1]] == [["sound, touch", "SUPPORTED", "", "offset_only"]]


@pytest.mark.parametrize("compiler", [LogisticRegression(), KNeighborsRegressor(500)])
def test_an_estimator_that_cannot_be_a_compiler_is_named(compiler, rng, tmp_path):
    with pytest.raises(InputError, match='The compiler of "touch" must be a regressor'):
        latentcert.certify_substitution(related(rng), compiler={"touch": compiler}, out=tmp_path)
