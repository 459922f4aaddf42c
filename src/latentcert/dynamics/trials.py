"""The trials of `calibrate` for any certificate of trajectories, on a run's `train` and `dev` split afresh."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from latentcert.dynamics.forest import Forest
from latentcert.dynamics.nulls import with_permuted_actions, with_remembered_actions
from latentcert.dynamics.parts import bare_forest, forest_part
from latentcert.dynamics.planted import PlantedSystem
from latentcert.dynamics.pool import Pool
from latentcert.method.contract import Cell, Method, Opened, Parts, TrialResult
from latentcert.method.judging import judge_in_memory, matching_noise
from latentcert.numerics.seeds import stable_hash, stream

_NOISES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.9)
_MOST_NOISE = 4.0

AnyOpened = Opened[Any, Any]
AnyCell = Cell[Any, Any]


class ForestTrials(ABC):
    """A certificate says what it takes from a run, and what a pass is."""

    @abstractmethod
    def site(self, opened: AnyOpened) -> str: ...

    @abstractmethod
    def forests(self, opened: AnyOpened) -> tuple[Forest, Forest]:
        """The run's `train` and `dev`."""

    @abstractmethod
    def result(self, method: Method[Any, Any], judged: AnyOpened, whole: bool) -> TrialResult:
        """`whole` is false under permuted actions, where a part of the headline may settle it."""

    @abstractmethod
    def system(self, opened: AnyOpened) -> tuple[PlantedSystem | None, float | None]:
        """The one that the run's model found, and the run's own value of `error`."""

    @abstractmethod
    def error(self, opened: AnyOpened, cell: AnyCell, parts: Parts) -> float | None:
        """A figure of a planted system on `dev` that grows with its noise."""

    def noise_scale(self, opened: AnyOpened, system: PlantedSystem) -> float:
        return 1.0

    def fresh_cell(self, opened: AnyOpened, trial: int) -> AnyCell:
        return replace(opened.cell, seed=stable_hash(opened.cell.seed, trial) % 2**32)

    def permuted(self, method: Method[Any, Any], opened: AnyOpened, trial: int) -> TrialResult:
        pool = with_permuted_actions(self._pool(opened, trial), stream(opened.cell.seed, "calibration-null", trial))
        return self._judge(method, opened, pool, trial, whole=False)

    def remembered(self, method: Method[Any, Any], opened: AnyOpened, trial: int) -> TrialResult:
        rng = stream(opened.cell.seed, "calibration-remembered", trial)
        return self._judge(method, opened, with_remembered_actions(self._pool(opened, trial), rng), trial, whole=True)

    def power(self, method: Method[Any, Any], opened: AnyOpened, trial: int, noise: float) -> TrialResult:
        if (system := self.system(opened)[0]) is None:
            return TrialResult.FAILED
        return self._judge(method, opened, self._planted(system, opened, trial, noise), trial, whole=True)

    def noises(self, method: Method[Any, Any], opened: AnyOpened) -> tuple[list[float], float | None]:
        system, own = self.system(opened)
        if system is None:
            return list(_NOISES), None
        cell, scale = self.fresh_cell(opened, 0), self.noise_scale(opened, system)

        def error(noise: float) -> float | None:
            return self.error(opened, cell, self._parts(opened, self._planted(system, opened, 0, noise)))

        return [float(f"{scale * noise:.2g}") for noise in _NOISES], matching_noise(error, own, _MOST_NOISE * scale)

    def _pool(self, opened: AnyOpened, trial: int) -> Pool:
        return Pool.of(*self.forests(opened), self.site(opened), opened.cell.seed, trial)

    def _planted(self, system: PlantedSystem, opened: AnyOpened, trial: int, noise: float) -> Pool:
        pool = self._pool(opened, trial)
        return system.plant(pool, bare_forest(pool.table), noise, stream(opened.cell.seed, "calibration-power", trial))

    def _parts(self, opened: AnyOpened, pool: Pool) -> Parts:
        site = self.site(opened)
        precision = {site: opened.parts["train"].facts["precision"][site]}
        return {name: forest_part(table, {site: values}, precision) for name, (table, values) in pool.parts().items()}

    def _judge(self, method: Method[Any, Any], opened: AnyOpened, pool: Pool, trial: int, whole: bool) -> TrialResult:
        judged = judge_in_memory(method, self.fresh_cell(opened, trial), self._parts(opened, pool), opened.scheduler)
        return self.result(method, judged, whole)
