"""The distances between what two modalities imply."""

import itertools

import numpy as np
import polars as pl

from latentcert.audit.blocks import squares
from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, Stage
from latentcert.audit.inference import codes, interval, means_within
from latentcert.audit.substitution.fit import Fit
from latentcert.audit.tables import settle_table
from latentcert.schema.base import Floats

_KINDS = ("same", "wrong", "population")


def agreement(cell: Cell, fit: Fit, thetas: list[Floats]) -> tuple[Stage, pl.DataFrame | None]:
    stage = Stage()
    if not len(fit.decoder):
        stage.untestable("agreement", "same_under_wrong")
        return stage, None
    entities = cell.bundle("loaded", "test_evidence").tables["entities"].select("entity", "category", "group")
    # Decoding is linear, so lengths on the bridge are lengths of a few numbers for each entity.
    metric = fit.decoder @ np.linalg.qr(fit.decoder.T)[0]
    metric = metric / np.sqrt(squares(fit.arrays["coordinates"] @ metric).mean())
    points = {(branch.modality, branch.panel): thetas[branch.number] @ metric for branch in fit.branches}
    pairs = list(itertools.combinations(sorted({branch.modality for branch in fit.branches}), 2))
    tables = []
    for a, b in pairs:
        crossings = [(points[a, panel], points[b, 1 - panel]) for panel in (0, 1)]
        columns = {
            "same": np.mean([squares(x - y) for x, y in crossings], axis=0),
            "wrong": np.mean([_to_others(*sides) for x, y in crossings for sides in ((x, y), (y, x))], axis=0),
            "population": np.mean([squares(x) for sides in crossings for x in sides], axis=0),
        }
        tables.append(entities.with_columns(a=pl.lit(a), b=pl.lit(b), **columns))
    mine = pl.concat(tables)
    size = np.nan_to_num(mine["population"].to_numpy()).max(initial=0)
    slack = {kind: 1e-11 * np.sqrt(mine[kind].to_numpy().clip(0) * size) + 1e-13 * size for kind in _KINDS}
    stored, here = cell.bundle("scored", "test_evidence").tables, cell.about("scored", "test_evidence")
    table = settle_table("distances", stored, mine, slack, here)

    _measure(stage, "distance", table, cell.seed)
    for a, b in pairs:
        rows = table.filter(a=a, b=b)
        if len(pairs) > 1:
            _measure(stage, f"distance.{a}.{b}", rows, cell.seed)
        for other in ("wrong", "population"):
            gate = Near(cell.gates["agreement_ratio"] * rows[other].to_numpy().mean(), 0)
            same = rows["same"].to_numpy().mean()
            stage.check("agreement", f"same_under_{other}", same, "<", gate, scope={"pair": f"{a}, {b}"})
    return stage, table


def _to_others(points: Floats, others: Floats) -> Floats:
    """Each point's mean squared distance to the other entities' points, without a table of all pairs."""
    count, centre = len(others), others.mean(axis=0)
    to_all = count * squares(points - centre) + squares(others - centre).sum()
    return (to_all - squares(points - others)) / (count - 1) if count > 1 else np.full(count, np.nan)


def _measure(stage: Stage, prefix: str, rows: pl.DataFrame, seed: int) -> None:
    for kind in _KINDS:
        values = rows[kind].to_numpy()
        stage.measure(f"{prefix}.{kind}", values.mean())
        for bound, value in interval(means_within(values, codes(rows["group"])), seed).items():
            stage.measure(f"{prefix}.{kind}.{bound}", value)
    same, wrong = rows["same"].to_numpy(), rows["wrong"].to_numpy()
    stage.measure(f"{prefix}.wins", float(np.mean(same < wrong)))
    stage.measure(f"{prefix}.median_ratio", float(np.median(wrong / same)))
