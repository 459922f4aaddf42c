"""Whether a predicted change is because of the action: overlap, the effect's slope, and missed effects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse
from scipy import special

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.check import ChecksAndMetrics, Metrics, check, untestable
from latentcert.checks.resampling import figure_interval, stream
from latentcert.checks.ridge import PENALTY_WITHOUT_DEV, Ridge
from latentcert.checks.spectrum import Matrix, Spectrum, Standardiser
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import State
from latentcert.trajectories.change import bounded_ratio, overall_ratio
from latentcert.trajectories.settings import StateGates

MOST_STARTS = 10_000
"""The most starts that are used from training or from a held-out part. More are sampled evenly."""
GUESSES = ("mean", "ridge", "neighbours")
_NEIGHBOURS = 5
_TIE = 1e-9
_MOST_MATCHING_LABELS = 256
_MOST_RESPONSE_LABELS = 64
_SURPRISE_SHARE_OF_OVERLAP = 0.1
"""The gate on action surprise, as a share of `overlap`. It is lower, as a latent may hold past actions."""
_LEAST_RELATIVE_SIZE = 0.25
_STARTS_A_FEATURE = 4
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class ActionCode:
    """Encodes actions as numbers: one-hot for discrete actions, and standardised for continuous ones."""

    names: list[str]
    """The names of the discrete actions, or of the components of a continuous one."""
    standardiser: Standardiser | None

    @classmethod
    def of(cls, forest: Forest, rows: Array) -> Self:
        """Fit the encoding to the actions that led to these rows."""
        if forest.inputs is None:
            return cls(forest.table["action"].gather(rows).unique().sort().to_list(), None)
        return cls(
            sorted(n for n in forest.table.columns if n.startswith("action_")), Standardiser.of(forest.inputs[rows])
        )

    def __call__(self, forest: Forest, rows: Array) -> Floats:
        """Encode the actions that led to `rows`: (...) → (..., names). An unknown discrete action is all zeros."""
        if self.standardiser is not None and forest.inputs is not None:
            return self.standardiser(forest.inputs[rows])
        return 1.0 * (forest.action_codes(tuple(self.names))[rows][..., None] == np.arange(len(self.names)))

    def judged(self, forest: Forest, rows: Array, least_units: int) -> list[str | None]:
        """The action names, with None in place of a discrete action that too few units take at these rows."""
        if self.standardiser is not None:
            return list(self.names)
        taken = self(forest, rows).T > 0
        return [
            n if len(np.unique(forest.units[rows[t]])) >= least_units else None
            for n, t in zip(self.names, taken, strict=True)
        ]


@dataclass(frozen=True)
class Starts:
    """The true states of some starts, (starts, variables), and the action taken from each."""

    states: Floats
    actions: Floats
    """(starts, columns): what was done from each, one-hot or standardised."""


@dataclass(frozen=True)
class Matching:
    """Each held-out start's match in training, and how well the state predicts the action taken from it."""

    matched: Array
    """For each held start, the training start whose actions it borrows."""
    unexplained: dict[str, Floats]
    """Each held action's squared distance from their `mean`, and from what `ridge` and its `neighbours` expect."""


def match(state: State, train: Starts, held: Starts, seed: int) -> Matching:
    """Match each held-out start to a random training start of a similar state, and guess its action from the state."""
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
    guesses = {"mean": held.actions.mean(axis=0), "ridge": _ridge_guesses(state, train, held), "neighbours": expected}
    return Matching(matched, {name: np.square(held.actions - guess).sum(axis=1) for name, guess in guesses.items()})


def _neighbours(state: State, held: Floats, train: Floats) -> scipy.sparse.csr_array:
    """A sparse mask (held, train) of each held state's five nearest training states, and any tied with the fifth."""
    numeric = [variable.labels is None for variable in state]
    distances = (-2 * held[:, numeric]) @ train[:, numeric].T + np.square(train[:, numeric]).sum(axis=1)
    for variable, ours, theirs in state.each(held, train):
        if variable.labels is not None:
            distances += variable.loss(ours[:, None], theirs)
    last = min(_NEIGHBOURS, len(train)) - 1
    return scipy.sparse.csr_array(distances <= np.partition(distances, last, axis=1)[:, [last]] + _TIE)


