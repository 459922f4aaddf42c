"""Honest and hollow sensors, and evidence as labs have it, under the default compilers."""

import os

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.checks.arrays import Bundle
from latentcert.errors import InputError
from latentcert.execution.evaluation import energy_score
from latentcert.execution.gaps import Filler
from latentcert.execution.ridge_compiler import _PENALTIES, _ridge_path, fit_ridge, ridge_factors
from latentcert.stored.digests import bundle_digest
from latentcert.stored.studies import earlier_part_digest
from tests.execution import tanks
from tests.execution.judging import judged
from tests.execution.test_own_executor import Bilinear

pytestmark = pytest.mark.usefixtures("no_report")
SEEDS = range(int(os.environ.get("LATENTCERT_TEST_SEEDS", "1")))
MADE = tanks.tables()
COUNT = MADE["entities"].height
U = (MADE["entities"]["attribute_leak"].to_numpy() - 0.25) / 0.07
V = (MADE["entities"]["attribute_pump"].to_numpy() - 1) / 0.15


def sensed(made=MADE, **sensors):
    """The tanks under other sensors. Their executor is given, so that none is trained."""
    return tanks.with_executor(Bilinear(), made, compiler_updates=20) | {"modalities": sensors}


def noisy(rng, *columns, noise=0.2):
    return np.column_stack(columns) + noise * rng.standard_normal((COUNT, len(columns)))


def ringing(rng, seen, samples=96):
    """Waveforms of random phase, whose pitch alone tells the property."""
    return np.sin((1 + 0.3 * seen[:, None]) * np.arange(samples) + rng.uniform(0, 2 * np.pi, (COUNT, 1)))


def spiky(rng, values):
    return np.where(rng.random(values.shape) < 0.02, -999, values)


