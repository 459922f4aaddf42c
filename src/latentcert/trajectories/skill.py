"""Forecast skill: one figure, in the state's terms, on which models with different latents can be ranked."""

import numpy as np
import polars as pl

from latentcert.checks.arrays import Floats
from latentcert.checks.findings import Findings
from latentcert.checks.ranking import RANKING, add_influences, margin
from latentcert.trajectories.evidence import Evidence
from latentcert.trajectories.settings import StateGates
from latentcert.trajectories.space import per_variable

SKILL = "skill"
SAMPLING = "sampling"
"""The array of evidence with the variance that a random model's few samples leave in its predictions."""

_STILL, _LARGEST_MISS = 1e-4, 4.0


def add_skill(found: Findings, evidence: Evidence, gates: StateGates) -> None:
    """Add `skill`, its interval and its influences to findings whose table `starts` has the evidence's starts.

    It is 1 − mean over the variables of Σ miss² ÷ Σ change², so 1 for exact predictions and 0 for staying put.
    """
    miss, size = _misses_and_sizes(evidence, found.arrays.get(SAMPLING))
    if not size.any():
        return
    ratios, starts = miss.sum(axis=0) / size.sum(axis=0), found.tables["starts"]
    units = starts.select(pl.concat_str(pl.col("^(part)$"), "unit", separator="/")).to_series()
    add_influences(found, units, -((miss - ratios * size) / size.sum(axis=0)).mean(axis=1))
    if RANKING in found.tables:
        influences, value = found.tables[RANKING]["influence"].to_numpy(), 1 - float(ratios.mean())
        reach = float(margin(np.square(influences).sum(), len(influences), gates.tail))
        found.metrics |= {SKILL: value, f"{SKILL}.low": value - reach, f"{SKILL}.high": value + reach}


def _misses_and_sizes(evidence: Evidence, sampling: Floats | None) -> tuple[Floats, Floats]:
    """The squared miss and the squared change of each start, over its steps: (starts, variables that are no clock)."""

    def squares(values: Floats) -> Floats:
        """Each variable's square at each step that an episode lasts to."""
        return (
            per_variable(np.square(values), evidence.space.owner)[..., ~evidence.is_clock] * evidence.valid[..., None]
        )

    truth = evidence.truth
    size = squares(truth[:, 1:] - truth[:, :1])
    caps, size = size.max(axis=(0, 1)), size.sum(axis=1)
    still = size.sum(axis=0) <= _STILL * size.sum(axis=0).max(initial=0)
    if not still.all():
        caps[still], size[:, still] = caps[~still].mean(), size[:, ~still].mean(axis=1, keepdims=True)
    error, misread = evidence.predicted - truth[:, 1:], evidence.read[:, :1] - truth[:, :1]
    # One model carries a misread start along, and another corrects it. Neither is wrong about the change.
    corrected, carried = (np.minimum(squares(e), _LARGEST_MISS * caps).sum(axis=1) for e in (error, error - misread))
    miss = np.where(corrected.sum(axis=0) <= carried.sum(axis=0), corrected, carried)
    # That we drew few samples is no fault of the model's mean.
    return miss - (0 if sampling is None else np.minimum(squares(np.sqrt(sampling)), caps).sum(axis=1)), size
