"""One flexible learner: ridge regression, then a kernel or a few trees on what is left, each kept only if it helps.

It is cross-fitted by unit, so that every row, open or held out, is predicted by fits that never saw its unit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
import scipy.linalg
import scipy.spatial

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.trajectories.space import per_variable

HELD = -1
"""The group of a row that no fit sees."""
GROUPS = 4
"""Open units are dealt into so many groups. Two make a half, and one shows what less data would give."""

_SIGNIFICANT = 2.5
_PENALTIES = (1e-8, 1e-5, 1e-3, 3e-2, 1.0)
_WIDTHS = (0.25, 0.5, 1.0)
_TREES, _LEAF = 8, 3
_TWIN_SHARE, _TWIN_ROWS, _ALIKE = 0.1, 2_000, 0.3

Predict = Callable[[Floats], Floats]
Fit = Callable[[Array], list[Predict]]
"""Fits on the rows of a mask, and gives one predictor for each setting that it tries."""


@dataclass(frozen=True)
class Inputs:
    """What a learner is shown of each row."""

    own: Floats
    """One column for each target column, of which that target may be a multiple."""
    linear: Floats
    """The features of the ridge regression."""
    local: Sequence[Floats] = ()
    """Sets of a few features each, in which a kernel measures nearness. Trees split on the last."""

    def view(self, index: int) -> Floats:
        """The features with this number: `own`, `linear`, and then each of `local`."""
        return (self.own, self.linear, *self.local)[index]


@dataclass(frozen=True)
class _Term:
    """One fitted predictor, as a term of the learner's sum."""

    view: int
    weights: Floats
    """How much of it each target column takes."""
    fits: tuple[Predict, Predict, Predict]
    """Fitted for the first half's rows, for the second half's, and for held-out rows."""

    def __call__(self, inputs: Inputs, groups: Array) -> Floats:
        """Predict each row by the fit that did not see it."""
        features, predicted = inputs.view(self.view), np.zeros((len(groups), len(self.weights)))
        for fit, rows in zip(self.fits, (*_halves(groups), groups == HELD), strict=True):
            if rows.any():
                predicted[rows] = fit(features[rows])
        return predicted * self.weights


@dataclass
class Learner:
    """A fitted sum of predictors of some target columns."""

    owner: Array
    """The variable that each target column belongs to. Choices are made for each variable."""
    terms: list[_Term] = field(default_factory=list)
    growth: Floats = field(init=False)
    """For each variable, what doubling the data gained a kernel or trees, as a share of the error that they leave."""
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
        landmarks: int = 160,
    ) -> Self:
        """Fit on the rows whose group is not `HELD`. Only the `wanted` variables are learnt; the others stay zero."""
        learner, rows = cls(owner), groups != HELD
        wanted = np.ones(owner[-1] + 1, bool) if wanted is None else wanted
        if not wanted.any() or min(half.sum() for half in _halves(groups)) < 2 * _LEAF:
            return learner
        left = np.where(wanted[owner], targets[rows], 0.0)
        views = [view[rows] for view in (inputs.own, inputs.linear, *inputs.local)]
        add = partial(learner._add_best, left, views, units[rows], groups[rows])
        add([(0, partial(_gain_and_bias, views[0], left, owner))])
        add([(1, _ridges(views[1], left))])
        flexible: list[tuple[int, Fit]] = []
        for index in range(2, len(views)):
            flexible += [(index, fit) for fit in _kernels(views[index], left, landmarks)]
        if trees and inputs.local:
            flexible.append((len(views) - 1, partial(_trees, views[-1], left, owner)))
        add(flexible, curved=True)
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

    def _add_best(
        self,
        left: Floats,
        views: Sequence[Floats],
        units: Array,
        groups: Array,
        candidates: Sequence[tuple[int, Fit]],
        curved: bool = False,
    ) -> None:
        """Add, for each variable, the candidate that best predicts what is `left`, and take that from `left`."""
        first, second = _halves(groups)
        tried = []
        for view, fit in candidates:
            for setting, fits in enumerate(zip(fit(second), fit(first), strict=True)):
                predicted = np.empty_like(left)
                predicted[first], predicted[second] = fits[0](views[view][first]), fits[1](views[view][second])
                tried.append((view, fit, setting, fits, predicted, *self._shrunk_gain(left, predicted)))
        if not tried:
            return
        best, taken = np.argmax([gain.sum(axis=0) for *_, gain in tried], axis=0), np.zeros_like(left)
        for index in np.unique(best):
            view, fit, setting, fits, predicted, shrinkage, gain = tried[index]
            chosen = (best == index) & (z_scores(gain, units) > _SIGNIFICANT)
            if not chosen.any():
                continue
            weights = (chosen * shrinkage)[self.owner]
            self.terms.append(_Term(view, weights, (*fits, fit(groups != HELD)[setting])))
            taken += predicted * weights
            if curved:
                with_less = np.empty_like(left)
                for rows, seen in ((first, groups == 1), (second, groups == 0)):
                    with_less[rows] = fit(seen)[setting](views[view][rows])
                more = gain - self._shrunk_gain(left, with_less)[1]
                remaining = (per_variable(np.square(left), self.owner) - gain).sum(axis=0)
                self.growth[chosen] = (more.sum(axis=0) / np.maximum(remaining, 1e-300))[chosen]
                self.growth_z[chosen] = z_scores(more, units)[chosen]
        left -= taken

    def _shrunk_gain(self, left: Floats, predicted: Floats) -> tuple[Floats, Floats]:
        """The share of a prediction that it is best to take, for each variable, and each row's gain in loss from it."""
        together, alone = per_variable(left * predicted, self.owner), per_variable(np.square(predicted), self.owner)
        shrinkage = np.clip(together.sum(axis=0) / np.maximum(alone.sum(axis=0), 1e-300), 0, 1)
        return shrinkage, 2 * shrinkage * together - np.square(shrinkage) * alone


