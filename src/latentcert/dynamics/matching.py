"""Overlap: what other actions were taken from states like this one, and how much of an action its state decides."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from latentcert.dynamics.state import State
from latentcert.numerics.ridge import PENALTY_WITHOUT_DEV, Ridge
from latentcert.numerics.seeds import stream
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import row_blocks

MOST_STARTS = 10_000
"""Of either side. More are sampled evenly."""
GUESSES = ("mean", "ridge", "neighbours")
_NEIGHBOURS = 5
_TIE = 1e-9
_MOST_LABELS = 256


@dataclass(frozen=True)
class Starts:
    states: Floats
    actions: Floats
    """(starts, columns): what was done from each, one-hot or standardised."""


@dataclass(frozen=True)
class Matching:
    matched: Array
    """For each held start, the training start whose actions it borrows."""
    unexplained: dict[str, Floats]
    """Each held action's squared distance from their `mean`, and from what `ridge` and its `neighbours` expect."""


def match(state: State, train: Starts, held: Starts, seed: int) -> Matching:
    distinct, index = np.unique(held.states, axis=0, return_inverse=True)
    index, draws = index.ravel(), stream(seed, "matched-actions").random(len(held.states))
    matched, expected = np.empty(len(index), np.int64), np.empty_like(held.actions)
    for block in row_blocks(len(distinct), len(train.states)):
        near = _neighbours(state, distinct[block], train.states)
        rows = np.flatnonzero((index >= block.start) & (index < block.stop))
        own = index[rows] - block.start
        counts = np.diff(near.indptr)[own]
        matched[rows] = near.indices[near.indptr[own] + (draws[rows] * counts).astype(np.int64)]
        expected[rows] = (near @ train.actions)[own] / counts[:, None]
    guesses = {"mean": held.actions.mean(axis=0), "ridge": _ridge(state, train, held), "neighbours": expected}
    return Matching(matched, {name: np.square(held.actions - guess).sum(axis=1) for name, guess in guesses.items()})


def _neighbours(state: State, held: Floats, train: Floats) -> scipy.sparse.csr_array:
    """The five nearest, with all that tie with the fifth: among equal labels, any five would be arbitrary."""
    numeric = [variable.labels is None for variable in state]
    distances = (-2 * held[:, numeric]) @ train[:, numeric].T + np.square(train[:, numeric]).sum(axis=1)
    for variable, ours, theirs in state.each(held, train):
        if variable.labels is not None:
            distances += variable.loss(ours[:, None], theirs)
    last = min(_NEIGHBOURS, len(train)) - 1
    return scipy.sparse.csr_array(distances <= np.partition(distances, last, axis=1)[:, [last]] + _TIE)


def _ridge(state: State, train: Starts, held: Starts) -> Floats:
    features = state.features(train.states, _MOST_LABELS)
    if not features.size:
        return train.actions.mean(axis=0)
    fit = Ridge.of(Spectrum.of(Matrix.of(features)), Matrix.of(train.actions)).fit(PENALTY_WITHOUT_DEV)
    return fit(state.features(held.states, _MOST_LABELS))