def _ridge_guesses(state: State, train: Starts, held: Starts) -> Floats:
    """Each held-out start's action as a ridge regression on the state predicts it, fitted on the training starts."""
    features = state.features(train.states, _MOST_MATCHING_LABELS)
    if not features.size:
        return train.actions.mean(axis=0)
    fit = Ridge.of(Spectrum.of(Matrix.of(features)), Matrix.of(train.actions)).fit(PENALTY_WITHOUT_DEV)
    return fit(state.features(held.states, _MOST_MATCHING_LABELS))


def surprises(train: Matrix, train_actions: Floats, held: Matrix, held_actions: Floats) -> Floats:
    """Each held-out action minus a ridge prediction of it from the representation, which removes a policy's part."""
    policy = Ridge.of(Spectrum.of(train), Matrix.of(train_actions)).fit(PENALTY_WITHOUT_DEV)
    return held_actions - np.vstack([policy(held.read(block)) for block in held.slices()])


def apart_from_start(state: State, surprises: Floats, start: Floats) -> Floats:
    """The action surprises minus their linear fit on the start states, whose drift would swamp an action's effect."""
    features = np.column_stack([np.ones(len(start)), state.features(start, _MOST_RESPONSE_LABELS)])
    if len(start) < _STARTS_A_FEATURE * features.shape[1]:
        return surprises
    return surprises - features @ np.linalg.lstsq(features, surprises, rcond=_NEGLIGIBLE)[0]


def advantages(state: State, own: Floats, matched: Floats, target: Floats) -> Floats:
    """(rows, variables): how much nearer `target` the own action's reading lies than the matched action's."""
    return state.losses(matched, target) - state.losses(own, target)


@dataclass(frozen=True)
class Effects:
    """The evidence on the actions' effect, an entry for each held-out start, summed over the variables that move."""

    real: Floats
    """The advantage at the true state."""
    predicted: Floats
    """The advantage at the predicted state."""
    unexplained: Mapping[str, Floats]
    """The squared distances of `Matching.unexplained`, with those rows' units under the key `unit`."""
    surprises: Floats
    """(starts, columns): what the representation does not foretell of each action."""
    units: Array


def effect_checks(name: str, effects: Effects | None, gates: StateGates, seed: int) -> ChecksAndMetrics:
    """Check that the actions' real effect over the predicted one, Σ real / Σ predicted, lies within its gates.

    Each check's value is the end of the interval that decides it. One stand-in takes their place where no variable
    moves (`effects` is None), where the state or the representation all but decides the action, or with too few units.
    """
    if effects is None:
        lacks = "No variable of the state is shown to change in enough test units to measure the actions' effect."
        return [untestable(name, lacks, origin="ours")], {}
    terms = [effects.real, effects.predicted, np.ones(len(effects.real))]
    effect = overall_ratio(terms)
    interval = figure_interval(bounded_ratio, terms, effects.units, seed)
    low, high = interval or (None, None)
    spread = effects.unexplained["mean"]
    left = min(effects.unexplained["ridge"], effects.unexplained["neighbours"], key=np.sum)
    overlap = float(left.sum() / spread.sum()) if spread.sum() > 0 else 0.0
    metrics: Metrics = {"effect": effect, "effect.low": low, "effect.high": high, "overlap": overlap}
    action_surprise = float(effects.surprises.var(axis=0).sum() / spread.mean()) if spread.sum() > 0 else 0.0
    metrics["unforetold"] = action_surprise
    # Neighbours guess wrongly near a fixed policy's thresholds, and a few such rows must not pass for exploration.
    bounds = figure_interval(np.divide, [left, spread], effects.unexplained["unit"], seed)
    least = metrics["overlap.low"] = min(overlap, bounds[0]) if bounds else overlap
    if least < gates.overlap:
        lacks = (
            f"The state may decide {1 - least:.0%} of the action, so nothing shows what another action would have "
            "done. Record some random actions."
        )
        return [untestable(name, lacks, origin="ours")], metrics
    if action_surprise < _SURPRISE_SHARE_OF_OVERLAP * gates.overlap:
        lacks = (
            f"The representation foretells {1 - action_surprise:.1%} of the action, so what it holds may be the cause "
            "in the action's place. Record some random actions, or use longer steps."
        )
        return [untestable(name, lacks, origin="ours")], metrics
    if low is None or high is None or len(np.unique(effects.units)) < gates.min_units:
        lacks = f"The actions' effect needs {gates.min_units} independent units. Hold out more."
        return [untestable(name, lacks, origin="ours")], metrics
    lacks = (
        f"The actions' real effect is between {low:.3g} and {high:.3g} times the predicted one, and must be shown to "
        f"lie within {gates.effect_low:g} to {gates.effect_high:g}. Record more episodes, or use longer steps."
    )
    imaginary = "The actions do not have the effect that is predicted of them"
    if effects.predicted.sum() <= 0:
        imaginary = "The predictions do not depend on the action"
    return [
        check(
            name,
            low if low >= gates.effect_low else high if high < gates.effect_low else None,
            ">=",
            gates.effect_low,
            origin="ours",
            scope={"bound": "lower"},
            measure=f"real ÷ predicted, {'high' if high < gates.effect_low else 'low'} end",
            fails=imaginary,
            lacks=lacks,
            interval=interval,
        ),
        check(
            name,
            high if high <= gates.effect_high else low if low > gates.effect_high else None,
            "<=",
            gates.effect_high,
            origin="ours",
            scope={"bound": "upper"},
            measure=f"real ÷ predicted, {'low' if low > gates.effect_high else 'high'} end",
            fails="The actions do much more in the world than in the predictions",
            lacks=lacks,
            interval=interval,
        ),
    ], metrics


