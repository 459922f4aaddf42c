"""Trials for `calibrate`, on a run's own `train` and `dev` trees at its primary site, split afresh."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.closure.parts import bare_forest, forest_part
from latentcert.closure.settings import OpenedClosure
from latentcert.dynamics.forest import Forest, subforest, take
from latentcert.method.contract import OPEN_PARTS, Method
from latentcert.method.judging import claims_of, passed, rehearse
from latentcert.numerics.charts import Standardiser
from latentcert.numerics.seeds import stable_hash, stream
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats
from latentcert.schema.claim import Claim, Verdict
from latentcert.schema.errors import InputError

NULL = "Action labels are permuted among the steps. A pass is one_step SUPPORTED, which closure needs."
POWER = (
    "The same trees carry an exact system with the starts' own spectrum, plus isotropic noise as a share of its RMS. "
    "A pass is one_step and, where there are paths, composition SUPPORTED."
)
NOISES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.9)
_MOST_ROWS = 50_000
_FRESH_SPLITS = np.array(["train", "train", "train", "dev", "test"])


@dataclass(frozen=True)
class _Pool:
    """Both open parts as one table, with the group that each row falls in."""

    table: pl.DataFrame
    values: Floats
    split: Array

    @classmethod
    def of(cls, opened: OpenedClosure, trial: int) -> Self:
        forests = [Forest(opened.parts[name], False) for name in OPEN_PARTS]
        offset = pl.when(pl.col("parent") >= 0).then(pl.col("parent") + len(forests[0])).otherwise(-1)
        table = pl.concat([forests[0].table, forests[1].table.with_columns(parent=offset)])
        group = table["group"].rank("dense").to_numpy() - 1
        order = stream(opened.cell.seed, "calibration-split", trial).permutation(group.max() + 1)
        kept = np.cumsum(np.bincount(order[group]))[order[group]] <= _MOST_ROWS
        kept |= order[group] < len(_FRESH_SPLITS)
        site, boundary = opened.fitted.facts["primary"], len(forests[0])
        rows = np.flatnonzero(kept)
        values = np.vstack(
            [
                take(forests[0].at(site), rows[rows < boundary]),
                take(forests[1].at(site), rows[rows >= boundary] - boundary),
            ]
        )
        return cls(subforest(table, rows), values, _FRESH_SPLITS[order[group[kept]] % len(_FRESH_SPLITS)])

    def judge(self, method: Method[Any, Any], opened: OpenedClosure, trial: int) -> dict[str, Claim]:
        site = opened.fitted.facts["primary"]
        precision = {site: opened.parts["train"].facts["precision"][site]}
        splits = {name: np.flatnonzero(self.split == name) for name in (*OPEN_PARTS, "test")}
        parts = {
            name: forest_part(subforest(self.table, rows), {site: self.values[rows]}, precision)
            for name, rows in splits.items()
        }
        if not all((parts[name].tables["observations"]["parent"] >= 0).any() for name in ("train", "test")):
            raise InputError(
                "train and dev have too few groups with steps to be split afresh. Calibration needs five or more."
            )
        # What the study knows of its actions is not true of permuted or planted ones.
        unknown = {"commuting": None, "inverses": None, "matched_pairs": None, "target_noise": 0.0}
        cell = replace(
            opened.cell,
            seed=stable_hash(opened.cell.seed, trial) % 2**32,
            protocol=opened.cell.protocol.model_copy(update=unknown),
        )
        return claims_of(method, rehearse(method, cell, parts, opened.scheduler).earlier)


def null_trial(method: Method[Any, Any], opened: OpenedClosure, trial: int) -> bool | None:
    pool = _Pool.of(opened, trial)
    forest = bare_forest(pool.table)
    actions = pool.table.select(pl.col("^action(_.*)?$"))
    rows = np.arange(actions.height)
    steps = np.flatnonzero((forest.parent >= 0) & forest.ordinary)
    if actions[steps].n_unique() < 2:
        raise InputError(
            "There is one action, so permuting action labels breaks nothing. Calibration needs two or more."
        )
    rows[steps] = stream(opened.cell.seed, "calibration-null", trial).permutation(steps)
    return passed(replace(pool, table=pool.table.with_columns(actions[rows])).judge(method, opened, trial)["one_step"])


def power_trial(method: Method[Any, Any], opened: OpenedClosure, trial: int, noise: float) -> bool | None:
    pool, rng = _Pool.of(opened, trial), stream(opened.cell.seed, "calibration-power", trial)
    table = pool.table.select(pl.exclude("^state(_.*)?$"))
    forest = bare_forest(table, opened.cell.protocol.sources == "roots")
    starts = np.unique(np.concatenate([moves.start for moves in forest.steps().values()]))
    spectrum = Spectrum.of(Matrix.of(pool.values, starts))
    if not spectrum.rank:
        return False
    exact = _planted(forest, spectrum.rank, rng) * np.sqrt(spectrum.values / len(starts)) @ spectrum.axes.T
    values = spectrum.mean + exact + noise * np.sqrt(np.square(exact).mean()) * rng.standard_normal(exact.shape)
    claims = replace(pool, table=table, values=values).judge(method, opened, trial)
    return passed(claims["one_step"]) and (not forest.paths() or claims["composition"].verdict == Verdict.SUPPORTED)


def _planted(forest: Forest, rank: int, rng: np.random.Generator) -> Floats:
    """White coordinates for every row: each action is a rotation, and continuous components add a shift."""
    inputs = forest.inputs
    action = (
        np.zeros(len(forest), np.int64)
        if inputs is not None
        else forest.table["action"].rank("dense").fill_null(0).to_numpy()
    )
    turns = np.linalg.qr(rng.standard_normal((action.max() + 1, rank, rank)))[0]
    shifts = np.zeros((len(forest), rank))
    if inputs is not None:
        standardised = np.nan_to_num(Standardiser.of(inputs[forest.parent >= 0])(inputs))
        shifts = standardised @ rng.standard_normal((inputs.shape[1], rank))
        # Shrunk so that the coordinates stay white along an episode.
        turns, shifts = np.sqrt(0.5) * turns, np.sqrt(0.5 / inputs.shape[1]) * shifts
    coordinates = rng.standard_normal((len(forest), rank))
    level = np.flatnonzero(forest.parent < 0)
    while len(level := np.flatnonzero(np.isin(forest.parent, level))):
        for code in np.unique(action[level]):
            rows = level[action[level] == code]
            coordinates[rows] = coordinates[forest.parent[rows]] @ turns[code] + shifts[rows]
    return coordinates
