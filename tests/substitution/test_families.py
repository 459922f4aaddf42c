"""Honest pairs of sensors pass, and each hollow way to agree is stopped by the check that names it."""

import re

import numpy as np
import polars as pl
import pytest

from benchmarks.sensor_pairs import draw
from latentcert import InputError
from latentcert.substitution.lookalikes import squared_distances, with_copies_joined
from tests.sensors import judge, related, sensed
from tests.substitution.conftest import FOLDS, LISTS, SEEDS, named

COUNT = 100
PANELS_OF_TWO = {"protocol": {"panels": [["0", "1"], ["2", "3"]]}}


def apart(rng, count=COUNT, **options):
    """Two sensors that each see properties of their own."""
    return [sensed(rng.standard_normal((count, 3)), rng, queries=12, features=6, **options) for _ in "ab"]


def pattern(cause, rng):
    """What a cause of the entities adds to a sensor's readings, differently in each query."""
    return sensed(cause, rng, queries=12, features=6, noise=0, repeats=1)


def study(sensors, **columns):
    return {"modalities": dict(zip("ab", sensors, strict=True)), "entities": named(**columns) if columns else None}


def labels(numbers):
    return [f"no. {each}" for each in numbers]


def offsets(rng):
    drift = rng.standard_normal((COUNT, 1, 1, 1))
    return study([each + 2 * drift * rng.standard_normal(6) for each in apart(rng)])


def offsets_and_dead_queries(rng):
    """Three queries were never recorded: one is filled with 0, one with 9999, and one holds the amplifier's noise."""
    made = offsets(rng)
    response = made["modalities"]["a"]
    response[:, 6], response[:, 7], response[:, 8] = 0.0, 9999.0, 0.3 * rng.standard_normal(response[:, 8].shape)
    return made | PANELS_OF_TWO


def category_times_day(rng):
    """Each day has a gain, which multiplies what the category gives."""
    kind, day = np.arange(COUNT) % 3, np.arange(COUNT) // 25
    cause = rng.standard_normal((3, 2))[kind] * np.array([0.2, 1.0, 2.0, -1.0])[day, None]
    return study([0.1 * each + pattern(cause, rng) for each in apart(rng)], category=labels(kind), session=labels(day))


def category_and_day(rng):
    """Within a category the sensors still share the day, and within a day the category. A tenth of all is lost."""
    kind, day = np.arange(COUNT) % 5, np.arange(COUNT) // 20
    cause = np.hstack([rng.standard_normal((5, 2))[each] for each in (kind, day)])
    sensors = [each + 3 * pattern(cause, rng) for each in apart(rng)]
    lost = rng.random((COUNT, 12)) < 0.1
    sensors[0][lost] = sensors[1][lost] = np.nan
    return study(sensors, category=labels(kind), session=labels(day))


def sessions_held_out_whole(rng):
    day = np.arange(200) // 4
    weather = rng.standard_normal((50, 2))[day]
    return study([each + 2 * pattern(weather, rng) for each in apart(rng, 200)], session=labels(day), group=labels(day))


def many_joint_failures(rng):
    """Nearly half of the grasps missed, and what both sensors then log lies amid their true readings."""
    kind, missed = np.arange(COUNT) % 5, rng.random((COUNT, 1, 1, 1)) < 0.45
    cause = rng.standard_normal((5, 3))[kind]
    clean = [
        np.where(missed, rng.standard_normal((12, 1, 6)), each + 2 * pattern(cause, rng))
        for each in apart(rng, noise=0)
    ]
    return study([each + 0.3 * rng.standard_normal(each.shape) for each in clean], category=labels(kind))


def jolts(rng):
    size = 6 * (rng.random((COUNT, 1)) < 0.2) * rng.standard_normal((COUNT, 1))
    return study([each + pattern(size, rng) for each in apart(rng)])


