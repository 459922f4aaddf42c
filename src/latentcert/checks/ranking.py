"""Ranking models on shared units: paired differences, and the set that cannot be told from the best."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import scipy

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.findings import Findings
from latentcert.checks.resampling import TAIL

RANKING = "ranking"
"""The table of evidence that holds each unit's `influence`: how far it moves the model's figure."""

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Contest:
    """How each of some models stands against the others. Each array has an entry for each model."""

    behind: Floats
    """Its figure less the highest."""
    margin: Floats
    """The half-width of that difference's interval."""
    tied: Array
    """Whether no other model is shown to be better."""


def add_influences(found: Findings, units: Array | pl.Series, influences: Floats) -> None:
    """Add the table `ranking` to a stage's findings, from each row's unit and influence, if there are two units."""
    rows = pl.DataFrame({"unit": pl.Series(units).cast(pl.String), "influence": influences})
    names, place = np.unique(rows["unit"].to_numpy().astype(str), return_inverse=True)
    if len(names) > 1:
        found.tables[RANKING] = pl.DataFrame({"unit": names, "influence": np.bincount(place, influences)})


def margin(squares: Floats, units: int, tail: float) -> Floats:
    """The half-width of Student's interval of a figure, from the sum of its units' squared influences."""
    return -scipy.special.stdtrit(units - 1, tail) * np.sqrt(squares * units / (units - 1))


def contest(values: Floats, tables: Sequence[pl.DataFrame]) -> Contest:
    """Set models against each other, given their figures, of which higher is better, and their tables `ranking`.

    A model stays tied unless another leads it by more than their paired margin. The margin allows for all its rivals,
    so the truly best model is seldom dropped (Gupta's subset selection, with Bonferroni's bound).
    """
    units = np.unique(np.concatenate([table["unit"].to_numpy() for table in tables]))
    influences = np.zeros((len(tables), len(units)))
    for row, table in zip(influences, tables, strict=True):
        row[np.searchsorted(units, table["unit"].to_numpy())] = table["influence"].to_numpy()
    squares = scipy.spatial.distance.cdist(influences, influences, "sqeuclidean")
    margins, best = margin(squares, len(units), TAIL / max(len(tables) - 1, 1)), np.argmax(values)
    beaten = values - values[:, None] > margins + _ROUNDING
    return Contest(values - values[best], margins[best], np.count_nonzero(beaten, axis=1) == 0)
