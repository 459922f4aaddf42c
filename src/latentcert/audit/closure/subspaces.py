"""Holds a site's stored subspace to the search, or to the given directions."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.blocks import Tall, rows_of
from latentcert.audit.cell import Cell
from latentcert.audit.closure.search import Search
from latentcert.audit.digests import directions_digest
from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest
from latentcert.audit.ridge import CUT_FACTORS
from latentcert.audit.subspace import Subspace, stored_subspace
from latentcert.audit.tables import close
from latentcert.checks.arrays import Floats

_TOLERANCE = 1e-7
_MARGIN = 10.0


@dataclass(frozen=True)
class Reduced:
    """A subspace that has been checked, with the figures that need the whole site."""

    subspace: Subspace
    variance: float
    rounding: float

    @property
    def metrics(self) -> dict[str, float]:
        return {"subspace.rank": self.subspace.rank, "subspace.variance": self.variance}


def check_subspace(cell: Cell, name: str, setting: str, train: Forest, acting: list[str]) -> Reduced | None:
    """A wrong one ends the cell's audit: every fit is in its basis, which the manual leaves open."""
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
    mean = points.mean()
    whole = points.mean_square(mean)
    inside = sum(np.sum(((block - mean) @ subspace.reader) ** 2) for _, block in points.blocks())
    return Near(inside / points.rows / whole if whole else 0.0, 1e-12)


def _check_given(stored: Subspace, directions: Floats, digest: str, here: Findings) -> None:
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
    return close(basis.T @ basis, np.eye(basis.shape[1]), 1e-10)


def _times_covariance(reader: Floats, search: Search) -> Floats:
    centred = (block - search.mean for _, block in search.points.blocks())
    return np.asarray(sum(block.T @ (block @ reader) for block in centred)) / search.points.rows


def _gap(reader: Floats, white: Floats, search: Search) -> float:
    """How far a reader is from being a white one, turned."""
    if reader.shape != white.shape or not np.isfinite(reader).all():
        return np.inf
    if not reader.size:
        return 0.0
    left, _, right = np.linalg.svd(_times_covariance(white, search).T @ reader)
    rest = reader - white @ left @ right
    on_train = np.sqrt(abs(np.vdot(rest, _times_covariance(rest, search))) / reader.shape[1])
    # What reads nothing of the training rows could still read the test rows.
    return float(max(on_train, np.linalg.norm(rest) / np.linalg.norm(white)))
