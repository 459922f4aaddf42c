"""One flexible learner: ridge regression, then a curved one on what is left, each kept only if it helps.

It is cross-fitted by unit, so that every row, open or held out, is predicted by fits that never saw its unit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Self

import numpy as np
import scipy.spatial

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.trajectories import regressions
from latentcert.trajectories.regressions import LEAF, Predict, Regression
from latentcert.trajectories.space import per_variable

HELD = -1
"""The group of a row that no fit sees."""
GROUPS = 4
"""Open units are dealt into so many groups. Two make a half, and one shows what less data would give."""

_SIGNIFICANT, _LIKELY, _WORTH_TRAINING = 2.5, 1.5, 0.9
_TWIN_SHARE, _TWIN_ROWS, _ALIKE = 0.1, 2_000, 0.3


@dataclass(frozen=True)
class Inputs:
    """What a learner is shown of each row."""

    own: Floats
    """One column for each target column, of which that target may be a multiple."""
    linear: Floats
    """The features of the ridge regression."""
    local: Sequence[Floats] = ()
    """Sets of a few features each, in which a kernel measures nearness. The network and the trees see the last."""

    def view(self, index: int) -> Floats:
        """The features with this number: `own`, `linear`, and then each of `local`."""
        return (self.own, self.linear, *self.local)[index]


@dataclass(frozen=True)
class _Term:
    """One fitted predictor, as a term of the learner's sum."""

    view: int
    expand: Predict
    weights: Floats
    """How much of it each target column takes."""
    fits: tuple[Predict, Predict, Predict]
    """Fitted for the first half's rows, for the second half's, and for held-out rows."""

    def __call__(self, inputs: Inputs, groups: Array) -> Floats:
        """Predict each row by the fit that did not see it."""
        features, predicted = inputs.view(self.view), np.zeros((len(groups), len(self.weights)))
        for fit, rows in zip(self.fits, (*_halves(groups), groups == HELD), strict=True):
            if rows.any():
                predicted[rows] = fit(self.expand(features[rows]))
        return predicted * self.weights


@dataclass(frozen=True)
class _Tried:
    """One setting of one regression, fitted on each half of the open rows and tried on the other."""

    view: int
    regression: Regression
    expanded: Floats
    setting: int
    fits: tuple[Predict, Predict]
    shrinkage: Floats
    gain: Floats
    """(rows, variables): how much it takes off each row's loss."""

    def refit(self, rows: Array, targets: Floats) -> Predict:
        """The same setting, fitted on other rows."""
        fits = self.regression.fit(self.expanded[rows], targets[rows])
        return next(islice(fits, self.setting, None), lambda new: np.zeros((len(new), targets.shape[1])))


