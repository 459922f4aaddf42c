"""The metric `skill`, by which models are ranked, and how far each unit moves it."""

import numpy as np
import polars as pl
from scipy.special import stdtrit

from latentcert.audit.figures import Near, Stage
from latentcert.audit.models import influences, standard_error
from latentcert.audit.state.evidence import Evidence
from latentcert.audit.state.ratios import ROUNDING
from latentcert.checks.arrays import Floats

_STILL, _CAP = 1e-4, 4


def skill(stage: Stage, evidence: Evidence, starts: pl.DataFrame, models: int, sampling: Floats | None = None) -> None:
    """Records `skill` with its interval and its influences, where it has a value.

    `starts` is the table so named, and `sampling` the variance of each prediction that is a mean of samples.
    """
    space, valid, y, p = evidence.space, evidence.valid, evidence.truth, evidence.predicted
    change, counted = y[:, 1:] - y[:, :1], [not each.is_clock for each in space.judged]
    size, plain, shifted = (
        space.summed(each**2)[valid][:, counted] for each in (change, p - y[:, 1:], p - evidence.read[:, :1] - change)
    )
    if len(np.unique(evidence.units)) < 2 or not size.any():
        return
    cap, still = size.max(axis=0), size.sum(axis=0) <= _STILL * size.sum(axis=0).max()
    size[:, still], cap[still] = size[:, ~still].mean(axis=1, keepdims=True), cap[~still].mean()
    plain, shifted = np.minimum([plain, shifted], _CAP * cap)
    miss = np.where(plain.sum(axis=0) <= shifted.sum(axis=0), plain, shifted)
    if sampling is not None:
        miss -= np.minimum(space.summed(sampling)[valid][:, counted], cap)
    ratios = miss.sum(axis=0) / size.sum(axis=0)
    moves = -np.mean((miss - ratios * size) / size.sum(axis=0), axis=1)
    stage.ranking = influences(starts[np.nonzero(valid)[0]], moves)
    value, by_unit = 1 - ratios.mean(), stage.ranking["influence"].to_numpy()
    margin = stdtrit(len(by_unit) - 1, 1 - 0.025 / models) * standard_error(by_unit)
    stage.measure("skill", Near(value, ROUNDING))
    stage.measure_interval("skill", (Near(value - margin, ROUNDING), Near(value + margin, ROUNDING)))
