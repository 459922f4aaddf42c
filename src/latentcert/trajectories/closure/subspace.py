"""Subspaces of a site: the search for a closed one, the data seen through one, and what the certificate says of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy.linalg

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.check import ChecksAndMetrics, check
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.errors import InputError
from latentcert.inputs.forest import Forest, Moves, all_rows, take
from latentcert.trajectories.closure.maps import Design
from latentcert.trajectories.trial import units_of

_DEPENDENT = 1e-6
"""Singular values under this share of the largest count as zero: directions saved in float32 are no more exact."""

# The bounds and tolerances of the search, which docs/spec/subspaces.md explains.
_MOST_COMPONENTS, _MOST_FEATURES, _STEPS_FOR_A_FEATURE = 256, 2_048, 3
_STEPS_IN_ALL, _STEPS_OF_AN_ACTION = 12_000, 1_000
_LEAST_EIGENVALUE = 1e-10
_PENALTY, _LEAST_VARIANCE = 1e-3, 1e-3
_KEPT_SHARE, _TIE = 0.8, 1e-6


@dataclass(frozen=True)
class Subspace:
    """A linear part of a site, in which the whole certificate can run.

    The coordinates of h are h · reader. Adding d · writerᵀ to h adds d to them, and changes nothing else.
    """

    reader: Floats
    """(width, rank): takes a representation to its coordinates."""
    writer: Floats
    """(width, rank), with orthonormal columns, so that distances are the representation's own."""

    @classmethod
    def spanned_by(cls, directions: Floats) -> Self:
        """The subspace spanned by the columns of `directions` (width, k), which need not be independent."""
        lengths = np.linalg.norm(directions, axis=0)
        axes, singular, _ = np.linalg.svd(directions / np.where(lengths > 0, lengths, 1.0), full_matrices=False)
        basis = np.ascontiguousarray(axes[:, singular > _DEPENDENT * singular[0]])
        return cls(basis, basis)

    @property
    def rank(self) -> int:
        """The number of dimensions of the subspace."""
        return self.reader.shape[1]

    def coordinates(self, array: Array) -> Floats:
        """The coordinates (rows, rank) of whole representations. At rank 0 there is one coordinate, always zero."""
        rows, values = Matrix.of(array), np.zeros((len(array), max(self.rank, 1)))
        for block in rows.slices():
            values[block, : self.rank] = rows.read(block) @ self.reader
        return values

    def written(self, h: Floats, coordinates: Floats) -> Floats:
        """The representations h, moved within the subspace alone until they have the given coordinates."""
        return h + (coordinates[..., : self.rank] - h @ self.reader) @ self.writer.T

    def sizes(self, train: Forest, site: str) -> tuple[float, float]:
        """The subspace's share of the training rows' variance, and the rounding noise in its coordinates."""
        rows = Matrix.of(train.at(site), np.flatnonzero(train.ordinary))
        mean = rows.mean()
        variance = rows.scatter(mean)
        inside = sum(float(np.square((rows.read(b) - mean) @ self.reader).sum()) for b in rows.slices()) / rows.rows
        # Rounding is spread evenly over the columns, and the reader may magnify it.
        gain = np.linalg.norm(self.reader) / np.sqrt(rows.width)
        rounding = train.rounding(site, float(np.sqrt(variance + mean @ mean))) * gain
        return inside / variance if variance else 0.0, float(rounding)


class ProjectedForest(Forest):
    """A forest whose sites give their subspaces' coordinates, where they have one, and whose long episodes are cut."""

    def __init__(self, bundle: Bundle, roots_only: bool, subspaces: Mapping[str, Subspace]) -> None:
        """View a stored part through `subspaces`, which are by site."""
        super().__init__(bundle, roots_only)
        self._subspaces = subspaces
        self._last: tuple[str, Floats] | None = None
        """The last site asked for, with its coordinates. A scan has too many sites to keep them all."""

    @cached_property
    def units(self) -> Array:
        """Each row's independent unit, numbered from 1. Where there are a few long episodes, it is a block of one."""
        blocks = units_of(Forest(self.bundle, self.roots_only), np.arange(len(self)), horizon=2)
        return np.unique(blocks, return_inverse=True)[1] + 1

    def at(self, site: str) -> Array:
        """Every row's coordinates in the site's subspace, or its whole representation if the site has none."""
        if site not in self._subspaces:
            return super().at(site)
        if self._last is None or self._last[0] != site:
            self._last = site, self._subspaces[site].coordinates(super().at(site))
        return self._last[1]

    def written(self, site: str, rows: Array, values: Floats) -> Floats:
        """The whole representations of `rows`, changed so that `at` would give `values`."""
        subspace = self._subspaces.get(site)
        return values if subspace is None else subspace.written(take(super().at(site), rows), values)


def require_directions(directions: Floats, widths: Mapping[str, int]) -> None:
    """Refuse directions for a subspace that are all zero, or whose length is not every site's width."""
    for site, width in widths.items():
        if len(directions) != width:
            turned = " Transpose it." if directions.shape[1] == width else ""
            others = " It applies to every site, so list only those that it is for." if len(widths) > 1 else ""
            raise InputError(
                f'protocol.subspace has the shape {directions.shape}, and the site "{site}" is {width} wide. '
                f"Give one direction a column: ({width}, k).{turned or others}"
            )
    if not directions.any():
        raise InputError("protocol.subspace is all zeros. Give one direction a column.")


