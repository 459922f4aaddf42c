"""Kernel ridge from a branch's evidence: the forms that it may take, and its errors with entities left out.

Evidence is (entities, a panel's queries, features). A form turns it into a *design*, whose rows' inner products are the
kernel, so that every form is plain ridge regression.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Standardiser
from latentcert.inputs.encoders import LEAST_SAMPLES, spectral_features
from latentcert.substitution.screening import Screen, filled, guessed, with_nan

RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)
"""The penalties among which `ridge = "auto"` chooses."""
_LANDMARKS, _MOST_PARTNERS = 300, 1_000
_ROUNDING = 1e-14


class Form(NamedTuple):
    """How a compiler reads its evidence."""

    view: str
    """`screened` has no gross outliers. `weighted` also weighs each value by how far it goes with some other, which
    mutes pure noise. `spectrum` takes the features as a time axis. `clipped` keeps outliers, within the known range.
    `raw` is the evidence as it is, as in the paper."""
    kernel: str
    """`linear` or `gaussian`."""


PAPERS_FORM = Form("raw", "linear")


def designs(known: Floats, new: Floats, form: Form | None = None) -> Iterator[tuple[Form, Floats, Floats]]:
    """Yield `form`, or else every form that suits the evidence, with its designs of the `known` and `new` entities.

    All that a form learns comes from the known entities, and from no response. The plainest comes first.
    """
    views = ["screened", "weighted"]
    if form is None and Screen.of_outliers(known).outliers(known).any():
        views.append("clipped")
    if known.shape[2] >= LEAST_SAMPLES:
        views.append("spectrum")
    for view in [form.view] if form else views:
        linear = [each / np.sqrt(each.shape[1]) for each in viewed(known, new, view)]
        for kernel in [form.kernel] if form else ("linear", "gaussian"):
            ours, theirs = linear if kernel == "linear" else _gaussian(*linear)
            yield Form(view, kernel), ours, theirs


def viewed(known: Floats, new: Floats, view: str) -> tuple[Floats, Floats]:
    """One view of the evidence of `known` and `new` entities, standardised over the known, as (entities, d)."""
    pair = [with_nan(known), with_nan(new)]
    if view == "spectrum":
        pair = [spectral_features(each) for each in pair]
    if view == "clipped":
        pair[1] = np.clip(pair[1], np.fmin.reduce(pair[0]), np.fmax.reduce(pair[0]))
    elif view != "raw":
        screen = Screen.of_outliers(pair[0])
        # A panel has too few queries to tell a large entity from spikes. The view `clipped` keeps both.
        pair = [np.where(screen.outliers(each), np.nan, with_nan(each)) for each in pair]
    ours, theirs = (filled(each, pair[0]).reshape(len(each), pair[0][0].size) for each in pair)
    standardiser = Standardiser.of(ours)
    both = standardiser(np.vstack([ours, theirs]))
    lost = np.isnan(np.concatenate(pair)).reshape(both.shape)
    ours, theirs = np.split(guessed(both, lost, len(ours)), [len(ours)])
    weights = _shared_part(ours) if view == "weighted" else 1.0
    return ours * weights, theirs * weights


def _shared_part(standardised: Floats) -> Floats:
    """Weights of mean square 1: each column's largest squared correlation with another, less what chance gives."""
    count, width = standardised.shape
    partners, largest = evenly_spaced(width, _MOST_PARTNERS), np.empty(width)
    for block in row_blocks(width, len(partners)):
        squares = np.square(standardised[:, block].T @ standardised[:, partners] / count)
        largest[block] = np.where(np.arange(width)[block, None] == partners, 0.0, squares).max(axis=1)
    excess = np.maximum(largest - 2 * np.log(len(partners)) / count, 0.0)
    return excess / np.sqrt(np.square(excess).mean()) if excess.any() else np.ones(width)


