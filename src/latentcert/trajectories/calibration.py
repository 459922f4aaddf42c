"""The trials of `calibrate` for any certificate of trajectories, on a run's `train` and `dev` split afresh."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import evenly_spaced, stable_hash, stream
from latentcert.checks.spectrum import Matrix, Spectrum, Standardiser
from latentcert.errors import InputError
from latentcert.inputs.forest import SCAFFOLD, Forest, Moves, bare_forest, displacements, forest_part, subforest, take
from latentcert.inputs.state import state_columns
from latentcert.method import SPLITS, Cell, Method, Opened, Parts, TrialResult, judge_in_memory, matching_noise

AnyOpened = Opened[Any, Any]
AnyCell = Cell[Any, Any]

PERMUTED_ACTIONS = "Action labels are permuted among the steps."
REMEMBERED_ACTIONS = (
    "The actions are drawn at random, and a code of the last one is appended to the representation. "
    "The state stays as it was, so the actions do nothing to it."
)

_MOST_POOL_ROWS = 50_000
_FRESH_SPLITS = np.array(["train", "train", "train", "dev", "test"])
_ACTION_CODE_GAIN = 10.0
"""The RMS step of an appended action code over the latent's, so that the latent's motion seems a small error."""
_LEAST_ACTIONS = 4
"""The fewest random actions to draw from. With fewer, actions repeat so often that their code hardly moves."""
_MOST_SPECTRUM_ROWS = 10_000
_STEPS_FOR_A_DIMENSION = 3
_MOVING_SHARE = 0.95
_PLANTED_VARIABLES = 2
_NOISES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.9)
_MOST_NOISE = 4.0


@dataclass(frozen=True)
class Pool:
    """The observations and representations of a run's `train` and `dev`, dealt into three fresh parts for a trial."""

    table: pl.DataFrame
    values: Floats
    split: Array
    """The fresh part that each row falls in."""

    @classmethod
    def of(cls, train: Forest, dev: Forest, site: str, seed: int, trial: int) -> Self:
        """Pool `train` and `dev` at one site, up to about 50,000 rows, and split their groups afresh, 60/20/20."""
        offset = pl.when(pl.col("parent") >= 0).then(pl.col("parent") + len(train)).otherwise(-1)
        table = pl.concat([train.table, dev.table.with_columns(parent=offset)])
        group = table["group"].rank("dense").to_numpy() - 1
        place = stream(seed, "calibration-split", trial).permutation(group.max() + 1)[group]
        rows = np.flatnonzero((np.cumsum(np.bincount(place))[place] <= _MOST_POOL_ROWS) | (place < len(_FRESH_SPLITS)))
        in_train = rows < len(train)
        values = np.vstack([take(train.at(site), rows[in_train]), take(dev.at(site), rows[~in_train] - len(train))])
        return cls(subforest(table, rows), values, _FRESH_SPLITS[place[rows] % len(_FRESH_SPLITS)])

    def parts(self) -> dict[str, tuple[pl.DataFrame, Floats]]:
        """Each fresh part's observations and representations."""
        rows = {name: np.flatnonzero(self.split == name) for name in SPLITS}
        parts = {name: (subforest(self.table, each), self.values[each]) for name, each in rows.items()}
        if not all((parts[name][0]["parent"] >= 0).any() for name in ("train", "test")):
            raise InputError(
                "train and dev have too few groups with steps to be split afresh. Calibration needs five or more."
            )
        return parts


def with_permuted_actions(pool: Pool, rng: np.random.Generator) -> Pool:
    """A copy of the pool with its actions shuffled among the steps, so that they explain nothing."""
    table = pool.table
    actions, rows = table.select(pl.col("^action(_.*)?$")), np.arange(table.height)
    steps = np.flatnonzero(table.select((pl.col("parent") >= 0) & _is_ordinary(table)).to_series())
    if actions[steps].n_unique() < 2:
        raise InputError(
            "There is one action, so permuting action labels breaks nothing. Calibration needs two or more."
        )
    rows[steps] = rng.permutation(steps)
    return replace(pool, table=table.with_columns(actions[rows]))


def _is_ordinary(table: pl.DataFrame) -> pl.Expr:
    """An expression that is true of the rows that are not prompts which undo an action."""
    return pl.col(SCAFFOLD).is_null() if SCAFFOLD in table.columns else pl.lit(True)


