"""Welch spectra, and the features that are read off them."""

from functools import lru_cache

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from latentcert.builtin.haptic.settings import AccelSettings, AudioSettings
from latentcert.schema.base import Array, Floats

FLOOR = 1e-20
"""Added before the logarithm, so that silence is finite. It lies far under any sensor's noise."""
_BLOCK_VALUES = 2**15


def welch(signal: Floats, rate: float, window: int, hop: int) -> Floats:
    """One-sided density, averaged over Hann windows that have each lost their mean.

    signal (samples,) → (window // 2 + 1,), at multiples of `rate / window`
    """
    taper, segments = _hann(window), sliding_window_view(signal, window)[::hop]
    squares, step = np.zeros(2 * (window // 2 + 1)), max(1, _BLOCK_VALUES // window)
    for start in range(0, len(segments), step):
        block = segments[start : start + step]
        block = block - block.mean(axis=1, keepdims=True)
        block *= taper
        parts = scipy.fft.rfft(block).view(np.float64)
        squares += np.einsum("ij,ij->j", parts, parts)
    density = (squares[0::2] + squares[1::2]) / (len(segments) * rate * (taper @ taper))
    density[1 : (window + 1) // 2] *= 2
    return density


def spatial_frequencies(settings: AccelSettings) -> Floats:
    low, high = settings.cycles_per_mm
    return (np.linspace if settings.spacing == "linear" else np.geomspace)(low, high, settings.spatial_bins)


def spatial_spectra(axes: Floats, per_mm: float, window: int, hop: int, settings: AccelSettings) -> Floats:
    """log₁₀ density in g² per cycle/mm. axes (3, samples) → (3 × bins,), one axis after another"""
    wanted, known = spatial_frequencies(settings), np.fft.rfftfreq(window, 1 / per_mm)
    densities = [np.interp(wanted, known, welch(axis, per_mm, window, hop)) for axis in axes]
    return np.log10(np.concatenate(densities) + FLOOR)


def band_edges(rate: float, settings: AudioSettings) -> Array:
    """Band i holds the Welch bins from edge i up to, and without, edge i + 1."""
    low, high = settings.audio_hz
    return _band_edges(rate, settings.audio_window, low, high, settings.audio_bands)


def band_powers(sound: Floats, rate: float, settings: AudioSettings) -> Floats:
    """log₁₀ mean square in each band, where full scale is 1. sound (samples,) → (bands,)"""
    window, edges = settings.audio_window, band_edges(rate, settings)
    density = welch(sound, rate, window, window // 2)
    return np.log10(np.add.reduceat(density[: edges[-1]], edges[:-1]) * rate / window + FLOOR)


@lru_cache(maxsize=16)
def _band_edges(rate: float, window: int, low: float, high: float, bands: int) -> Array:
    return np.searchsorted(np.fft.rfftfreq(window, 1 / rate), np.geomspace(low, high, bands + 1))


@lru_cache(maxsize=32)
def _hann(window: int) -> Floats:
    return np.hanning(window + 1)[:-1]