@dataclass
class Learner:
    """A fitted sum of predictors of some target columns."""

    owner: Array
    """The variable that each target column belongs to. Choices are made for each variable."""
    terms: list[_Term] = field(default_factory=list)
    growth: Floats = field(init=False)
    """For each variable, what doubling the data gained the curved term, as a share of the error that it leaves."""
    growth_z: Floats = field(init=False)
    """That gain in standard errors."""

    def __post_init__(self) -> None:
        self.growth, self.growth_z = np.zeros((2, self.owner[-1] + 1))

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        targets: Floats,
        owner: Array,
        units: Array,
        groups: Array,
        wanted: Array | None = None,
        trees: bool = True,
        network: bool = False,
        landmarks: int = 160,
    ) -> Self:
        """Fit on the rows whose group is not `HELD`. Only the `wanted` variables are learnt; the others stay zero."""
        learner, rows = cls(owner), groups != HELD
        wanted = np.ones(owner[-1] + 1, bool) if wanted is None else wanted
        if not wanted.any() or min(half.sum() for half in _halves(groups)) < 2 * LEAF:
            return learner
        # Each of a term's three fits goes on from its own residuals, so that none learns another's mistakes.
        left = np.stack([np.where(wanted[owner], targets[rows], 0.0)] * 3)
        views = [view[rows] for view in (inputs.own, inputs.linear, *inputs.local)]
        curved = [(i, each) for i in range(2, len(views)) for each in regressions.kernels(views[i], landmarks)]
        if inputs.local and views[-1].size:
            curved += [(len(views) - 1, regressions.network(views[-1], owner))] * network
            curved += [(len(views) - 1, regressions.trees(owner))] * trees
        for candidates in ([(0, regressions.gain_and_bias(owner))], [(1, regressions.ridge(views[1]))], curved):
            tried = list(learner._try(candidates, views, left, groups[rows]))
            learner._add_best(tried, left, units[rows], groups[rows], is_last=candidates is curved)
        return learner

    def __call__(self, inputs: Inputs, groups: Array) -> Floats:
        """Predict every target column of these rows, each by fits that never saw its group."""
        return sum((term(inputs, groups) for term in self.terms), np.zeros((len(groups), len(self.owner))))

    def only(self, variables: Array) -> Self:
        """The learner with its predictions of all but these variables dropped."""
        terms = [replace(term, weights=term.weights * variables[self.owner]) for term in self.terms]
        kept = type(self)(self.owner, [term for term in terms if term.weights.any()])
        kept.growth = self.growth * variables
        return kept

    def _try(
        self, candidates: Sequence[tuple[int, Regression]], views: Sequence[Floats], left: Floats, groups: Array
    ) -> Iterator[_Tried]:
        """Yield each setting of each regression. Training stops once it hardly helps any variable."""
        first, second = _halves(groups)
        crossed = np.where(first[:, None], left[0], left[1])
        for view, regression in candidates:
            expanded, last = regression.expand(views[view]), per_variable(np.square(crossed).sum(axis=0), self.owner)
            x = expanded[first], expanded[second]
            fitted = regression.fit(x[1], left[0, second]), regression.fit(x[0], left[1, first])
            for setting, fits in enumerate(zip(*fitted, strict=False)):
                predicted = np.empty_like(crossed)
                predicted[first], predicted[second] = fits[0](x[0]), fits[1](x[1])
                yield _Tried(view, regression, expanded, setting, fits, *self._shrunk_gain(crossed, predicted))
                loss = per_variable(np.square(crossed - predicted).sum(axis=0), self.owner)
                if regression.is_trained and np.all(loss >= _WORTH_TRAINING * last):
                    break
                last = loss

    def _add_best(self, tried: Sequence[_Tried], left: Floats, units: Array, groups: Array, is_last: bool) -> None:
        """Add, for each variable, the fit that best predicts what is `left`, and take that from `left`."""
        if not tried:
            return
        (first, second), before = _halves(groups), left.copy()
        crossed = np.where(first[:, None], left[0], left[1])
        losses = per_variable(np.square(crossed).sum(axis=0), self.owner)
        best = np.argmax([each.gain.sum(axis=0) for each in tried], axis=0)
        for index in np.unique(best):
            each = tried[index]
            needed = z_needed(each.gain.sum(axis=0) > losses / 2, _SIGNIFICANT)
            chosen = (best == index) & (z_scores(each.gain, units) > needed)
            if not chosen.any():
                continue
            weights, fits = (chosen * each.shrinkage)[self.owner], (*each.fits, each.refit(first | second, before[2]))
            self.terms.append(_Term(each.view, each.regression.expand, weights, fits))
            if not is_last:
                left -= np.stack([fit(each.expanded) for fit in fits]) * weights
                continue
            with_less = np.empty_like(crossed)
            for rows, seen, targets in ((first, groups == 1, before[0]), (second, groups == 0, before[1])):
                with_less[rows] = each.refit(seen, targets)(each.expanded[rows])
            more = each.gain - self._shrunk_gain(crossed, with_less)[1]
            remaining = losses - each.gain.sum(axis=0)
            self.growth[chosen] = (more.sum(axis=0) / np.maximum(remaining, 1e-300))[chosen]
            self.growth_z[chosen] = z_scores(more, units)[chosen]

    def _shrunk_gain(self, left: Floats, predicted: Floats) -> tuple[Floats, Floats]:
        """The share of a prediction that it is best to take, for each variable, and each row's gain in loss from it."""
        together, alone = per_variable(left * predicted, self.owner), per_variable(np.square(predicted), self.owner)
        shrinkage = np.clip(together.sum(axis=0) / np.maximum(alone.sum(axis=0), 1e-300), 0, 1)
        return shrinkage, 2 * shrinkage * together - np.square(shrinkage) * alone


def twins(features: Floats, units: Array) -> tuple[Array, Array]:
    """The nearest pairs of rows from two units, as two arrays of row numbers."""
    rows = evenly_spaced(len(features), _TWIN_ROWS)
    x = features[rows] - features.mean(axis=0)
    distances = scipy.spatial.distance.cdist(x, x, "sqeuclidean")
    distances[units[rows, None] >= units[rows]] = np.inf
    twin = distances.argmin(axis=1)
    first = np.argsort(distances[np.arange(len(x)), twin], kind="stable")[: max(1, int(_TWIN_SHARE * len(x)))]
    return rows[first], rows[twin[first]]


def twins_agree(features: Floats, left: Floats, owner: Array, units: Array, least: float) -> Array:
    """For each variable, whether the nearest pairs of rows from two units have alike residuals, unlike noise.

    It finds a function too intricate to learn, wherever the data comes back to nearly the same place. Pairs whose
    squares are under `least` times the mean square count for little.
    """
    first, second = twins(features, units)
    # Each pair counts alike, since the nearest may all lie where little is left.
    together = per_variable(left[first] * left[second], owner)
    squares = per_variable(np.square(left), owner)
    agreement = 2 * together / (squares[first] + squares[second] + least * squares.mean(axis=0) + 1e-300)
    return (agreement.mean(axis=0) > _ALIKE) & (z_scores(agreement, np.arange(len(first))) > 2 * _SIGNIFICANT)


def z_scores(values: Floats, units: Array) -> Floats:
    """For each column, its sum over the rows in standard errors, with each unit as one observation."""
    sums = unit_sums(values, units)
    error = np.sqrt(len(sums) * sums.var(axis=0, ddof=1)) if len(sums) > 1 else np.inf
    return sums.sum(axis=0) / np.maximum(error, 1e-300 + 1e-9 * np.abs(sums).sum(axis=0))


def z_needed(halves_error: Array, usual: float) -> Floats:
    """By how many standard errors a correction must help: the `usual` number, or fewer if it halves the error.

    Where a few units hold most of the error, even its whole removal is not many standard errors.
    """
    return np.where(halves_error, _LIKELY, usual)


def unit_sums(values: Floats, units: Array) -> Floats:
    """The sum of the rows of each unit that has any, in the order of the units."""
    order = np.argsort(units, kind="stable")
    return np.add.reduceat(values[order], np.unique(units[order], return_index=True)[1]) if len(units) else values


def _halves(groups: Array) -> tuple[Array, Array]:
    """Masks of the two halves of the open rows."""
    return (groups != HELD) & (groups % 2 == 0), (groups != HELD) & (groups % 2 == 1)
