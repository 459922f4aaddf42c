"""Finding, without labels, the largest subspace that affine maps keep to themselves.

Dropping a direction can make another unpredictable, since the maps may have read it. So the search goes round
until all that is left is predicted from what is left.
"""

from collections.abc import Sequence

import numpy as np
import scipy.linalg

from latentcert.closure.maps import Design
from latentcert.closure.subspace import Subspace
from latentcert.dynamics.forest import Forest, Moves, all_rows
from latentcert.numerics.seeds import evenly_spaced
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats

_MOST_COMPONENTS, _MOST_FEATURES, _STEPS_FOR_A_FEATURE = 256, 2_048, 3
_STEPS_IN_ALL, _STEPS_OF_AN_ACTION = 12_000, 1_000
_LEAST_EIGENVALUE = 1e-10
_PENALTY, _LEAST_VARIANCE = 1e-3, 1e-3
_KEPT_SHARE, _TIE = 0.8, 1e-6


def closed_subspace(train: Forest, site: str, idle: Sequence[str], unexplained: float) -> Subspace:
    """The search is white, so no invertible mixing of the site's columns changes what it finds."""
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
    """Few enough that no action's map can learn its steps by heart."""
    terms = 1 if steps[0].inputs is None else 1 + steps[0].inputs.shape[2]
    features = min(min(map(len, steps)) // _STEPS_FOR_A_FEATURE, _MOST_FEATURES)
    sound = int((spectrum.values > _LEAST_EIGENVALUE * spectrum.values[:1]).sum())
    return _untied(spectrum.values, min(_MOST_COMPONENTS, features // terms, sound))


def _untied(values: Floats, count: int) -> int:
    """The largest count up to this one that splits no tie, since rounding would decide which half is kept."""
    while 0 < count < len(values) and np.isclose(values[count], values[count - 1], rtol=_TIE, atol=0):
        count -= 1
    return count


def _unexplained(z: Floats, steps: Sequence[Moves]) -> tuple[Floats, Floats]:
    """Along each direction, rising: the variance of the maps' left-out errors over that of the endpoints."""
    errors = np.vstack([_left_out_errors(z, moves) for moves in steps])
    ends = z[np.concatenate([moves.target for moves in steps])]
    ends = ends - ends.mean(axis=0)
    spread = ends.T @ ends / len(ends) + _LEAST_VARIANCE * np.eye(z.shape[1])
    return scipy.linalg.eigh(errors.T @ errors / len(errors), spread)


def _left_out_errors(z: Floats, moves: Moves) -> Floats:
    """Of ridge regression of the displacement, on each step as if it had been left out of the fit."""
    x: Array = z[moves.start]
    y = z[moves.target] - x
    if (inputs := moves.all_inputs) is not None:
        x = Design.of(Matrix.of(x), inputs, with_state=True)(x, inputs)
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    factor = scipy.linalg.cholesky(x.T @ x + _PENALTY * len(x) * np.eye(x.shape[1]), lower=True)
    half = scipy.linalg.solve_triangular(factor, x.T, lower=True)
    leverage = 1 / len(x) + np.einsum("ji,ji->i", half, half)
    return (y - half.T @ (half @ y)) / (1 - leverage)[:, None]