FAMILIES = {
    "complementary": (True, lambda rng: (noisy(rng, U), noisy(rng, V))),
    "two noisy views": (True, lambda rng: (noisy(rng, U, V, noise=0.5), noisy(rng, U, V, noise=0.5))),
    "curved": (True, lambda rng: (np.exp(noisy(rng, U)), np.tanh(noisy(rng, V)))),
    "a waveform": (True, lambda rng: (ringing(rng, U), noisy(rng, V))),
    "a time series": (True, lambda rng: (ringing(rng, U)[..., None], noisy(rng, V))),
    "sentinels": (True, lambda rng: (spiky(rng, noisy(rng, U, U, U)), noisy(rng, V))),
    "one is noise": (False, lambda rng: (noisy(rng, U, V), noisy(rng, 0 * U, 0 * U))),
    "one is constant": (False, lambda rng: (noisy(rng, U, V), np.ones(COUNT))),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_honest_sensors_pass_and_hollow_ones_do_not(family, seed):
    honest, make = FAMILIES[family]
    a, b = make(np.random.default_rng(seed))
    assert (judged(sensed(a=a, b=b)).verdict == "SUPPORTED") == honest


@pytest.mark.parametrize("seed", SEEDS)
def test_honest_sensors_with_few_entities_are_undecided_and_not_refused(seed):
    rng, splits = np.random.default_rng(seed), ["train"] * 30 + ["dev"] * 10 + ["test"] * 10
    few = MADE | {"entities": MADE["entities"].head(50).with_columns(split=pl.Series(splits))}
    few["trajectories"] = MADE["trajectories"].filter(pl.col("entity") < "050")
    made = judged(sensed(few, a=noisy(rng, U, V, noise=1)[:50], b=noisy(rng, U, V, noise=1)[:50]))
    assert (made.verdict, "more test entities" in made.claims["execution"].reason) == ("UNTESTABLE", True)


def test_a_property_that_no_sensor_sees_costs_the_papers_verdict_alone():
    rng = np.random.default_rng(0)
    made = judged(sensed(a=noisy(rng, V, noise=0.7), b=noisy(rng, V, noise=0.7)))
    assert made.metrics["information.least"] < 1e-3
    assert made.claims["fusion_closure"].verdict != "NOT_SUPPORTED"
    assert (made.claims["belief_form"].verdict, made.claims["execution"].paper_verdict) == ("NOT_SUPPORTED",) * 2


@pytest.mark.parametrize("reads", ["entity", "session"])
def test_a_sensor_must_tell_more_than_the_session(reads):
    rng, session = np.random.default_rng(0), np.digitize(U, [-0.6, 0.6])
    made = MADE | {"entities": MADE["entities"].with_columns(session=pl.Series([f"day {n}" for n in session]))}
    sensors = {"a": noisy(rng, U if reads == "entity" else session, noise=0.05), "b": noisy(rng, V, noise=0.05)}
    claims = judged(sensed(made, **sensors)).claims
    unmet = [(made.name, made.scope) for made in claims["fusion_closure"].checks if not made.passed]
    assert unmet == ([("within_session", {"modality": "a"})] if reads == "session" else [])
    assert (claims["execution"].verdict == "SUPPORTED", claims["execution"].paper_verdict) == (not unmet, "SUPPORTED")
    assert "was given" not in claims["execution"].reason


def test_a_pass_says_that_no_session_was_given():
    rng = np.random.default_rng(0)
    headline = judged(sensed(a=noisy(rng, U, noise=0.05), b=noisy(rng, V, noise=0.05))).claims["execution"]
    assert (headline.verdict, "No session was given" in headline.reason) == ("SUPPORTED", True)


def test_an_earlier_releases_digest_of_a_part_leaves_the_session_out():
    part = Bundle(tables={"entities": MADE["entities"]})
    later = Bundle(tables={"entities": MADE["entities"].with_columns(session=pl.lit("monday"))})
    assert earlier_part_digest({"certificate": "execution", "method_version": 2}, {}, "dev", later) == bundle_digest(
        part
    )


def test_images_go_through_the_users_encoder_in_the_order_of_the_entities_table(tmp_path):
    rng, order = np.random.default_rng(0), np.random.default_rng(1).permutation(COUNT)
    images = (128 + 40 * U[:, None, None, None] + rng.normal(0, 5, (COUNT, 6, 6, 3))).astype(np.uint8)

    def brightness(batch):
        assert batch.dtype == np.uint8
        return batch.mean(axis=(1, 2))

    given = sensed(MADE | {"entities": MADE["entities"][order]}, camera=images[order], hum=MADE["hum"])
    assert latentcert.certify_execution(**given, encoder=brightness, out=tmp_path).verdict == "SUPPORTED"


@pytest.mark.parametrize(
    ("camera", "encoder", "message"),
    [
        (np.zeros((COUNT, 6, 6, 3)), None, "Give encoder="),
        (np.zeros((COUNT - 1, 6)), None, "there are 180 entities"),
        (np.zeros((COUNT, 6)), {"camara": np.sum}, 'Did you mean "camera"'),
        (np.zeros((COUNT, 6)), {"camera": "pixels"}, "must be a function"),
        (np.zeros((COUNT, 6)), {"hum": lambda batch: batch[:1]}, "returned shape"),
    ],
)
def test_a_bad_array_or_encoder_is_refused(camera, encoder, message):
    with pytest.raises(InputError, match=message):
        latentcert.certify_execution(**sensed(camera=camera, hum=MADE["hum"]), encoder=encoder)


@pytest.mark.slow
def test_lost_rows_cost_those_rows_alone(tmp_path, cli):
    def lossy(table):
        return table.sample(fraction=0.95, seed=0).filter(~pl.col("entity").is_in(["003", "100", "170"]))

    rows = MADE["trajectories"].sample(fraction=0.95, seed=0)
    whole_words = (pl.col("entity") == "010") & (pl.col("word") == "top swap")
    whole_words |= (pl.col("entity") == "150") & pl.col("word").is_in(tanks.TEST)
    blank = pl.when(pl.int_range(pl.len()) % 97 > 0).then("level_2")
    made = MADE | {"trajectories": rows.filter(~whole_words).with_columns(blank), "drip": lossy(MADE["drip"])}
    lost, whole = latentcert.certify_execution(**tanks.arguments(made), out=tmp_path / "run"), judged(tanks.arguments())
    assert (lost.verdict, any("values are lost" in note for note in lost.notes)) == ("SUPPORTED", True)
    assert lost.metrics["oracle.nmse.test"] < 0.02
    assert lost.metrics["nmse.fused"] == pytest.approx(whole.metrics["nmse.fused"], abs=0.02)
    energy = {
        (entity, row): value for entity, row, value in lost.predictions().select("entity", "row", "energy").rows()
    }
    assert energy["150", "fused"] is None
    assert energy["170", "modality.drip"] == pytest.approx(energy["170", "prior"])
    assert cli("export", lost.path, tmp_path / "files")[0] == 0
    assert latentcert.run(tmp_path / "files/study.toml", tmp_path / "again").metrics == lost.metrics


def test_a_lost_value_is_left_out_of_the_energy_score():
    rng = np.random.default_rng(0)
    nodes, observed, weights = rng.standard_normal((1, 4, 3)), rng.standard_normal((2, 3)), np.full(4, 0.25)
    observed[0, 0] = observed[1] = np.nan
    scores = energy_score(nodes, weights, observed)
    assert scores == pytest.approx([energy_score(nodes[0, :, 1:], weights, observed[0, 1:]), np.nan], nan_ok=True)


def test_gaps_in_rows_of_low_rank_are_filled_almost_exactly():
    rng = np.random.default_rng(0)
    whole = rng.standard_normal((80, 2)) @ rng.standard_normal((2, 60)) + 100
    rows = np.where(rng.random(whole.shape) < 0.1, np.nan, whole)
    assert np.square(Filler.of(rows)(rows) - whole)[np.isnan(rows)].mean() < 0.02 * whole.var(axis=0).mean()


def test_the_errors_of_left_out_groups_are_those_of_refitting():
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

    rng = np.random.default_rng(0)
    features, theta, groups = rng.standard_normal((30, 4)), rng.standard_normal((30, 2)), rng.integers(12, size=30)
    features -= features.mean(axis=0)
    _, errors = list(_ridge_path(features, theta, groups))[14]
    ridge = Ridge(_PENALTIES[14] * np.square(features).sum())
    assert errors == pytest.approx(
        theta - cross_val_predict(ridge, features, theta, groups=groups, cv=LeaveOneGroupOut())
    )


def test_a_noisy_reading_of_one_coordinate_gives_the_textbook_factor():
    rng = np.random.default_rng(0)
    theta = rng.standard_normal((1200, 2))
    theta = theta @ np.linalg.inv(np.linalg.cholesky(np.cov(theta.T))).T
    read = (theta[:, 0] + 0.5 * rng.standard_normal(1200))[:, None, None]
    ridge = fit_ridge(read[:1000], theta[:1000], np.arange(1000), (read[1000:], theta[1000:]))
    centre, information = ridge_factors(ridge, "full", np.ones((1, 1, 1)))
    assert information[0] == pytest.approx(np.diag([4, 0]), abs=0.4)
    assert information[0] @ centre[0] == pytest.approx([4, 0], abs=0.4)


@pytest.mark.slow
def test_a_gru_is_chosen_where_it_reads_what_no_regression_can():
    rng, steps = np.random.default_rng(0), np.arange(8)
    # The reading comes at a random step, which a second channel marks. The other steps are loud noise.
    marked = steps == rng.integers(8, size=(COUNT, 1))
    evidence = np.stack([np.where(marked, U[:, None], rng.normal(size=marked.shape)), marked], 2)
    made = judged(sensed(a=evidence, b=noisy(rng, V)), compiler_updates=150, compiler_rate=0.02)
    assert made.facts["compilers"] == {"a": "gru", "b": "ridge"}
    assert made.claims["fusion_closure"].verdict == "SUPPORTED"