def copies(rng):
    objects = [rng.standard_normal((COUNT // 4, width)).repeat(4, axis=0) for width in (3, 40)]
    return study([sensed(each, rng, queries=12, repeats=1) for each in objects])


def one_shared_channel(rng):
    """The response's other channels repeat well, though no query foretells another."""
    sensors = list(related(rng, 200, queries=12, features=24).values())
    sensors[0][..., 1:] = rng.standard_normal((200, 12, 1, 23)) + 0.1 * sensors[0][..., 1:]
    return study(sensors)


HOLLOW = {
    offsets: "explained",
    offsets_and_dead_queries: "explained",
    one_shared_channel: "explained",
    category_times_day: "within_category",
    category_and_day: "within_category",
    sessions_held_out_whole: "within_category",
    many_joint_failures: "typical",
    jolts: "typical",
    copies: "unfamiliar",
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", HOLLOW, ids=lambda family: family.__name__)
def test_a_hollow_pair_does_not_pass_its_control(family, seed):
    claims = judge(**family(np.random.default_rng(seed)), seed=seed)[0]
    (control,) = (c for c in claims["individual"].checks if (c.name, c.scope["modality"]) == (HOLLOW[family], "b"))
    assert (claims["substitution"].verdict != "SUPPORTED", control.passed is not True) == (True, True)


def test_a_hollow_pair_that_the_paper_passes_is_refused_with_its_cause(rng):
    kind = np.arange(200) % 10
    cause = rng.standard_normal((10, 3))[kind]
    claims = judge(**study([each + 3 * pattern(cause, rng) for each in apart(rng, 200)], category=labels(kind)))[0]
    headline = claims["substitution"]
    assert (headline.verdict, headline.paper_verdict) == ("NOT_SUPPORTED", "SUPPORTED")
    assert (claims["within_category"].verdict, "within a category" in headline.reason) == ("NOT_SUPPORTED", True)
    assert re.search(r'Before the controls, .* "a" explains \d+%.*, "b" explains \d+%', headline.reason)
    assert "was given" not in headline.reason


HONEST = [
    {"curvature": "folded", "noise": "spikes"},
    {"curvature": "waveform", "noise": "lost queries"},
    {"noise": "sentinels", "confounds": ("category", "day")},
    {"noise": "idle channels", "confounds": ("joint failures",)},
    {"noise": "one repeat", "properties": 10, "features": 16},
    {"noise": "low", "properties": 1},
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("factors", HONEST, ids=lambda factors: " ".join(map(str, factors.values())))
def test_an_honest_pair_passes(factors, seed):
    plain = {"shared": "all", "properties": 3, "curvature": "linear", "confounds": (), "entities": COUNT, "queries": 18}
    claims = judge(**draw(seed, **plain | factors).arguments, seed=seed)[0]
    assert claims["substitution"].verdict == "SUPPORTED"


def test_an_honest_pair_passes_with_a_dead_query_and_a_sensor_of_coarse_steps(rng):
    stiffness = rng.standard_normal((150, 1))
    response, steps = sensed(stiffness, rng, noise=0.1, queries=12), np.round(3 * stiffness)
    response[:, 6] = 0.0
    assert judge(**study([response, steps]), **PANELS_OF_TWO)[0]["substitution"].verdict == "SUPPORTED"


def test_entities_that_are_each_alone_in_their_category_and_session_are_refused(rng):
    kind, day = np.divmod(np.arange(COUNT), 10)
    with pytest.raises(InputError, match="100 entities in 10 categories and 10 sessions, so 100 share their category"):
        judge(related(rng), named(category=labels(kind), session=labels(day)))


def test_too_few_that_are_not_alone_cannot_be_judged(rng):
    kind, day = np.divmod(np.arange(COUNT) % 92, 10)
    headline = judge(related(rng), named(category=labels(kind), session=labels(day)))[0]["substitution"]
    assert (headline.verdict, "alone in its category and session" in headline.reason) == ("UNTESTABLE", True)


def test_copies_that_a_kinds_mean_blurs_are_still_one_unit():
    pair = draw(539, shared="sliver", confounds=("copies",), entities=100)
    checks = judge(**pair.arguments, seed=539)[0]["individual"].checks
    (control,) = (c for c in checks if (c.name, c.scope["modality"]) == ("unfamiliar", "second"))
    assert (control.passed, "test entities as copies" in control.note) == (None, True)


@pytest.mark.parametrize("names", [1, 2, 8])
def test_copies_are_joined_and_independent_entities_seldom_are(names, rng):
    def units():
        points = rng.standard_normal((96 // names, 3)).repeat(names, axis=0) + 0.01 * rng.standard_normal((96, 3))
        squares = squared_distances(points)
        return with_copies_joined(pl.Series(labels(range(96))), np.arange(96), squares, squares).n_unique()

    found = np.median([units() for _ in range(15)])
    assert found == 96 if names == 1 else found <= 96 // names


@pytest.mark.parametrize("seed", range(12))
def test_no_generated_pair_gets_the_wrong_verdict(seed):
    pair = draw(seed, entities=100)
    verdict = judge(**pair.arguments, seed=seed)[0]["substitution"].verdict
    assert verdict != ("NOT_SUPPORTED" if pair.honest else "SUPPORTED")


@pytest.mark.parametrize("count", [12, 25, 45])
def test_a_faint_honest_pair_of_few_entities_is_not_refused_and_is_told_how_many_more(count, rng):
    claims = judge(related(rng, count, noise=2.0), unseal="always")[0]
    checks = [made for name in ("agreement", "accuracy", "individual") for made in claims[name].checks]
    unsettled = [made for made in checks if not made.passed]
    assert {made.passed for made in unsettled} == {None}
    assert all(" more" in made.note or "times as many" in made.note for made in unsettled)


def test_identical_objects_that_lost_different_repeats_of_a_drifting_rig_do_not_pass(rng):
    gain, honest = 1 + 0.25 * np.arange(4)[:, None], related(rng, repeats=4)
    same = {name: gain * sensed(np.ones((COUNT, 3)), rng, noise=0.3, repeats=4) for name in ("touch", "sound")}
    lost = rng.random(COUNT) < 0.4
    for values in (*same.values(), *honest.values()):
        values[lost, :, 2:] = np.nan
    assert judge(same, protocol=LISTS)[0]["substitution"].verdict != "SUPPORTED"
    assert judge(honest, protocol=LISTS)[0]["substitution"].verdict == "SUPPORTED"


@pytest.mark.parametrize("own", [0.0, 1.0])
def test_folds_tell_a_category_from_its_members(own, rng):
    category = np.arange(60) % 12
    latent = rng.standard_normal((12, 3))[category] + own * rng.standard_normal((60, 3))
    data = {name: sensed(latent, rng) for name in ("touch", "sound")}
    claims = judge(data, named(category=labels(category)), protocol=FOLDS)[0]
    assert [claims[name].verdict == "SUPPORTED" for name in ("within_category", "substitution")] == [bool(own)] * 2


def pressed(rng, most):
    """One press of 150 objects, of which every tenth is hard. The second sensor saturates at the stiffness `most`."""
    stiffness = np.exp(0.3 * rng.standard_normal((150, 1, 1)))
    stiffness[::10] = rng.uniform(8, 30, (15, 1, 1))
    curve = np.linspace(0.25, 3, 12)[:, None] ** rng.normal(1.3, 0.15, (150, 1, 1))
    clean = stiffness * curve, (np.minimum(stiffness, most) * curve) ** (2 / 3)
    split = np.repeat(["train", "dev", "test"], [90, 30, 30]).tolist()
    return study([each * rng.normal(1, 0.02, each.shape) for each in clean], split=split)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_few_hard_objects_count_and_are_named(seed):
    (good, metrics, _), (saturated, _, _) = (
        judge(**pressed(np.random.default_rng(seed), most), seed=seed) for most in (np.inf, 1.5)
    )
    assert (good["substitution"].verdict, metrics["lost.test"]) == ("SUPPORTED", 0)
    assert saturated["substitution"].verdict != "SUPPORTED"
    opened = saturated["development"].verdict == "SUPPORTED"
    named_first = 'test, most responses of "120", "130", "140" are' if opened else 'dev, most responses of "0", "10"'
    assert named_first in saturated["substitution"].reason


def test_the_advice_is_that_of_the_first_control_that_falls_short(rng):
    day = np.arange(150) // 6
    weather = rng.standard_normal((25, 2))[day]
    checks = judge(**study([each + 2 * pattern(weather, rng) for each in apart(rng, 150)], session=labels(day)))[0]
    (last,) = (c for c in checks["individual"].checks if (c.name, c.scope["modality"]) == ("unfamiliar", "b"))
    said = last.advice + last.note
    assert ("The session may be all that it knows" in said, "several names" in said) == (True, False)


@pytest.mark.parametrize("given", [["category"], ["session"], ["category", "session"]], ids=" ".join)
def test_a_claim_names_only_the_labels_that_were_read(given, rng):
    claims = judge(related(rng), named(**dict.fromkeys(given, labels(np.arange(COUNT) % 4))))[0]
    headline = claims.pop("substitution")
    assert (headline.verdict, "Before the controls" in headline.reason) == ("SUPPORTED", False)
    assert re.findall(r"No (\w+) was given", headline.reason) == sorted({"category", "session"} - set(given))
    said = " ".join(claim.question + claim.reason for claim in claims.values())
    assert [label for label in ("category", "session") if label in said] == given


def test_a_pass_without_labels_gives_its_scope_and_each_sensors_share(rng):
    claims, metrics, _ = judge(related(rng))
    reason = claims["substitution"].reason
    assert "No category or session was given, so what a kind or a day shares is not ruled out." in reason
    for name in ("sound", "touch"):
        least = 1 - max(metrics[f"nmmse.test.{name}.{panel}"] for panel in (0, 1))
        assert f'"{name}" explains {least:.0%}' in reason