def _gaussian(known: Floats, new: Floats) -> list[Floats]:
    """Designs for the kernel exp(−‖x − x'‖² / 2), by Nyström's method. They are exact for up to 300 known entities."""
    landmarks = known[evenly_spaced(len(known), _LANDMARKS)]

    def kernel(rows: Floats) -> Floats:
        """The kernel between some rows and the landmarks."""
        return np.exp(-scipy.spatial.distance.cdist(rows, landmarks, "sqeuclidean") / 2)

    values, vectors = _eigenpairs(kernel(landmarks))
    return [kernel(rows) @ (vectors / np.sqrt(values)) for rows in (known, new)]


def _eigenpairs(gram: Floats) -> tuple[Floats, Floats]:
    """The eigenvalues of a Gram matrix that exceed rounding, and their eigenvectors."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > _ROUNDING * values[-1]
    return values[kept], vectors[:, kept]


def with_constant(design: Floats) -> Floats:
    """A design with a column of ones before it, which adds 1 to its kernel."""
    return np.column_stack([np.ones(len(design)), design])


@dataclass(frozen=True, eq=False)
class Ridge:
    """Ridge regression on one design Z, for any penalty and targets, from ZᵀZ = axes · diag(values) · axesᵀ."""

    axes: Floats
    values: Floats
    scores: Floats
    """Z · axes"""

    @classmethod
    def of(cls, design: Floats) -> Self:
        """Decompose a design (entities, d), by the smaller of its two Gram matrices."""
        if len(design) > design.shape[1]:
            values, axes = _eigenpairs(design.T @ design)
            return cls(axes, values, design @ axes)
        values, vectors = _eigenpairs(design @ design.T)
        return cls(design.T @ (vectors / np.sqrt(values)), values, vectors * np.sqrt(values))

    def predict(self, new: Floats, targets: Floats, penalty: float) -> Floats:
        """Predict the targets of the rows of a `new` design."""
        return (new @ self.axes / (self.values + penalty)) @ (self.scores.T @ targets)

    def left_out(self, targets: Floats, groups: Array, penalties: Sequence[float]) -> Floats:
        """The residuals with each group left out in turn: (penalties, entities, targets).

        For the hat matrix H, a group's are (I − H_gg)⁻¹ times its fitted residuals, so nothing is refitted.
        """
        roots = self.scores / np.sqrt(self.values + np.reshape(penalties, (-1, 1, 1)))
        residuals = targets - roots @ (roots.swapaxes(1, 2) @ targets)
        order = np.argsort(groups, kind="stable")
        _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
        for size in np.unique(sizes):
            members = order[starts[sizes == size, None] + np.arange(size)]
            own = roots[:, members]
            rest = np.eye(size) - own @ own.swapaxes(2, 3)
            fitted = residuals[:, members]
            residuals[:, members] = fitted / rest if size == 1 else np.linalg.solve(rest, fitted)
        return residuals

    def predict_without(self, new: Floats, targets: Floats, penalty: float, omitted: Sequence[Array]) -> Floats:
        """Predict each row of a `new` design as if the fit had lacked the entities that `omitted` lists for it."""
        shrunk = self.scores / (self.values + penalty)
        hat, weights = shrunk @ self.scores.T, new @ self.axes @ shrunk.T
        residuals, predicted = targets - hat @ targets, weights @ targets
        for row, gone in enumerate(omitted):
            rest = np.eye(len(gone)) - hat[np.ix_(gone, gone)]
            predicted[row] -= np.linalg.solve(rest, weights[row, gone]) @ residuals[gone]
        return predicted


def best_setting(gains: Floats) -> tuple[float, int, int]:
    """The most that any penalty gains on any number of leading targets, that penalty's index, and that number.

    gains (penalties, targets): how far each target's held-out squared error is under its baseline's.
    """
    if not gains.size:
        return 0.0, 0, 0
    totals = gains.cumsum(axis=1)
    penalty, last = np.unravel_index(totals.argmax(), totals.shape)
    return float(totals[penalty, last]), int(penalty), int(last) + 1
