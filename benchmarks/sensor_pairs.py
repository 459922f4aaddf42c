"""Synthetic pairs of sensors with true answers: shared properties × curvature × noise × confounds × entities.

An entity has a few properties, which the first sensor reads in every query. The second reads all of them, most of their
variance, a sliver of it, or only properties of its own. The first two kinds are *honest*, and the others *hollow*: all
else that the sensors have in common is a confound, which says nothing of the individual entity.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

SHARED = {"all": 1.0, "most": 0.9, "sliver": 0.03, "none": 0.0}
"""The share of each property's variance that the second sensor can read."""
CURVATURES = ("linear", "saturating", "exponential", "folded", "waveform")
NOISES = ("low", "moderate", "high", "spikes", "sentinels", "lost queries", "idle channels", "one repeat")
CONFOUNDS = ("category", "day", "drift", "copies", "joint failures", "jolts")
ENTITIES = (30, 60, 100, 100, 200)
FOLDS_UNDER = 50
"""A study with fewer entities than this is cross-fitted, as the manual advises."""


@dataclass(frozen=True)
class Pair:
    """The arguments of `certify_substitution`, whether the pair is honest, and the factors that were drawn."""

    arguments: dict[str, Any]
    honest: bool
    factors: dict[str, Any]


def draw(seed: int, **fixed: Any) -> Pair:
    """Draw a study. Any factor may be `fixed`, such as `confounds=("day", "copies")`."""
    rng = np.random.default_rng(seed)

    def one_of(levels: Any) -> Any:
        return list(levels)[rng.integers(len(levels))]

    factors = {
        "shared": one_of(SHARED),
        "properties": one_of((1, 2, 3, 5)),
        "curvature": one_of(CURVATURES),
        "noise": one_of(NOISES),
        "confounds": tuple(map(str, rng.choice(CONFOUNDS, one_of((0, 1, 1, 1, 2)), replace=False))),
        "entities": one_of(ENTITIES),
        "queries": one_of((12, 18, 24)),
        "features": one_of((6, 10, 16)),
    } | fixed
    count, confounds, share = factors["entities"], factors["confounds"], SHARED[factors["shared"]]
    # Copies are one object under several names, with no group to say so.
    objects = np.arange(count) // (one_of((2, 4, 8)) if "copies" in confounds else 1)
    own, other = rng.standard_normal((2, objects.max() + 1, factors["properties"]))[:, objects]
    read = [own, np.sqrt(share) * own + np.sqrt(1 - share) * other]
    entities: dict[str, Any] = {"entity": [str(index) for index in range(count)]}
    if "category" in confounds:
        category = objects % max(count // one_of((6, 12, 25)), 2)
        centres = one_of((1.0, 2.0)) * rng.standard_normal((category.max() + 1, own.shape[1]))[category]
        read = [(each + centres) / np.sqrt(1 + centres.var()) for each in read]
        entities["category"] = [f"kind {each}" for each in category]
    if "copies" in confounds and share < 0.5:
        # Every object has a look of its own, by which the second sensor can know it again.
        read[1] = np.hstack([read[1], rng.standard_normal((objects.max() + 1, 30))[objects]])
    day = rng.permutation(count) // one_of((6, 10, 15))
    weather, drift = rng.standard_normal((day.max() + 1, 2))[day], rng.standard_normal(day.max() + 1)[day]
    failed = rng.random(count) < one_of((0.05, 0.15, 0.25))
    jolts = (rng.random(count) < one_of((0.05, 0.15))) * one_of((2.0, 5.0)) * rng.standard_normal(count)
    if "day" in confounds:
        entities["session"] = [f"day {each}" for each in day]

    modalities, noisy_one = {}, rng.integers(2)
    for number, (name, properties) in enumerate(zip(("first", "second"), read, strict=True)):
        shape = (factors["queries"], factors["features"])
        signal = _mixed(properties, shape, rng)
        if "day" in confounds:
            signal = signal + one_of((0.7, 1.5)) * _mixed(weather, shape, rng)
        signal = _bent(signal, factors["curvature"], is_response=number == 0)
        if "drift" in confounds:
            signal = signal + one_of((0.7, 1.5)) * drift[:, None, None] * rng.standard_normal(shape[1])
        if "jolts" in confounds:
            signal = signal + jolts[:, None, None] * rng.standard_normal(shape)
        if "joint failures" in confounds:
            signal[failed] = one_of((1.0, 4.0)) * rng.standard_normal(shape)
        is_wave = factors["curvature"] == "waveform" and number == 1
        noise = factors["noise"] if number == noisy_one or factors["noise"] in NOISES[:3] + NOISES[-1:] else "moderate"
        modalities[name] = _recorded(signal, noise, is_wave, rng)
    protocol = {"folds": 5} if count < FOLDS_UNDER else {}
    return Pair({"modalities": modalities, "entities": entities, "protocol": protocol}, share > 0.5, factors)


def _mixed(properties: np.ndarray, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """A random linear reading of the properties for each query and feature, of about unit variance."""
    width = properties.shape[1]
    return np.einsum("ek,kqf->eqf", properties, rng.standard_normal((width, *shape))) / np.sqrt(width)


def _bent(signal: np.ndarray, curvature: str, is_response: bool) -> np.ndarray:
    """A signal through a sensor's curve, at about its former size."""
    if curvature == "saturating":
        return 1.4 * np.tanh(1.5 * signal)
    if curvature == "exponential":
        return 1.5 * np.exp(0.5 * signal)
    if curvature == "folded" and not is_response:
        return 1.3 * np.abs(signal + 0.7)
    return signal


def _recorded(signal: np.ndarray, noise: str, is_wave: bool, rng: np.random.Generator) -> np.ndarray:
    """Noisy repeats of a signal: (entities, queries, repeats, features). In a wave, it sets the gains of six tones."""
    values = np.repeat(signal[:, :, None], 1 if noise == "one repeat" else 2, axis=2)
    if is_wave:
        gains, pitches = np.exp(0.5 * values[..., :6, None]), np.geomspace(0.35, 2.7, 6)[:, None]
        values = np.sum(gains * np.sin(pitches * np.arange(128) + rng.uniform(0, 7, gains.shape)), axis=-2)
    elif noise == "idle channels":
        values = np.concatenate([values, np.zeros((*values.shape[:3], 40))], axis=3)
    values = values + {"low": 0.1, "high": 0.7}.get(noise, 0.3) * rng.standard_normal(values.shape)
    if noise == "spikes":
        values += 100 * (rng.random(values.shape) < 0.005) * rng.choice([-1, 1], values.shape)
    if noise in ("sentinels", "lost queries"):
        values[rng.random(values.shape[:3]) < 0.04] = -999.0 if noise == "sentinels" else np.nan
    return values
