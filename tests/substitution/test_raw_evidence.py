"""Sensors whose recordings are no features yet: images through an encoder, waveforms, and time series in a table."""

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert import InputError
from latentcert.inputs.encoders import spectral_features
from latentcert.inputs.measurements import read_measurements
from tests.sensors import judge, sensed

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def camera(rng):
    """A touch sensor, and one picture of each entity whose rows' brightness shows the same properties."""
    latent = rng.standard_normal((80, 3))
    rows = sensed(latent, rng, features=8, queries=1, repeats=1)[..., None]
    pictures = np.clip(128 + 20 * rows + 10 * rng.standard_normal((80, 1, 1, 8, 8)), 0, 255).astype(np.uint8)
    return {"touch": sensed(latent, rng, queries=12, features=4), "camera": pictures}


def test_pictures_pass_through_an_encoder_and_a_look_outlives_it(camera, rng, tmp_path):
    def brightness(batch):
        assert (batch.dtype, batch.shape[1:]) == (np.uint8, (8, 8))
        return batch.mean(axis=2)

    made = latentcert.certify_substitution(camera, encoder=brightness, out=tmp_path / "run")
    assert made.verdict == "SUPPORTED"
    assert any(note.startswith("The recordings of camera became 8 features each") for note in made.notes)
    other = camera | {"touch": rng.standard_normal(camera["touch"].shape)}
    blind = latentcert.certify_substitution(other, encoder={"camera": lambda batch: batch[:, 0, 0]})
    assert (blind.verdict != "SUPPORTED", blind.standing) == (True, "outcome_aware")


@pytest.mark.parametrize(
    ("encoder", "message"), [(None, "need an encoder"), ({"cam": np.ravel}, 'An encoder is given for "cam"')]
)
def test_pictures_without_their_encoder_are_refused(encoder, message, camera):
    with pytest.raises(InputError, match=message):
        latentcert.certify_substitution(camera, encoder=encoder)


def test_waveforms_are_responses_through_their_spectrum(rng):
    latent = rng.standard_normal((80, 2))
    gains = np.exp(0.5 * sensed(latent, rng, features=3, queries=12, noise=0.1))[..., None]
    waves = np.sum(gains * np.sin([[0.4], [1.1], [2.5]] * np.arange(64) + rng.uniform(0, 7, gains.shape)), axis=-2)
    data = {"microphone": waves + 0.05 * rng.standard_normal(waves.shape), "touch": sensed(latent, rng, queries=12)}
    assert judge(data, source={"encoders": {"microphone": "spectrum"}})[0]["substitution"].verdict == "SUPPORTED"


@pytest.fixture
def series(rng):
    """Series (entity, query, time, channel), and a shuffled table of them that lacks one."""
    values = rng.standard_normal((3, 2, 20, 2))
    entity, query, time = np.indices(values.shape[:3]).reshape(3, -1)
    columns = {"entity": entity, "query": query, "time": 0.1 * time, "x": values[..., 0].ravel()}
    table = pl.DataFrame(columns | {"y": values[..., 1].ravel()})[20:]
    return values, table.sample(fraction=1, shuffle=True, seed=0)


def test_a_table_with_a_time_column_gives_each_channels_spectrum(series):
    values, table = series
    expected = spectral_features(values.swapaxes(2, 3)).reshape(3, 2, 1, -1)
    expected[0, 0] = np.nan
    np.testing.assert_allclose(read_measurements(table, "gyro", {}).values, expected)
    own = read_measurements(table, "gyro", {}, encoder=lambda batch: batch[:, -1])
    np.testing.assert_allclose(own.values[1:, :, 0], values[1:, :, -1])


def test_series_of_unequal_length_or_with_a_time_twice_are_refused(series):
    _, table = series
    with pytest.raises(InputError, match="has 19 samples, and most have 20"):
        read_measurements(table[1:], "gyro", {})
    with pytest.raises(InputError, match="that time twice"):
        read_measurements(pl.concat([table, table]), "gyro", {})