def twins_agree(features: Floats, left: Floats, owner: Array, units: Array, least: float) -> Array:
    """For each variable, whether the nearest pairs of rows from two units have alike residuals, unlike noise.

    It finds a function too intricate to learn, wherever the data comes back to nearly the same place. Pairs whose
    squares are under `least` times the mean square count for little.
    """
    rows = evenly_spaced(len(features), _TWIN_ROWS)
    x, left, units = features[rows] - features.mean(axis=0), left[rows], units[rows]
    distances = scipy.spatial.distance.cdist(x, x, "sqeuclidean")
    distances[units[:, None] >= units] = np.inf
    twin = distances.argmin(axis=1)
    first = np.argsort(distances[np.arange(len(x)), twin], kind="stable")[: max(1, int(_TWIN_SHARE * len(x)))]
    # Each pair counts alike, since the nearest may all lie where little is left.
    together = per_variable(left[first] * left[twin[first]], owner)
    squares = per_variable(np.square(left), owner)
    agreement = 2 * together / (squares[first] + squares[twin[first]] + least * squares.mean(axis=0) + 1e-300)
    return (agreement.mean(axis=0) > _ALIKE) & (z_scores(agreement, np.arange(len(first))) > 2 * _SIGNIFICANT)


def z_scores(values: Floats, units: Array) -> Floats:
    """For each column, its sum over the rows in standard errors, with each unit as one observation."""
    sums = unit_sums(values, units)
    error = np.sqrt(len(sums) * sums.var(axis=0, ddof=1)) if len(sums) > 1 else np.inf
    return sums.sum(axis=0) / np.maximum(error, 1e-300 + 1e-9 * np.abs(sums).sum(axis=0))


def unit_sums(values: Floats, units: Array) -> Floats:
    """The sum of the rows of each unit that has any, in the order of the units."""
    order = np.argsort(units, kind="stable")
    return np.add.reduceat(values[order], np.unique(units[order], return_index=True)[1]) if len(units) else values


def _halves(groups: Array) -> tuple[Array, Array]:
    """Masks of the two halves of the open rows."""
    return (groups != HELD) & (groups % 2 == 0), (groups != HELD) & (groups % 2 == 1)


def _gain_and_bias(own: Floats, targets: Floats, owner: Array, rows: Array) -> list[Predict]:
    """Fit each variable as a constant, a multiple of its own columns, or both."""
    x, y = own[rows], targets[rows]

    def line(centre: Floats, bias: Floats) -> Predict:
        """The least-squares line through this point."""
        together, alone = (per_variable((each * (x - centre)).sum(axis=0), owner) for each in (y, x - centre))
        slope = (together / np.maximum(alone, 1e-300))[owner]
        return lambda new: bias + slope * (new - centre)

    bias = y.mean(axis=0)
    return [lambda new: np.broadcast_to(bias, new.shape), line(0 * bias, 0 * bias), line(x.mean(axis=0), bias)]


