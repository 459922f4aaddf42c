"""Checks a site's stored subspace against the given directions, or repeats the search for the closed one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy.linalg

from latentcert.audit.cell import Cell
from latentcert.audit.closure.refit import design_of
from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings, close
from latentcert.audit.folder import directions_digest
from latentcert.audit.forest import Forest, Subspace, Walks, joined, spread_evenly, stored_subspace
from latentcert.audit.ridge import CUT_FACTORS, Tall, rows_of, spans, squares
from latentcert.checks.arrays import Floats

_SEARCH_PENALTY = 1e-3
_TIE = 1e-6
_TOLERANCE = 1e-7
_MARGIN = 10.0


class Search:
    """The search for a site's closed subspace, whose `reader` gives what it finds in each trial of rounding."""

    def __init__(self, train: Forest, name: str, acting: list[str], unexplained: float) -> None:
        """Samples the training steps. `unexplained` is the most that the maps may miss of a closed direction."""
        every = [train.steps[action] for action in acting or train.steps]
        most = max(12_000 // len(every), 1000)
        self._train, self._unexplained = train, unexplained
        self._steps = [steps[spread_evenly(len(steps), most)] for steps in every]
        self._rows = np.unique(joined(self._steps).rows)
        self.points = rows_of(train.site(name), self._rows)
        self._span = spans(self.points)
        self.mean = self._span(0).mean
        self.reader: Callable[[int], Floats] = cache(self._search)

    def _search(self, trial: int) -> Floats:
        """Drops the least predictable directions until all are closed, and returns the reader of the rest."""
        whitening = self._whitening(trial)
        white = np.vstack([(block - self.mean) @ whitening for _, block in self.points.blocks()])
        basis = np.eye(whitening.shape[1])
        while count := basis.shape[1]:
            shares, directions = self._shares(white @ basis)
            closed = int(np.sum(shares < self._unexplained))
            if closed == count:
                break
            kept = _before_a_tie(shares, min(max(closed, 4 * count // 5), count - 1))
            basis = basis @ np.linalg.qr(directions[:, :kept])[0]
        return whitening @ basis

    def _whitening(self, trial: int) -> Floats:
        """The matrix that turns the sampled rows into their leading components, each with variance 1."""
        span = self._span(trial)
        order = np.argsort(-span.values)
        values = span.values[order] / self.points.rows
        components = 0 if self._train.inputs is None else self._train.inputs.shape[1]
        affordable = min(min(map(len, self._steps)) // 3, 2048) // (1 + components)
        count = _before_a_tie(values, min(256, int(np.sum(values > 1e-10 * values.max(initial=0))), affordable))
        return span.axes[:, order[:count]] / np.sqrt(values[:count])

    def _shares(self, points: Floats) -> tuple[Floats, Floats]:
        """How much of each direction the maps leave unexplained, the least first, and those directions."""
        residuals, ends = [], []
        for steps in self._steps:
            among = Walks(np.searchsorted(self._rows, steps.rows))
            inputs = self._train.inputs_of(steps)
            starts = points[among.source]
            ends.append(points[among.end])
            residuals.append(_left_out(_features(starts, inputs), ends[-1] - starts))
        missed, reached = np.vstack(residuals), np.vstack(ends)
        reached -= reached.mean(axis=0)
        covariance = reached.T @ reached / len(reached) + _SEARCH_PENALTY * np.eye(points.shape[1])
        return scipy.linalg.eigh(missed.T @ missed / len(missed), covariance)


def _features(starts: Floats, inputs: Floats | None) -> Floats:
    """The inputs of the search's regression: the starts, joined with continuous actions where there are any."""
    if inputs is None:
        return starts
    return design_of(rows_of(starts, np.arange(len(starts))), inputs, with_state=True).features(starts, inputs)


def _left_out(inputs: Floats, targets: Floats) -> Floats:
    """Each row's residual under the ridge regression on all the others."""
    count = len(inputs)
    inputs, targets = inputs - inputs.mean(axis=0), targets - targets.mean(axis=0)
    factor = np.linalg.cholesky(inputs.T @ inputs + _SEARCH_PENALTY * count * np.eye(inputs.shape[1]))
    root = scipy.linalg.solve_triangular(factor, inputs.T, lower=True).T
    leverage = 1 / count + squares(root)
    return (targets - root @ (root.T @ targets)) / (1 - leverage)[:, None]


def _before_a_tie(values: Floats, count: int) -> int:
    """The largest count, up to the given one, that does not cut the sorted values between two that tie."""
    while 0 < count < len(values) and abs(values[count] - values[count - 1]) <= _TIE * values[count - 1]:
        count -= 1
    return count


@dataclass(frozen=True)
class Reduced:
    """A subspace that has been checked, with the figures that need the whole site."""

    subspace: Subspace
    variance: float
    rounding: float

    @property
    def metrics(self) -> dict[str, float]:
        """The subspace's rank and share of variance, under the names of their metrics."""
        return {"subspace.rank": self.subspace.rank, "subspace.variance": self.variance}


def check_subspace(cell: Cell, name: str, setting: str, train: Forest, acting: list[str]) -> Reduced | None:
    """Checks a site's stored subspace; None where the site is used whole.

    A wrong subspace ends the cell's audit, since every fit is in its basis.
    """
    fitted, here = cell.bundle("fitted"), cell.about("fitted").about(f"site {name}")
    stored, site = stored_subspace(fitted, name), train.site(name)
    if setting == "whole":
        here.require(stored is None, "holds a subspace, though the study is of the whole site")
        return None
    if stored is None or not stored.reader.shape == stored.writer.shape == (site.shape[1], stored.rank):
        raise here.fatal("holds no subspace of this site's width")
    if setting == "closed":
        _check_found(stored, Search(train, name, acting, cell.gates["subspace_unexplained"]), here)
        here.verified("Closed subspaces found again from train: {}.")
    else:
        _check_given(stored, fitted.arrays["directions"], setting, here)
        here.verified("Subspaces that are the span of the frozen directions: {}.")
        here.on_trust("That the subspace's directions were chosen without the test rows in view.")

    points = rows_of(site, np.flatnonzero(train.plain))
    variance, theirs = _share_of_variance(stored, points), fitted.facts["sites"][name]["subspace_variance"]
    here.require(agrees(theirs, variance), f"subspace_variance is {theirs}, recomputed as {float(variance)}")
    size = np.sqrt(points.mean_square() / points.width) * np.linalg.norm(stored.reader)
    return Reduced(stored, variance, float(size * train.bundle.facts["precision"][name] / 2))


def _share_of_variance(subspace: Subspace, points: Tall) -> float:
    """The share of the points' variance that the subspace's coordinates hold."""
    mean = points.mean()
    whole = points.mean_square(mean)
    inside = sum(np.sum(((block - mean) @ subspace.reader) ** 2) for _, block in points.blocks())
    return Near(inside / points.rows / whole if whole else 0.0, 1e-12)


def _check_given(stored: Subspace, directions: Floats, digest: str, here: Findings) -> None:
    """Checks that the stored subspace is an orthonormal basis of the frozen directions."""
    if directions_digest(directions) != digest:
        raise here.fatal("the array directions is not the one that frozen.json fixed")
    lengths = np.linalg.norm(directions, axis=0)
    axes, values, _ = np.linalg.svd(directions / np.where(lengths > 0, lengths, 1), full_matrices=False)
    axes = axes[:, values > 1e-6 * values.max(initial=0)]
    if stored.rank != axes.shape[1]:
        raise here.fatal(f"the subspace has rank {stored.rank}, but the directions span {axes.shape[1]} dimensions")
    if not close(axes @ (axes.T @ stored.reader), stored.reader, _TOLERANCE):
        raise here.fatal("the subspace is not the span of the directions")
    if not (_orthonormal(stored.reader) and close(stored.writer, stored.reader, 1e-12)):
        raise here.fatal("the subspace's reader and writer are not one orthonormal basis")


def _check_found(stored: Subspace, search: Search, here: Findings) -> None:
    """Checks that the stored subspace is the one that the search finds, in the specified coordinates."""
    # R = R₀ V S, so S is each coordinate's deviation. Dividing it out holds a faint one as tightly as a loud one.
    deviations = np.sqrt(abs(np.sum(stored.reader * _times_covariance(stored.reader, search), axis=0)))
    white = stored.reader / np.where(deviations > 0, deviations, np.nan)
    mine, slack = search.reader(0), _TOLERANCE
    if not _gap(white, mine, search) <= slack:
        # Whitening magnifies the rounding in faint components. The search is repeated to see by how much.
        alike = [reader for reader in map(search.reader, range(len(CUT_FACTORS))) if reader.shape[1] == stored.rank]
        if not alike:
            raise here.fatal(f"the subspace has rank {stored.rank}, but the search finds {mine.shape[1]}")
        slack += _MARGIN * max(_gap(reader, alike[0], search) for reader in alike)
        if not _gap(white, alike[0], search) <= slack:
            raise here.fatal("the subspace is not the one that the search finds, in uncorrelated coordinates")
        here.on_trust("The last digits of a closed subspace, since its data has directions at the edge of precision.")
    if not _orthonormal(stored.writer):
        raise here.fatal("the subspace's writer is not orthonormal, so its distances are not the site's own")
    if not close(stored.writer, _times_covariance(white, search) / deviations, slack):
        raise here.fatal("the subspace's writer is not the regression of the site on its coordinates")
    if np.any(deviations[1:] > deviations[:-1] * (1 + slack)):
        raise here.fatal("the subspace's coordinates are not in the order of their singular values")


def _orthonormal(basis: Floats) -> bool:
    """Whether a matrix's columns are orthonormal."""
    return close(basis.T @ basis, np.eye(basis.shape[1]), 1e-10)


def _times_covariance(reader: Floats, search: Search) -> Floats:
    """The covariance of the search's rows times a matrix, without forming the covariance."""
    centred = (block - search.mean for _, block in search.points.blocks())
    return np.asarray(sum(block.T @ (block @ reader) for block in centred)) / search.points.rows


def _gap(reader: Floats, white: Floats, search: Search) -> float:
    """How far a subspace's reader is from the nearest rotation of a whitened one."""
    if reader.shape != white.shape or not np.isfinite(reader).all():
        return np.inf
    if not reader.size:
        return 0.0
    left, _, right = np.linalg.svd(_times_covariance(white, search).T @ reader)
    rest = reader - white @ left @ right
    on_train = np.sqrt(abs(np.vdot(rest, _times_covariance(rest, search))) / reader.shape[1])
    # What reads nothing of the training rows could still read the test rows.
    return float(max(on_train, np.linalg.norm(rest) / np.linalg.norm(white)))