def require_steps_to_search(steps: Mapping[str, int], dimensions: int) -> None:
    """Refuse a search of so many `dimensions` if an action has too few of these training `steps`, and would cut it."""
    rarest, needed = min(steps, key=steps.__getitem__), _STEPS_FOR_A_FEATURE * dimensions
    if steps[rarest] < needed:
        raise InputError(
            f"The search for a closed subspace fits each combination of arguments alone, and needs {needed} training "
            f'steps of each, or it would lose part of the state. "{rarest}" has {steps[rarest]}. Test the whole site, '
            "give the directions in protocol.subspace, or record more steps."
        )


def closed_subspace(train: Forest, site: str, idle: Sequence[str], unexplained: float) -> Subspace:
    """Find the largest part of a site whose next value affine maps predict from that part alone.

    Directions are dropped until the maps leave under the share `unexplained` of the variance along each. The search
    runs on whitened components, so no invertible mixing of the site's columns changes what it finds.
    """
    array, every = train.at(site), train.steps()
    steps = [moves for action, moves in every.items() if action not in idle] or list(every.values())
    most = max(_STEPS_IN_ALL // len(steps), _STEPS_OF_AN_ACTION)
    steps = [moves[evenly_spaced(len(moves), most)] for moves in steps]
    rows = np.unique(all_rows(steps, 1))
    spectrum = Spectrum.of(Matrix.of(array, rows))
    count = _components(spectrum, steps)
    axes, spread = spectrum.axes[:, :count], np.sqrt(spectrum.values[:count] / len(rows))
    white = np.concatenate([(spectrum.rows.read(b) - spectrum.mean) @ (axes / spread) for b in spectrum.rows.slices()])
    steps = [Moves(np.searchsorted(rows, moves.rows), moves.inputs) for moves in steps]

    basis = np.eye(count)
    while size := basis.shape[1]:
        shares, directions = _unexplained(white @ basis, steps)
        if shares[-1] < unexplained:
            break
        kept = min(max(int((shares < unexplained).sum()), int(_KEPT_SHARE * size)), size - 1)
        basis = basis @ np.linalg.qr(directions[:, : _untied(shares, kept)])[0]
    # Distances are the site's own again. White ones would magnify a faint code of the action until it hid every error.
    writer, lengths, turn = np.linalg.svd(spread[:, None] * basis, full_matrices=False)
    return Subspace(axes / spread @ basis @ turn.T * lengths, axes @ writer)


def _components(spectrum: Spectrum, steps: Sequence[Moves]) -> int:
    """How many principal components the search starts from: too few for any map to learn its steps by heart."""
    terms = 1 if steps[0].inputs is None else 1 + steps[0].inputs.shape[2]
    features = min(min(map(len, steps)) // _STEPS_FOR_A_FEATURE, _MOST_FEATURES)
    sound = int((spectrum.values > _LEAST_EIGENVALUE * spectrum.values[:1]).sum())
    return _untied(spectrum.values, min(_MOST_COMPONENTS, features // terms, sound))


def _untied(values: Floats, count: int) -> int:
    """The largest count up to `count` that splits no tie in `values`, where rounding would pick the half kept."""
    while 0 < count < len(values) and np.isclose(values[count], values[count - 1], rtol=_TIE, atol=0):
        count -= 1
    return count


def _unexplained(z: Floats, steps: Sequence[Moves]) -> tuple[Floats, Floats]:
    """The shares of the endpoints' variance that the maps leave unexplained, rising, and their directions."""
    errors = np.vstack([_left_out_errors(z, moves) for moves in steps])
    ends = z[np.concatenate([moves.target for moves in steps])]
    ends = ends - ends.mean(axis=0)
    spread = ends.T @ ends / len(ends) + _LEAST_VARIANCE * np.eye(z.shape[1])
    return scipy.linalg.eigh(errors.T @ errors / len(errors), spread)


def _left_out_errors(z: Floats, moves: Moves) -> Floats:
    """Each step's leave-one-out residual (steps, width) in a ridge regression of displacement on start."""
    x: Array = z[moves.start]
    y = z[moves.target] - x
    if (inputs := moves.all_inputs) is not None:
        x = Design.of(Matrix.of(x), inputs, with_state=True)(x, inputs)
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    factor = scipy.linalg.cholesky(x.T @ x + _PENALTY * len(x) * np.eye(x.shape[1]), lower=True)
    half = scipy.linalg.solve_triangular(factor, x.T, lower=True)
    leverage = 1 / len(x) + np.einsum("ji,ji->i", half, half)
    return (y - half.T @ (half @ y)) / (1 - leverage)[:, None]


def subspace_checks(subspace: Subspace | None, variance: float | None) -> ChecksAndMetrics:
    """The check `subspace_rank` ≥ 1 of the claim `informative`, if there is a subspace. `variance` is its share."""
    if subspace is None:
        return [], {}
    made = check(
        "subspace_rank",
        subspace.rank,
        ">=",
        1,
        origin="ours",
        measure="closed dimensions",
        fails="No part of the representation is closed: affine maps predict no direction from itself and its like",
        advice="Try another site or more steps of the rarest action, and bring columns of very different sizes to one "
        "scale.",
    )
    return [made], {"subspace.rank": subspace.rank, "subspace.variance": variance}