def with_remembered_actions(pool: Pool, rng: np.random.Generator) -> Pool:
    """A copy of the pool with random actions, and a code of the last one appended to each representation.

    The representation then follows the actions and the state does not. A root's code is random too.
    """
    table = pool.table
    if components := [name for name in table.columns if name.startswith("action_")]:
        code = rng.standard_normal((table.height, len(components)))
        actions = [pl.Series(name, values) for name, values in zip(components, code.T, strict=True)]
    else:
        count = max(table["action"].drop_nulls().n_unique(), _LEAST_ACTIONS)
        drawn = rng.integers(count, size=table.height)
        code, actions = 1.0 * (drawn[:, None] == np.arange(count)), [pl.Series("action", drawn).cast(pl.String)]
    parent = table["parent"].to_numpy()
    steps = Moves(np.column_stack([parent, np.arange(table.height)])[parent >= 0])

    def rms_step(values: Floats) -> float:
        """The RMS length of the pool's steps in these values."""
        return float(np.sqrt(displacements(values, steps).scatter(np.zeros(values.shape[1]))))

    return replace(
        pool,
        table=table.with_columns(column.set(pl.Series(parent < 0), None) for column in actions),
        values=np.hstack([pool.values, _ACTION_CODE_GAIN * rms_step(pool.values) / rms_step(code) * code]),
    )


@dataclass(frozen=True)
class PlantedSystem:
    """An exact linear system that resembles a run's representation, on which a certificate's power is measured."""

    mean: Floats
    axes: Floats
    """(width, rank): the principal axes that hold signal, each as long as the signal's SD along it."""
    moving: int
    """How many of the leading axes the actions move. The rest hold a context for each tree."""
    pace: float
    """The mean squared step along the moving axes, over the mean squared distance of two unrelated points."""

    @classmethod
    def of(cls, train: Forest, site: str, starts: Floats, predicted: Floats, ends: Floats) -> Self | None:
        """Design the system from a model's predictions of single steps. None if the representation does not vary."""
        rows = np.flatnonzero(train.ordinary)
        spectrum = Spectrum.of(Matrix.of(train.at(site), rows[evenly_spaced(len(rows), _MOST_SPECTRUM_ROWS)]))
        if not spectrum.rank:
            return None
        steps, errors = (predicted - starts) @ spectrum.axes, (predicted - ends) @ spectrum.axes
        variances = spectrum.values / spectrum.rows.rows
        explained = np.maximum(variances - np.square(errors).mean(axis=0), 0.0)
        # An axis that the model cannot predict is noise. A signal turned through it would drown.
        if not (signal := explained >= variances / 2).any():
            signal, explained = np.arange(spectrum.rank) < _PLANTED_VARIABLES, variances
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
        """A copy of the pool whose representations follow this system along `trees`, plus isotropic noise.

        If the pool has a state, the system's leading coordinates replace it.
        """
        coordinates, table = self._coordinates(trees, rng), pool.table
        exact = coordinates @ self.axes.T
        spread = noise * np.sqrt(exact.var(axis=0).mean())
        if stated := state_columns(table):
            state = (pl.Series(f"state_{k}", coordinates[:, k]) for k in range(min(self.moving, _PLANTED_VARIABLES)))
            table = table.drop(stated).with_columns(state)
        return replace(pool, table=table, values=self.mean + exact + spread * rng.standard_normal(exact.shape))

    def _coordinates(self, forest: Forest, rng: np.random.Generator) -> Floats:
        """Simulate each row's coordinates: an action turns, shrinks and shifts them, so they stay about white."""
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
        turns = [shrink * _random_rotation(self.moving, angle, rng) for _ in range(action.max() + 1)]
        coordinates = rng.standard_normal((len(forest), self.axes.shape[1]))
        moving, level = coordinates[:, : self.moving], np.flatnonzero(~steps)
        while len(level := np.flatnonzero(np.isin(forest.parent, level))):
            coordinates[level] = coordinates[forest.parent[level]]
            for code in np.unique(action[level]):
                rows = level[action[level] == code]
                moving[rows] = moving[rows] @ turns[code] + shifts[rows]
        return coordinates


