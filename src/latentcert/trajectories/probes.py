"""The claim `informative`, and the linear probes that read the state."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.check import ChecksAndMetrics, check
from latentcert.checks.records import Check
from latentcert.checks.resampling import stream
from latentcert.checks.ridge import PENALTIES, PENALTY_WITHOUT_DEV, Probe, discriminants, regressions
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.checks.verdicts import DEVELOPMENT, Rule
from latentcert.inputs.state import State, Variable
from latentcert.trajectories.settings import StateGates

Labelled = tuple[Matrix, Floats]
"""Representations, and the states that should be read from them."""
Chosen = dict[str, tuple[Probe, list[float]]]
"""Probes by name, each with its variables' penalties."""

INFORMATIVE = Rule(
    "informative",
    "Does the representation vary, and move, by more than rounding?",
    "Starts vary, and steps move them, by more than the rounding noise.",
    DEVELOPMENT,
)
NO_STATE = "There are no state labels. Add a state column, or state_* columns."

_PENALTIES = PENALTIES[::-1]
LARGEST_LOSS = 4.0
_SLACK = 0.25, 1e-4
STURDIER = 0.02
"""The share of a variable's variance that a reader may give up on true frames, to read predicted ones better."""
_TIE, _ROUNDING = 1e-6, 1e-12
_CONSTANT = 1e-12
_LARGEST_RATIO = 1e18


@dataclass(frozen=True)
class Candidates:
    """One probe of the whole state for each penalty, from the largest down."""

    state: State
    probes: list[Probe]

    @classmethod
    def of(cls, state: State, spectrum: Spectrum, truth: Floats) -> Self:
        """Fit a probe of `truth` at every penalty: ridge regression for numbers, and discriminants for labels."""
        numeric = [index for index, variable in enumerate(state) if variable.labels is None]
        numbers = regressions(spectrum, truth[:, numeric]) if numeric else None
        labels = {i: discriminants(spectrum, truth[:, i]) for i in range(len(state)) if i not in numeric}
        probes = []
        for penalty in _PENALTIES:
            parts = {index: at(penalty) for index, at in labels.items()}
            if numbers:
                fit = numbers(penalty)
                parts |= {i: Probe(fit.centre, fit.weights[:, [k]], fit.bias[[k]], None) for k, i in enumerate(numeric)}
            ordered = [parts[index] for index in range(len(state))]
            weights, bias = np.hstack([p.weights for p in ordered]), np.concatenate([p.bias for p in ordered])
            probes.append(Probe(spectrum.mean, weights, bias, None))
        return cls(state, probes)

    def unshrunk(self, rows: Matrix, truth: Floats) -> Self:
        """The candidates with each number's reading stretched until the truth has slope 1 on it, over these rows.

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
        """Each candidate's summed loss on each variable, (penalties, variables), with wild rows capped."""
        total = np.zeros((len(self.probes), len(self.state)))
        for rows, truth in samples:
            for block in rows.slices():
                h = rows.read(block)
                for sums, probe in zip(total, self.probes, strict=True):
                    losses = self.state.losses(read_state(self.state, probe, h), truth[block])
                    sums += np.minimum(losses, LARGEST_LOSS).sum(axis=0)
        return total

    def best(self, samples: Sequence[Labelled], predicted: Sequence[Labelled] = ()) -> tuple[Probe, list[float]]:
        """The probe with the least loss on each variable, and its penalties. A tie goes to the most regularised.

        Of those that read the true `samples` about as well as the best, it is the one that best reads any `predicted`.
        """
        chosen = np.full(len(self.state), _PENALTIES.index(PENALTY_WITHOUT_DEV))
        if count := sum(rows.rows for rows, _ in samples):
            losses = self.losses(samples) / count
            if more := sum(rows.rows for rows, _ in predicted):
                is_close = about_as_good(losses, losses.min(axis=0) + STURDIER)
                losses = np.where(is_close, losses + self.losses(predicted) / more, np.inf)
            chosen = np.argmax(losses <= losses.min(axis=0) * (1 + _TIE) + _ROUNDING, axis=0)
        weights, bias = np.empty_like(self.probes[0].weights), np.empty_like(self.probes[0].bias)
        for index, probe in enumerate(self.probes):
            columns = np.repeat(chosen, self.state.widths) == index
            weights[:, columns], bias[columns] = probe.weights[:, columns], probe.bias[columns]
        return Probe(self.probes[0].centre, weights, bias, None), [_PENALTIES[index] for index in chosen]


def about_as_good(losses: Floats, least: Floats) -> Array:
    """Whether mean losses of reading are so near to the `least` that the choice may rest on something else."""
    return losses <= least * (1 + _SLACK[0]) + _SLACK[1]


def fit_probes(state: State, rows: Matrix, truth: Floats, dev: Labelled, seed: int) -> tuple[Candidates, Chosen]:
    """Fit the state's probe `true` and its control `permuted`, with penalties chosen on `dev`.

    The candidates for `true` are returned too, so that the reader of predictions can be chosen among them.
    """
    spectrum = Spectrum.of(rows)
    candidates = {name: Candidates.of(state, spectrum, each) for name, each in true_and_permuted(truth, seed).items()}
    return candidates["true"], {name: each.best([dev]) for name, each in candidates.items()}


def true_and_permuted(states: Array, seed: int) -> dict[str, Array]:
    """The targets of a probe and of its control: the states as they are, and shuffled among the rows."""
    return {"true": states, "permuted": states[stream(seed, "permuted-labels").permutation(len(states))]}


def read_state(state: State, probe: Probe, h: Floats) -> Floats:
    """Read the state from representations with a probe: (rows, width) → (rows, variables).

    The probe has one score for each number, and one for each value of each label, in the variables' order.
    """
    read, edges = np.empty((len(h), len(state))), np.cumsum([0, *state.widths])
    # Thousands of labels would make the scores far larger than the rows.
    for block in row_blocks(len(h), 8 * max(probe.weights.shape)):
        scores = probe(h[block])
        for index, variable in enumerate(state):
            own = scores[:, edges[index] : edges[index + 1]]
            read[block, index] = own[:, 0] if variable.labels is None else own.argmax(axis=1)
    return read


def score(variable: Variable, read: Floats, truth: Floats) -> float | None:
    """How well one variable is read: R², or accuracy on the labels that training has. None with nothing to read."""
    known = variable.known(truth)
    if not known.any():
        return None
    if variable.labels is not None:
        return float(np.mean(read[known] == truth[known]))
    return float(1 - np.square(read - truth).mean() / truth.var()) if truth.var() > _CONSTANT else None


def informative_checks(gates: StateGates, spread: float, displacement: float, rounding: float) -> ChecksAndMetrics:
    """Check that the starts' spread and the steps' length, each divided by the rounding noise, exceed the gate."""

    def over_rounding(name: str, size: float, what: str) -> Check:
        """The check that one size is more than `rounding_ratio` times the rounding noise."""
        ratio = min(size / rounding, _LARGEST_RATIO) if rounding else 0.0
        fails = f"{what} by no more than rounding"
        return check(
            f"{name}_over_rounding",
            ratio,
            ">",
            gates.rounding_ratio,
            origin="ours",
            measure=f"{name} ÷ rounding",
            fails=fails,
            advice="Check the site, and the dtype.",
        )

    checks = [
        over_rounding("spread", spread, "The starts differ"),
        over_rounding("displacement", displacement, "Steps move the representation"),
    ]
    return checks, {"displacement.rms": displacement, "displacement.rounding": rounding}
