"""Missed effect: is there an action whose effect the predictions lack, reverse or invent?

The slope of `effect` looks only along the differences that a model predicts, and pools the actions. A model that feels
one torque of four scores 1 there. Here each action in turn is regressed on, and must not explain the model's mistakes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy import special

from latentcert.claims.checks import ChecksAndMetrics, check
from latentcert.dynamics.gates import StateGates
from latentcert.dynamics.state import State
from latentcert.numerics.ridge import PENALTY_WITHOUT_DEV, Ridge
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats

_MOST_LABELS = 64
_LEAST_SHARE = 0.25
_STARTS_A_FEATURE = 4
_NOTHING = 1e-6


def surprises(train: Matrix, train_actions: Floats, held: Matrix, held_actions: Floats) -> Floats:
    """What the representation does not foretell of each held action, so that a policy confounds nothing."""
    policy = Ridge.of(Spectrum.of(train), Matrix.of(train_actions)).fit(PENALTY_WITHOUT_DEV)
    return held_actions - np.vstack([policy(held.read(block)) for block in held.slices()])


def apart_from_start(state: State, surprises: Floats, start: Floats) -> Floats:
    """Less their chance agreement with the held starts, whose drift over many steps would swamp an action's effect."""
    features = np.column_stack([np.ones(len(start)), state.features(start, _MOST_LABELS)])
    if len(start) < _STARTS_A_FEATURE * features.shape[1]:
        return surprises
    return surprises - features @ np.linalg.lstsq(features, surprises, rcond=_NOTHING)[0]


@dataclass(frozen=True)
class Responses:
    """Held starts, and what the reader makes of them some steps on."""

    actions: Sequence[str | None]
    """The name of each column of the surprises, or None for one that is too rare to judge."""
    surprises: Floats
    """(starts, actions or components), of the action that is taken from the start."""
    start: Floats
    end: Floats
    predicted: Floats
    units: Array
    predicted_start: Floats | None = None
    """Where the model stood at the start, if that lies within a rollout."""


def missed_checks(
    name: str, measure: str, state: State, steps: Sequence[Responses], gates: StateGates
) -> ChecksAndMetrics:
    judged = [(at, column) for at in steps for column, action in enumerate(at.actions) if action is not None]
    judged = [(at, column) for at, column in judged if len(np.unique(at.units)) >= gates.min_units]
    if not judged:
        return [], {}
    missed, sizes = np.transpose([_missed(state, at, column, gates.alpha / len(judged)) for at, column in judged])
    shares = missed / np.maximum(sizes, max(_LEAST_SHARE * sizes.max(), _NOTHING))
    worst, column = judged[shares.argmax()]
    fails = f'The predictions get the effect of "{worst.actions[column]}" wrong'
    return [
        check(name, shares.max(), "<", gates.missed_effect, origin="ours", measure=measure, form="percent", fails=fails)
    ], {name.removeprefix("guard_"): shares.max()}


def _missed(state: State, at: Responses, column: int, alpha: float) -> tuple[float, float]:
    """The least size that the slope of the mistakes can have, and the larger of the real and the predicted slope's."""
    start, end, predicted = (state.features(states, _MOST_LABELS) for states in (at.start, at.end, at.predicted))
    if at.predicted_start is not None:
        predicted = predicted + start - state.features(at.predicted_start, _MOST_LABELS)
    z = at.surprises[:, column] - at.surprises[:, column].mean()
    if (scatter := z @ z) <= _NOTHING**2 * len(z) or not start.size:
        return 0.0, 0.0
    real, expected = (z @ (states - start) / scatter for states in (end, predicted))
    index = np.unique(at.units, return_inverse=True)[1]
    by_unit = scipy.sparse.csr_array((z, (index, np.arange(len(z))))) @ (end - predicted - np.outer(z, real - expected))
    count = len(by_unit)
    errors = np.sqrt(np.square(by_unit).sum(axis=0) * count / (count - 1)) / scatter
    margin = special.stdtrit(count - 1, 1 - alpha / (2 * len(real))) * errors
    least = np.maximum(np.abs(real - expected) - margin, 0)
    return float(np.linalg.norm(least)), float(max(np.linalg.norm(real), np.linalg.norm(expected)))
