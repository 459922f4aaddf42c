"""The trees that a calibration trial draws on: a run's `train` and `dev` at one site, split afresh."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from latentcert.dynamics.forest import Forest, subforest, take
from latentcert.method.contract import SPLITS
from latentcert.numerics.seeds import stream
from latentcert.schema.base import Array, Floats
from latentcert.schema.errors import InputError

_MOST_ROWS = 50_000
_FRESH_SPLITS = np.array(["train", "train", "train", "dev", "test"])


@dataclass(frozen=True)
class Pool:
    table: pl.DataFrame
    values: Floats
    split: Array
    """The fresh part that each row falls in."""

    @classmethod
    def of(cls, train: Forest, dev: Forest, site: str, seed: int, trial: int) -> Self:
        offset = pl.when(pl.col("parent") >= 0).then(pl.col("parent") + len(train)).otherwise(-1)
        table = pl.concat([train.table, dev.table.with_columns(parent=offset)])
        group = table["group"].rank("dense").to_numpy() - 1
        place = stream(seed, "calibration-split", trial).permutation(group.max() + 1)[group]
        rows = np.flatnonzero((np.cumsum(np.bincount(place))[place] <= _MOST_ROWS) | (place < len(_FRESH_SPLITS)))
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
