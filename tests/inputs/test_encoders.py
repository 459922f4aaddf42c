"""Raw recordings through a user's encoder, and the spectral features of a time axis."""

import numpy as np
import pytest
import scipy.signal

from latentcert import InputError
from latentcert.inputs.encoders import encode, spectral_features, welch


@pytest.fixture
def images():
    return np.random.default_rng(0).integers(256, size=(600, 4, 5)).astype(np.float64)


def test_an_encoder_gets_batches_in_the_users_type_and_no_lost_recording(images):
    images[3, 0, 0], seen = np.nan, []

    def encoder(batch):
        seen.append((batch.dtype, len(batch)))
        return batch.mean(axis=1)

    features = encode(encoder, images, "camera", np.dtype(np.uint8))
    assert seen == [(np.uint8, 255), (np.uint8, 256), (np.uint8, 88)]
    assert np.isnan(features[3]).all()
    np.testing.assert_allclose(np.delete(features, 3, 0), np.delete(images.mean(axis=1), 3, 0))


def test_an_encoder_that_alters_its_batch_or_draws_numbers_harms_nothing(images):
    def encoder(batch):
        batch += np.random.random(batch.shape)
        return batch

    kept = images.copy()
    assert np.array_equal(encode(encoder, images, "camera"), encode(encoder, images, "camera"))
    assert np.array_equal(images, kept)


def test_a_torch_module_gets_tensors(images):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(5, 2)
    expected = module(torch.tensor(images, dtype=torch.float32)).detach().numpy().reshape(600, 8)
    np.testing.assert_allclose(encode(module, images, "camera"), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (lambda batch: None, "returned nothing"),
        (lambda batch: (batch, batch), "returned a tuple"),
        (lambda batch: batch[0], r"returned shape \(4, 5\)"),
        (lambda batch: np.ones((len(batch), len(batch))), r"here \(88, 256\)"),
        (lambda batch: batch * np.nan, "not finite"),
        ("resnet", "must be a function"),
        ("spectrum", "needs 16 samples"),
    ],
)
def test_an_encoder_that_cannot_serve_is_named(encoder, message, images):
    with pytest.raises(InputError, match=message):
        encode(encoder, images, "camera")


def test_welch_of_many_series_equals_scipys():
    series = np.random.default_rng(0).standard_normal((3, 2, 500))
    expected = scipy.signal.welch(series, 50.0, nperseg=64, noverlap=40)[1]
    np.testing.assert_allclose(welch(series, 50.0, 64, 24), expected, rtol=1e-9)


def test_spectral_features_follow_the_pitch_and_not_the_phase():
    noise = 0.01 * np.random.default_rng(0).standard_normal(256)
    low, shifted, high = spectral_features(np.sin([[0.5], [0.5], [1.5]] * np.arange(256) + [[0], [2], [0]]) + noise)
    assert np.linalg.norm(low - shifted) < np.linalg.norm(low - high) / 5


def test_each_channel_has_its_own_spectrum():
    series = np.random.default_rng(0).standard_normal((5, 40, 2))
    expected = np.hstack([spectral_features(series[..., channel]) for channel in (0, 1)])
    np.testing.assert_allclose(encode("spectrum", series, "gyro"), expected)