def _ridges(features: Floats, targets: Floats, expand: Predict | None = None) -> Fit:
    """Ridge regression at each penalty. `features` are what `expand`, if it is given, made of the learner's inputs."""
    expand = expand or _standardiser(features)
    expanded = expand(features)

    def fit(rows: Array) -> list[Predict]:
        """Fit on these rows, at each penalty."""
        x, y = expanded[rows], targets[rows]
        centre, bias = x.mean(axis=0), y.mean(axis=0)
        x = x - centre
        gram, moments = x.T @ x, x.T @ y
        size = max(np.trace(gram) / max(len(gram), 1), 1e-12) * np.eye(len(gram))
        weights = [
            scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram + p * size, check_finite=False), moments, False, False)
            for p in _PENALTIES
        ]
        shared = _Remembering(expand)
        return [lambda new, w=w: shared(new) @ w + (bias - centre @ w) for w in weights]  # type: ignore[misc]

    return fit


@dataclass
class _Remembering:
    """A function of an array that keeps its last result, since every penalty's predictor is given the same rows."""

    function: Predict
    last: tuple[Floats, Floats] | None = None

    def __call__(self, values: Floats) -> Floats:
        """The function of these values."""
        if self.last is None or not np.array_equal(self.last[0], values):
            self.last = values, self.function(values)
        return self.last[1]


def _standardiser(features: Floats) -> Predict:
    """Centre and scale features as these are, and hold each within the range that these span."""
    low, high, mean, spread = features.min(axis=0), features.max(axis=0), features.mean(axis=0), features.std(axis=0)
    margin, gain = (high - low) / 2, 1 / np.where(spread > 1e-9, spread, np.inf)
    return lambda new: (np.clip(new, low - margin, high + margin) - mean) * gain


def _kernels(features: Floats, targets: Floats, landmarks: int) -> list[Fit]:
    """Ridge regression on Gaussian bumps around some of the rows, for bumps of several widths."""
    centres = features[evenly_spaced(len(features), min(landmarks, len(features) // 4))]
    variance = features.var(axis=0).sum()

    def bumps(width: float, new: Floats) -> Floats:
        """The height of each bump at each new row."""
        distances = np.square(new).sum(axis=1)[:, None] - 2 * new @ centres.T + np.square(centres).sum(axis=1)
        return np.exp(-np.clip(distances / (2 * width**2 * variance), 0, 30))

    return [_ridges(features, targets, partial(bumps, width)) for width in _WIDTHS] if variance > 1e-18 else []


def _trees(features: Floats, targets: Floats, owner: Array, rows: Array) -> list[Predict]:
    """A few bagged regression trees for all the targets at once, each variable scaled to count alike."""
    scale = np.sqrt(per_variable(np.square(targets[rows]).mean(axis=0), owner))[owner]
    used = scale > 0
    if not used.any():
        return [lambda new: np.zeros((len(new), len(owner)))]
    forest = bagged_trees(features[rows], targets[rows][:, used] / scale[used])

    def predict(new: Floats) -> Floats:
        """The trees' mean for each new row, in the targets' own scale."""
        predicted = np.zeros((len(new), len(owner)))
        predicted[:, used] = forest(new) * scale[used]
        return predicted

    return [predict]


def bagged_trees(features: Floats, targets: Floats) -> Predict:
    """What scikit-learn's random forest predicts, without the checks that are most of its time on few rows."""
    import sklearn  # It takes a second to import.
    from sklearn.tree import DecisionTreeRegressor

    x, y, trees = np.asarray(features, np.float32), np.ascontiguousarray(targets), []
    with sklearn.config_context(skip_parameter_validation=True):
        for seed in np.random.RandomState(0).randint(2**31 - 1, size=_TREES).tolist():
            drawn = np.bincount(np.random.RandomState(seed).randint(0, len(x), len(x)), minlength=len(x))
            tree = DecisionTreeRegressor(min_samples_leaf=_LEAF, max_features=0.6, max_depth=12, random_state=seed)
            trees.append(tree.fit(x, y, drawn.astype(np.float64), check_input=False).tree_)

    def predict(new: Floats) -> Floats:
        """The trees' mean for each new row."""
        rows = np.clip(new, -1e30, 1e30).astype(np.float32)
        return np.mean([tree.predict(rows).reshape(len(rows), -1) for tree in trees], axis=0)

    return predict