def _random_rotation(size: int, angle: float, rng: np.random.Generator) -> Floats:
    """A rotation matrix that turns by `angle` in each plane of a random orthonormal frame."""
    turn, even = np.eye(size), size // 2 * 2
    turn[:even, :even] = np.kron(np.eye(size // 2), [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    frame = np.linalg.qr(rng.standard_normal((size, size)))[0]
    return frame @ turn @ frame.T


class ForestTrials(ABC):
    """The null and power trials of a certificate of trajectories. A subclass says what a pass is."""

    @abstractmethod
    def site(self, opened: AnyOpened) -> str:
        """The name of the site that the run's claims are about."""

    @abstractmethod
    def forests(self, opened: AnyOpened) -> tuple[Forest, Forest]:
        """The run's `train` and `dev` parts, as the trials should see them."""

    @abstractmethod
    def result(self, method: Method[Any, Any], judged: AnyOpened, whole: bool) -> TrialResult:
        """Say whether a judged trial passed, failed or could not be judged.

        `whole` is false under permuted actions, where a part of the headline may settle it.
        """

    @abstractmethod
    def system(self, opened: AnyOpened) -> tuple[PlantedSystem | None, float | None]:
        """A system to plant that resembles the run's fitted model, and the run's own value of `error`."""

    @abstractmethod
    def error(self, opened: AnyOpened, cell: AnyCell, parts: Parts) -> float | None:
        """A figure on the `dev` of these parts that grows with their noise, by which the run's noise is matched."""

    def noise_scale(self, opened: AnyOpened, system: PlantedSystem) -> float:
        """The factor by which the standard noise levels are multiplied for this system."""
        return 1.0

    def fresh_cell(self, opened: AnyOpened, trial: int) -> AnyCell:
        """The run's cell, with a seed of this trial's own."""
        return replace(opened.cell, seed=stable_hash(opened.cell.seed, trial) % 2**32)

    def permuted(self, method: Method[Any, Any], opened: AnyOpened, trial: int) -> TrialResult:
        """Run one null trial, in which the actions are shuffled among the steps."""
        pool = with_permuted_actions(self._pool(opened, trial), stream(opened.cell.seed, "calibration-null", trial))
        return self._judge(method, opened, pool, trial, whole=False)

    def remembered(self, method: Method[Any, Any], opened: AnyOpened, trial: int) -> TrialResult:
        """Run one null trial, in which the representation remembers random actions that do nothing."""
        rng = stream(opened.cell.seed, "calibration-remembered", trial)
        return self._judge(method, opened, with_remembered_actions(self._pool(opened, trial), rng), trial, whole=True)

    def power(self, method: Method[Any, Any], opened: AnyOpened, trial: int, noise: float) -> TrialResult:
        """Run one power trial, on a planted system with this much noise."""
        if (system := self.system(opened)[0]) is None:
            return TrialResult.FAILED
        return self._judge(method, opened, self._planted(system, opened, trial, noise), trial, whole=True)

    def noises(self, method: Method[Any, Any], opened: AnyOpened) -> tuple[list[float], float | None]:
        """The noise levels at which to measure power, and the level that matches the run's own, if any does."""
        system, own = self.system(opened)
        if system is None:
            return list(_NOISES), None
        cell, scale = self.fresh_cell(opened, 0), self.noise_scale(opened, system)

        def error(noise: float) -> float | None:
            """The certificate's error figure on the planted system at this noise."""
            return self.error(opened, cell, self._parts(opened, self._planted(system, opened, 0, noise)))

        return [float(f"{scale * noise:.2g}") for noise in _NOISES], matching_noise(error, own, _MOST_NOISE * scale)

    def _pool(self, opened: AnyOpened, trial: int) -> Pool:
        """The run's `train` and `dev`, split afresh for this trial."""
        return Pool.of(*self.forests(opened), self.site(opened), opened.cell.seed, trial)

    def _planted(self, system: PlantedSystem, opened: AnyOpened, trial: int, noise: float) -> Pool:
        """This trial's pool, with its representations replaced by those of the planted system."""
        pool = self._pool(opened, trial)
        return system.plant(pool, bare_forest(pool.table), noise, stream(opened.cell.seed, "calibration-power", trial))

    def _parts(self, opened: AnyOpened, pool: Pool) -> Parts:
        """The pool's three fresh parts, in the form that a certificate's stages take."""
        site = self.site(opened)
        precision = {site: opened.parts["train"].facts["precision"][site]}
        known = opened.parts["train"].facts.get("combinations")
        # A trial that draws actions of its own has plain labels.
        facts = {"combinations": known} if known and known.keys() >= {*pool.table["action"].drop_nulls()} else {}
        return {name: forest_part(table, {site: h}, precision, **facts) for name, (table, h) in pool.parts().items()}

    def _judge(self, method: Method[Any, Any], opened: AnyOpened, pool: Pool, trial: int, whole: bool) -> TrialResult:
        """Fit and score the certificate on a pool, in memory, and return the trial's result."""
        judged = judge_in_memory(method, self.fresh_cell(opened, trial), self._parts(opened, pool), opened.scheduler)
        return self.result(method, judged, whole)