@dataclass(frozen=True)
class Responses:
    """How the read state responds to one action: readings at held-out starts, and at true and predicted ends."""

    actions: Sequence[str | None]
    """The name of each column of the surprises, or None for one that is too rare to judge."""
    surprises: Floats
    """(starts, actions or components): the surprise of the action that is taken from each start."""
    start: Floats
    end: Floats
    predicted: Floats
    units: Array
    predicted_start: Floats | None = None
    """Where the model stood at the start, if that lies within a rollout."""


def missed_checks(
    name: str, measure: str, state: State, steps: Sequence[Responses], gates: StateGates
) -> ChecksAndMetrics:
    """Check that no single action's effect is shown to be predicted wrongly by the share `missed_effect` or more.

    The value is the largest, over actions and steps, of a lower bound on ‖real slope − predicted slope‖ over the larger
    of the two slopes' lengths. With no action to judge there is no check.
    """
    judged = [(at, column) for at in steps for column, action in enumerate(at.actions) if action is not None]
    judged = [(at, column) for at, column in judged if len(np.unique(at.units)) >= gates.min_units]
    if not judged:
        return [], {}
    misses, sizes = np.transpose([_slope_error(state, at, column, gates.alpha / len(judged)) for at, column in judged])
    shares = misses / np.maximum(sizes, max(_LEAST_RELATIVE_SIZE * sizes.max(), _NEGLIGIBLE))
    worst, column = judged[shares.argmax()]
    fails = f'The predictions get the effect of "{worst.actions[column]}" wrong'
    return [
        check(name, shares.max(), "<", gates.missed_effect, origin="ours", measure=measure, form="percent", fails=fails)
    ], {name.removeprefix("guard_"): shares.max()}


def _slope_error(state: State, at: Responses, column: int, alpha: float) -> tuple[float, float]:
    """A lower confidence bound on the error in one action's predicted effect, and the size of that effect.

    The effect is the slope of the state's change on the action's surprise; its size is the larger of the real and the
    predicted slope's length.
    """
    start, end, predicted = (
        state.features(states, _MOST_RESPONSE_LABELS) for states in (at.start, at.end, at.predicted)
    )
    if at.predicted_start is not None:
        predicted = predicted + start - state.features(at.predicted_start, _MOST_RESPONSE_LABELS)
    z = at.surprises[:, column] - at.surprises[:, column].mean()
    scatter = z @ z
    if scatter <= _NEGLIGIBLE**2 * len(z) or not start.size:
        return 0.0, 0.0
    real, expected = (z @ (states - start) / scatter for states in (end, predicted))
    index = np.unique(at.units, return_inverse=True)[1]
    by_unit = scipy.sparse.csr_array((z, (index, np.arange(len(z))))) @ (end - predicted - np.outer(z, real - expected))
    count = len(by_unit)
    errors = np.sqrt(np.square(by_unit).sum(axis=0) * count / (count - 1)) / scatter
    margin = special.stdtrit(count - 1, 1 - alpha / (2 * len(real))) * errors
    least = np.maximum(np.abs(real - expected) - margin, 0)
    return float(np.linalg.norm(least)), float(max(np.linalg.norm(real), np.linalg.norm(expected)))
