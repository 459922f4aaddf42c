"""The distances between what two modalities imply."""

import itertools

import numpy as np
import polars as pl

from latentcert.audit.blocks import squares
from latentcert.audit.cell import Cell
from latentcert.audit.figures import Interval, Near, Stage
from latentcert.audit.inference import codes, mean_interval, means_within
from latentcert.audit.ratios import ratio
from latentcert.audit.substitution.folds import Fold, Split
from latentcert.audit.substitution.parts import EVIDENCE
from latentcert.audit.tables import settle_table
from latentcert.checks.arrays import Floats

_KINDS = ("same", "wrong", "population")


def pairs_of(split: Split) -> list[tuple[str, str]]:
    return list(itertools.combinations(sorted({branch.modality for branch in split.branches}), 2))


def distances(split: Split) -> pl.DataFrame | None:
    """None where some fit's normaliser is 0."""
    if not all((fold.fit.arrays["coordinates"] @ fold.fit.decoder).any() for fold in split.folds):
        return None
    return pl.concat(
        split.entities.with_columns(
            a=pl.lit(a), b=pl.lit(b), **dict(zip(_KINDS, split.pooled(_between, a, b).T, strict=True))
        )
        for a, b in pairs_of(split)
    )


def _between(fold: Fold, a: str, b: str) -> Floats:
    # Decoding is linear, so lengths on the bridge are lengths of a few numbers for each entity.
    fit = fold.fit
    metric = fit.decoder @ np.linalg.qr(fit.decoder.T)[0]
    metric = metric / np.sqrt(squares(fit.arrays["coordinates"] @ metric).mean())
    points = {(branch.modality, branch.panel): fold.thetas[branch.number] @ metric for branch in fit.branches}
    crossings = [(points[a, panel], points[b, 1 - panel]) for panel in (0, 1)]
    same = [squares(x - y) for x, y in crossings]
    wrong = [_to_others(*sides) for x, y in crossings for sides in ((x, y), (y, x))]
    population = [squares(x) for sides in crossings for x in sides]
    return np.column_stack([np.mean(terms, axis=0) for terms in (same, wrong, population)])


def _to_others(points: Floats, others: Floats) -> Floats:
    """Each point's mean squared distance to the other entities' points, without a table of all pairs."""
    count, centre = len(others), others.mean(axis=0)
    to_all = count * squares(points - centre) + squares(others - centre).sum()
    return (to_all - squares(points - others)) / (count - 1) if count > 1 else np.full(count, np.nan)


def agreement(stage: Stage, cell: Cell, split: Split) -> pl.DataFrame | None:
    table = distances(split)
    if table is not None:
        size = np.nan_to_num(table["population"].to_numpy()).max(initial=0)
        slack = {kind: 1e-11 * np.sqrt(table[kind].to_numpy().clip(0) * size) + 1e-13 * size for kind in _KINDS}
        stored, here = cell.bundle("scored", EVIDENCE).tables, cell.about("scored", EVIDENCE)
        table = settle_table("distances", stored, table, slack, here)
        _measure(stage, "distance", table)
        if len(pairs := pairs_of(split)) > 1:
            for a, b in pairs:
                _measure(stage, f"distance.{a}.{b}", table.filter(a=a, b=b))
    check_agreement(stage, cell, table, intervals=True)
    return table


def check_agreement(stage: Stage, cell: Cell, table: pl.DataFrame | None, intervals: bool) -> None:
    if table is None:
        stage.untestable("agreement", "same_under_wrong")
        return
    for rows in table.partition_by("a", "b"):
        scope, same = {"pair": f"{rows['a'][0]}, {rows['b'][0]}"}, rows["same"].to_numpy().mean()
        for other in ("wrong", "population"):
            gate = Near(cell.gates["agreement_ratio"] * rows[other].to_numpy().mean(), 0)
            bounds = _interval(rows, other) if intervals else None
            stage.check("agreement", f"same_under_{other}", same, "<", gate, scope=scope, interval=bounds)


def _interval(rows: pl.DataFrame, other: str) -> Interval | None:
    control = rows[other].to_numpy()
    if not (bounds := ratio(rows["same"].to_numpy(), control, codes(rows["group"])).interval()):
        return None
    low, high = (bound.through(lambda share: share * control.mean()) for bound in bounds)
    return low, high


def _measure(stage: Stage, prefix: str, rows: pl.DataFrame) -> None:
    for kind in _KINDS:
        values = rows[kind].to_numpy()
        stage.measure(f"{prefix}.{kind}", values.mean())
        stage.measure_interval(f"{prefix}.{kind}", mean_interval(means_within(values, codes(rows["group"]))))
    same, wrong = rows["same"].to_numpy(), rows["wrong"].to_numpy()
    stage.measure(f"{prefix}.wins", float(np.mean(same < wrong)))
    stage.measure(f"{prefix}.median_ratio", float(np.median(wrong / same)))
