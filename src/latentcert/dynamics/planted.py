"""An exact system, with its state, of the shape that a run's model found in its data."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from latentcert.dynamics.forest import Forest
from latentcert.dynamics.pool import Pool
from latentcert.dynamics.state import state_columns
from latentcert.numerics.charts import Standardiser
from latentcert.numerics.seeds import evenly_spaced
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Floats

_MOST_ROWS = 10_000
_STEPS_FOR_A_DIMENSION = 3
_MOVING_SHARE = 0.95
_VARIABLES = 2


@dataclass(frozen=True)
class PlantedSystem:
    mean: Floats
    axes: Floats
    """(width, rank): the principal axes that hold signal, each as long as the signal's SD along it."""
    moving: int
    """How many of the leading axes the actions move. The rest hold a context for each tree."""
    pace: float
    """The mean squared step along those, over that between two unrelated points."""

    @classmethod
    def of(cls, train: Forest, site: str, starts: Floats, predicted: Floats, ends: Floats) -> Self | None:
        """From a model's predictions of some single steps. None where the representation does not vary."""
        rows = np.flatnonzero(train.ordinary)
        spectrum = Spectrum.of(Matrix.of(train.at(site), rows[evenly_spaced(len(rows), _MOST_ROWS)]))
        if not spectrum.rank:
            return None
        steps, errors = (predicted - starts) @ spectrum.axes, (predicted - ends) @ spectrum.axes
        variances = spectrum.values / spectrum.rows.rows
        explained = np.maximum(variances - np.square(errors).mean(axis=0), 0.0)
        # An axis that the model cannot predict is noise. A signal turned through it would drown.
        if not (signal := explained >= variances / 2).any():
            signal, explained = np.arange(spectrum.rank) < _VARIABLES, variances
        moved = np.square(np.linalg.svd(steps[:, signal], compute_uv=False)) / len(steps)
        learnable = max(min(map(len, train.steps().values())) // _STEPS_FOR_A_DIMENSION, 1)
        moving = min(int(np.searchsorted(np.cumsum(moved), _MOVING_SHARE * moved.sum())) + 1, learnable)
        pace = float(moved.sum() / (2 * explained[signal][:moving].sum()))
        return cls(spectrum.mean, spectrum.axes[:, signal] * np.sqrt(explained[signal]), moving, min(pace or 1.0, 1.0))

    @property
    def step(self) -> float:
        """The RMS step, over the RMS distance between two unrelated points of the whole signal."""
        variances = np.square(self.axes).sum(axis=0)
        return float(np.sqrt(self.pace * variances[: self.moving].sum() / variances.sum()))

    def plant(self, pool: Pool, trees: Forest, noise: float, rng: np.random.Generator) -> Pool:
        """On the pool's `trees`, under isotropic noise. Where it has a state, the leading coordinates replace that."""
        coordinates, table = self._coordinates(trees, rng), pool.table
        exact = coordinates @ self.axes.T
        spread = noise * np.sqrt(exact.var(axis=0).mean())
        if stated := state_columns(table):
            state = (pl.Series(f"state_{k}", coordinates[:, k]) for k in range(min(self.moving, _VARIABLES)))
            table = table.drop(stated).with_columns(state)
        return replace(pool, table=table, values=self.mean + exact + spread * rng.standard_normal(exact.shape))

    def _coordinates(self, forest: Forest, rng: np.random.Generator) -> Floats:
        """Each action turns, shrinks and shifts the moving coordinates, so that they stay about white."""
        shrink, steps = np.sqrt(1 - min(self.pace, 0.5)), forest.parent >= 0
        if (inputs := forest.inputs) is None:
            action = forest.table["action"].rank("dense").fill_null(1).to_numpy().astype(np.int64) - 1
            shifts = rng.standard_normal((action.max() + 1, self.moving))
            shifts -= shifts.mean(axis=0) * (len(shifts) > 1)
            shifts = (shifts / np.linalg.norm(shifts, axis=1, keepdims=True))[action]
        else:
            action = np.zeros(len(forest), np.int64)
            pushes = rng.standard_normal((inputs.shape[1], self.moving))
            shifts = np.nan_to_num(Standardiser.of(inputs[steps])(inputs)) @ pushes / np.linalg.norm(pushes)
        shifts *= np.sqrt((1 - shrink**2) * self.moving)
        angle = np.arccos(min((1 - self.pace) / shrink, 1.0))
        turns = [shrink * _turn(self.moving, angle, rng) for _ in range(action.max() + 1)]
        coordinates = rng.standard_normal((len(forest), self.axes.shape[1]))
        moving, level = coordinates[:, : self.moving], np.flatnonzero(~steps)
        while len(level := np.flatnonzero(np.isin(forest.parent, level))):
            coordinates[level] = coordinates[forest.parent[level]]
            for code in np.unique(action[level]):
                rows = level[action[level] == code]
                moving[rows] = moving[rows] @ turns[code] + shifts[rows]
        return coordinates


def _turn(size: int, angle: float, rng: np.random.Generator) -> Floats:
    """A rotation by one angle in each plane of a random frame."""
    turn, even = np.eye(size), size // 2 * 2
    turn[:even, :even] = np.kron(np.eye(size // 2), [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    frame = np.linalg.qr(rng.standard_normal((size, size)))[0]
    return frame @ turn @ frame.T
