"""Linear readers of a state, fitted on true training representations. Each variable has a penalty of its own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from latentcert.dynamics.state import State
from latentcert.numerics.probes import Probe, discriminants, regressions
from latentcert.numerics.ridge import PENALTIES, PENALTY_WITHOUT_DEV
from latentcert.numerics.seeds import stream
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import row_blocks

_PENALTIES = PENALTIES[::-1]
_LARGEST_LOSS = 4.0
_TIE, _ROUNDING = 1e-6, 1e-12

Labelled = tuple[Matrix, Floats]
"""Representations, and the states that should be read from them."""
Chosen = dict[str, tuple[Probe, list[float]]]
"""Probes by name, each with its variables' penalties."""


def read_state(state: State, probe: Probe, h: Floats) -> Floats:
    """The probe has one score for each number, and one for each value of each label, in the variables' order."""
    read, edges = np.empty((len(h), len(state))), np.cumsum([0, *state.widths])
    # Thousands of labels would make the scores far larger than the rows.
    for block in row_blocks(len(h), 8 * max(probe.weights.shape)):
        scores = probe(h[block])
        for index, variable in enumerate(state):
            own = scores[:, edges[index] : edges[index + 1]]
            read[block, index] = own[:, 0] if variable.labels is None else own.argmax(axis=1)
    return read


def fit_probes(state: State, rows: Matrix, truth: Floats, dev: Labelled, seed: int) -> tuple["Candidates", Chosen]:
    """The probes `true` and `permuted`, and the former's candidates, among which a reader is chosen."""
    spectrum = Spectrum.of(rows)
    candidates = {name: Candidates.of(state, spectrum, each) for name, each in true_and_permuted(truth, seed).items()}
    return candidates["true"], {name: each.best([dev]) for name, each in candidates.items()}


def true_and_permuted(states: Array, seed: int) -> dict[str, Array]:
    return {"true": states, "permuted": states[stream(seed, "permuted-labels").permutation(len(states))]}


@dataclass(frozen=True)
class Candidates:
    """One probe of the whole state for each penalty, from the largest down."""

    state: State
    probes: list[Probe]

    @classmethod
    def of(cls, state: State, spectrum: Spectrum, truth: Floats) -> "Candidates":
        numeric = [index for index, variable in enumerate(state) if variable.labels is None]
        numbers = regressions(spectrum, truth[:, numeric]) if numeric else None
        labels = {i: discriminants(spectrum, truth[:, i]) for i in range(len(state)) if i not in numeric}
        probes = []
        for penalty in _PENALTIES:
            parts = {index: (at(penalty)) for index, at in labels.items()}
            if numbers:
                fit = numbers(penalty)
                parts |= {i: Probe(fit.centre, fit.weights[:, [k]], fit.bias[[k]], None) for k, i in enumerate(numeric)}
            ordered = [parts[index] for index in range(len(state))]
            weights, bias = np.hstack([p.weights for p in ordered]), np.concatenate([p.bias for p in ordered])
            probes.append(Probe(spectrum.mean, weights, bias, None))
        return cls(state, probes)

    def unshrunk(self, rows: Matrix, truth: Floats) -> "Candidates":
        """Each number's reading is stretched until the truth has slope 1 on it, over the rows that it was fitted on.

        A penalty then only turns the reading away from faint directions, and cannot hide predictions that grow.
        """
        numeric = np.array([variable.labels is None for variable in self.state])
        columns = np.repeat(numeric, self.state.widths)
        weights = np.stack([probe.weights[:, columns] for probe in self.probes])
        together, alone = np.zeros((2, len(weights), numeric.sum()))
        for block in rows.slices():
            read = (rows.read(block) - self.probes[0].centre) @ weights
            together, alone = together + (read * truth[block][:, numeric]).sum(axis=1), alone + np.square(read).sum(1)
        slopes = np.ones((len(weights), len(columns)))
        slopes[:, columns] = np.divide(together, alone, out=np.ones_like(alone), where=alone > _ROUNDING * rows.rows)
        stretched = [replace(p, weights=p.weights * slope) for p, slope in zip(self.probes, slopes, strict=True)]
        return replace(self, probes=stretched)

    def losses(self, samples: Iterable[Labelled]) -> Floats:
        """(penalties, variables): sums over the rows. The cap keeps a few wild predictions from choosing for all."""
        total = np.zeros((len(self.probes), len(self.state)))
        for rows, truth in samples:
            for block in rows.slices():
                h = rows.read(block)
                for sums, probe in zip(total, self.probes, strict=True):
                    losses = self.state.losses(read_state(self.state, probe, h), truth[block])
                    sums += np.minimum(losses, _LARGEST_LOSS).sum(axis=0)
        return total

    def best(self, samples: Sequence[Labelled]) -> tuple[Probe, list[float]]:
        """The probe with the least loss on each variable, and its penalties. Of a tie, the most regularised."""
        chosen = np.full(len(self.state), _PENALTIES.index(PENALTY_WITHOUT_DEV))
        if count := sum(rows.rows for rows, _ in samples):
            losses = self.losses(samples) / count
            chosen = np.argmax(losses <= losses.min(axis=0) * (1 + _TIE) + _ROUNDING, axis=0)
        weights, bias = np.empty_like(self.probes[0].weights), np.empty_like(self.probes[0].bias)
        for index, probe in enumerate(self.probes):
            columns = np.repeat(chosen, self.state.widths) == index
            weights[:, columns], bias[columns] = probe.weights[:, columns], probe.bias[columns]
        return Probe(self.probes[0].centre, weights, bias, None), [_PENALTIES[index] for index in chosen]
