"""Turning a sensor's raw recordings into features: through a user's encoder, or as the spectrum of a time axis."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from latentcert.checks.arrays import Array, Floats
from latentcert.errors import InputError
from latentcert.inputs.arrays import read_arrays
from latentcert.inputs.calling import as_given_type, seeded, with_tensors

SPECTRUM = "spectrum"
"""What a user gives in place of an encoder, to get the spectral features of a time axis."""
LEAST_SAMPLES = 16
"""The shortest series that has spectral features."""
FLOOR = 1e-20
"""A power that is added before the logarithm, so that silence is finite. It lies far under any sensor's noise."""

_BATCH, _BATCH_VALUES = 256, 2**22
_BLOCK_VALUES = 2**15
_LONGEST_WINDOW, _BANDS, _PIECES = 4096, 32, 4
_DYNAMIC_RANGE = 1e-10
"""A power under this share of its series' variance is rounding."""


def encode(
    encoder: Callable[[Any], Any] | str, raw: Array, name: str, given_as: np.dtype[Any] | None = None, like: Any = None
) -> Floats:
    """The features of each recording: (n, ...) → (n, features). One that is not finite throughout is lost, and is NaN.

    `encoder` is `SPECTRUM`, or a function from a batch of recordings to an array with a row for each. It gets copies,
    in the type `given_as` that the user's array had, and as tensors if it is a torch module or `like` is a tensor.
    NumPy's and torch's global generators are seeded for it. `name` is what messages call the recordings.
    """
    if isinstance(encoder, str) and encoder == SPECTRUM:
        if raw.ndim < 2 or raw.shape[1] < LEAST_SAMPLES:
            raise InputError(
                f"{name} has recordings of shape {raw.shape[1:]}, and a spectrum needs {LEAST_SAMPLES} samples or "
                "more. Give each as (time,) or (time, channel)."
            )
        function, given_as = _spectra_of_channels, None
    elif callable(encoder) and not isinstance(encoder, type):
        function = with_tensors(encoder, like)
    else:
        raise InputError(f'The encoder of {name} must be a function, a torch module or "{SPECTRUM}".')
    size = min(_BATCH, max(1, _BATCH_VALUES // max(math.prod(raw.shape[1:]), 1)))
    features = None
    with seeded(0):
        for start in range(0, len(raw), size):
            batch = np.asarray(raw[start : start + size])
            whole = np.flatnonzero(np.isfinite(batch).reshape(len(batch), -1).all(axis=1))
            if not len(whole):
                continue
            width = None if features is None else features.shape[1]
            rows = _feature_rows(function(as_given_type(batch[whole], given_as)), len(whole), width, name)
            if features is None:
                features = np.full((len(raw), rows.shape[1]), np.nan)
            features[start + whole] = rows
    if features is None:
        raise InputError(f"Every recording of {name} has an empty or non-finite value. Give some that are whole.")
    return features


def _feature_rows(result: object, count: int, width: int | None, name: str) -> Array:
    """Check what an encoder returned for `count` recordings, and flatten it to (count, features)."""
    wanted = f"Return one array of numbers with a row for each recording, here ({count}, {width or 'features'})."
    if result is None or isinstance(result, tuple | dict):
        what = "nothing" if result is None else f"a {type(result).__name__}"
        raise InputError(f"The encoder of {name} returned {what}. {wanted}")
    values = next(iter(read_arrays(result, f"the encoder of {name}").values())).values
    is_rows = values.dtype.kind == "f" and values.shape[:1] == (count,) and values.size
    if not is_rows or width not in (None, values.size // count):
        raise InputError(f"The encoder of {name} returned shape {values.shape}. {wanted}")
    if not np.isfinite(values).all():
        raise InputError(f"The encoder of {name} returned a value that is not finite, for a recording that is whole.")
    return values.reshape(count, -1)


def _spectra_of_channels(batch: Array) -> Floats:
    """The spectral features of each channel of some recordings: (n, time, ...) → (n, ..., features)."""
    return spectral_features(np.moveaxis(batch, 1, -1).astype(np.float64))


def spectral_features(series: Floats) -> Floats:
    """Features of evenly sampled series that their phase barely moves: (..., time) → (..., features).

    They are the log₁₀ power in up to 32 bands that are evenly spread in log frequency, then the log₁₀ variance of each
    quarter of the series, and then each quarter's mean.
    """
    window = min(series.shape[-1], _LONGEST_WINDOW)
    edges = np.unique(np.geomspace(1, window // 2 + 1, _BANDS + 1).round().astype(np.intp))
    pieces = np.array_split(series, _PIECES, axis=-1)
    variances = np.stack([piece.var(axis=-1) for piece in pieces], axis=-1)
    powers = np.concatenate([band_powers(series, 1.0, window, edges), variances], axis=-1)
    floor = FLOOR + _DYNAMIC_RANGE * series.var(axis=-1, keepdims=True)
    means = np.stack([piece.mean(axis=-1) for piece in pieces], axis=-1)
    return np.concatenate([np.log10(powers + floor), means], axis=-1)


def band_powers(signal: Floats, rate: float, window: int, edges: Array) -> Floats:
    """The mean square in each band, from Welch windows that overlap by half: (..., samples) → (..., bands).

    Band i runs from the bin `edges[i]` up to, and without, the bin `edges[i + 1]`.
    """
    density = welch(signal, rate, window, window // 2)
    return np.add.reduceat(density[..., : edges[-1]], edges[:-1], axis=-1) * rate / window


def welch(signal: Floats, rate: float, window: int, hop: int) -> Floats:
    """Welch's one-sided power spectral density, over Hann windows that have each lost their mean.

    The last axis, of samples, becomes one of the multiples of `rate / window` from 0 to half of the rate.
    """
    taper, segments = _hann(window), sliding_window_view(signal, window, axis=-1)[..., ::hop, :]
    count, step = segments.shape[-2], max(1, _BLOCK_VALUES // window)
    squares = np.zeros((*signal.shape[:-1], 2 * (window // 2 + 1)))
    for start in range(0, count, step):
        block = segments[..., start : start + step, :]
        block = block - block.mean(axis=-1, keepdims=True)
        block *= taper
        parts = np.ascontiguousarray(scipy.fft.rfft(block)).view(np.float64)
        squares += np.einsum("...ij,...ij->...j", parts, parts)
    density = (squares[..., 0::2] + squares[..., 1::2]) / (count * rate * (taper @ taper))
    density[..., 1 : (window + 1) // 2] *= 2
    return density


@lru_cache(maxsize=32)
def _hann(window: int) -> Floats:
    """A periodic Hann window of this many samples."""
    return np.hanning(window + 1)[:-1]
