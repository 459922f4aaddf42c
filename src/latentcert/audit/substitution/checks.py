"""The paper's claims of substitution, with the tables of errors and distances that they rest on.

Each claim has a function of its name, which adds its checks with `stage.check` and its metrics with `stage.measure`.
"""

import itertools
from dataclasses import replace

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Interval, Near, Stage
from latentcert.audit.findings import settle_table
from latentcert.audit.inference import codes, mean_interval, means_within, ratio
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.ridge import squares
from latentcert.audit.substitution.fit import EVIDENCE, RESPONSES, Fold, Split
from latentcert.checks.arrays import Floats

_KINDS = ("same", "wrong", "population")
_FEWEST_TO_FAIL = 30
"""With fewer training groups, a failure may be the fit's and not the sensors'."""


def development(stage: Stage, cell: Cell, split: Split) -> None:
    """Adds the checks and metrics of `development`: each branch's NMMSE on dev is under its gate."""
    errors = _errors(cell, split, DEVELOPMENT)
    for branch, rows in zip(split.branches, errors, strict=True):
        stage.measure(f"nmmse.dev.{branch.name}", _nmmse(rows))
        stage.check("development", "nmmse", _nmmse(rows), "<", cell.gates["development_nmmse"], scope=branch.scope)
        if not branch.own and len(split.folds) == 1:
            stage.measure(f"ridge.{branch.name}", split.folds[0].fit.compilers[branch.number]["ridge"])
    stage.measure("floor.dev", _nmmse(errors[0], "floor"))
    stage.measure("chart.rank", min(len(fold.fit.decoder) for fold in split.folds))
    if "repeated" in split.folds[0].held.arrays:
        missed, population = split.pooled(_repeat_errors).sum(axis=0)
        stage.measure("ceiling.dev", Near(missed / population, 1e-15))


def agreement(stage: Stage, cell: Cell, split: Split) -> pl.DataFrame | None:
    """Adds the checks and metrics of `agreement`, and returns the table of distances that they rest on."""
    if not all((fold.fit.arrays["coordinates"] @ fold.fit.decoder).any() for fold in split.folds):
        stage.untestable("agreement", "same_under_wrong")
        return None
    table, pairs = _distances(cell, split), pairs_of(split)
    _measure(stage, "distance", table)
    for a, b in pairs:
        rows = table.filter(a=a, b=b)
        if len(pairs) > 1:
            _measure(stage, f"distance.{a}.{b}", rows)
        scope, same = {"pair": f"{a}, {b}"}, rows["same"].to_numpy().mean()
        for other in ("wrong", "population"):
            gate, bounds = (
                Near(cell.gates["agreement_ratio"] * rows[other].to_numpy().mean(), 0),
                _interval(rows, other),
            )
            stage.check("agreement", f"same_under_{other}", same, "<", gate, scope=scope, interval=bounds)
    _excuse_if_small(stage, "agreement", cell, split)
    return table


def accuracy(stage: Stage, cell: Cell, split: Split, distances: pl.DataFrame | None) -> None:
    """Adds the checks and metrics of `accuracy`: each branch's NMMSE on the test responses is under its gate."""
    errors, gate = _errors(cell, split, RESPONSES), cell.gates["test_nmmse"]
    for branch, rows in zip(split.branches, errors, strict=True):
        population = rows["population"].to_numpy()
        bounds = ratio(rows["error"].to_numpy(), population, split.groups).interval()
        stage.check("accuracy", "nmmse", _nmmse(rows), "<", gate, scope=branch.scope, interval=bounds)
        stage.measure(f"nmmse.test.{branch.name}", _nmmse(rows))
        stage.measure_interval(f"nmmse.test.{branch.name}", bounds)
        if any(each.own for each in split.branches):
            fitted = sum(fold.error(fold.ridged[branch.number]).sum() for fold in split.folds)
            stage.measure(f"fitted.nmmse.test.{branch.name}", Near(fitted / population.sum(), 1e-15))
    _excuse_if_small(stage, "accuracy", cell, split)
    stage.measure("floor.test", _nmmse(errors[0], "floor"))
    stage.measure("lost.test", split.pooled(lambda fold: np.isnan(fold.measured)).mean())
    if distances is None:
        return
    same = distances["same"].to_numpy().reshape(-1, split.entities.height).mean(axis=0)
    error = np.mean([rows["error"].to_numpy() for rows in errors], axis=0)
    if len(same) > 1 and same.std() > 0 and error.std() > 0:
        doubt = 1e-12 * (same.max() / same.std() + error.max() / error.std())
        stage.measure("distance.error_correlation", Near(np.corrcoef(same, error)[0, 1], doubt))


def _excuse_if_small(stage: Stage, claim: str, cell: Cell, split: Split) -> None:
    """Leaves a claim's failures undecided where too few groups were trained on, or tested."""
    trained = min(fold.fit.train.tables["entities"]["group"].n_unique() for fold in split.folds)
    small = trained < _FEWEST_TO_FAIL or split.entities["group"].n_unique() < cell.gates["min_units"]
    stage.checks[claim] = [replace(check, excused=small) for check in stage.checks[claim]]


def _repeat_errors(fold: Fold) -> Floats:
    """Each entity's squared error of its other repeat, and of the population, over the values lost in neither."""
    missed = fold.fit.departure(fold.held.arrays["repeated"]) - fold.measured
    return np.column_stack([squares(np.where(np.isnan(missed), 0, each)) for each in (missed, fold.measured)])


def _floor(fold: Fold) -> Floats:
    """Each entity's squared error at its best possible coordinate, beside how far rounding could move it."""
    decoder, measured = fold.fit.decoder, np.nan_to_num(fold.measured)
    # A coordinate that the bridge sees only through rounding may count toward the floor, or not.
    floor, lowest = (fold.error(np.linalg.lstsq(decoder.T, measured.T, cut)[0].T) for cut in (1e-7, 1e-15))
    tilt = min(1.0, 1e-15 / np.linalg.svd(decoder, compute_uv=False).min(initial=1))
    slack = 2 * np.abs(floor - lowest).max(initial=0) + tilt * floor.max(initial=0)
    return np.column_stack([floor, np.full(len(floor), slack)])


def _errors(cell: Cell, split: Split, stage: str) -> list[pl.DataFrame]:
    """Recomputes a stage's table `errors`, and returns each branch's rows."""
    population = split.pooled(lambda fold: np.nansum(fold.measured**2, axis=1))
    floor, doubt = split.pooled(_floor).T
    mine = pl.concat(
        split.entities.with_columns(
            modality=pl.lit(branch.modality),
            panel=pl.lit(branch.panel),
            error=split.pooled(lambda fold, number: fold.error(fold.thetas[number]), branch.number),
            population=population,
            floor=floor,
        )
        for branch in split.branches
    )
    width = len(split.folds[0].fit.population)
    slack = dict.fromkeys(("error", "population", "floor"), 1e-12 * (population.max(initial=0) + width))
    slack["floor"] += doubt.max(initial=0)
    table = settle_table("errors", cell.bundle("scored", stage).tables, mine, slack, cell.about("scored", stage))
    return [table.filter(modality=branch.modality, panel=branch.panel) for branch in split.branches]


def _nmmse(rows: pl.DataFrame, column: str = "error") -> float:
    """The sum of a column of squared errors, over that of the population's."""
    return rows[column].to_numpy().sum() / rows["population"].to_numpy().sum()


def pairs_of(split: Split) -> list[tuple[str, str]]:
    """The sorted pairs of different modalities."""
    return list(itertools.combinations(sorted({branch.modality for branch in split.branches}), 2))


def _distances(cell: Cell, split: Split) -> pl.DataFrame:
    """Recomputes the table `distances`."""
    mine = pl.concat(
        split.entities.with_columns(
            a=pl.lit(a), b=pl.lit(b), **dict(zip(_KINDS, split.pooled(_between, a, b).T, strict=True))
        )
        for a, b in pairs_of(split)
    )
    size = np.nan_to_num(mine["population"].to_numpy()).max(initial=0)
    slack = {kind: 1e-11 * np.sqrt(mine[kind].to_numpy().clip(0) * size) + 1e-13 * size for kind in _KINDS}
    return settle_table(
        "distances", cell.bundle("scored", EVIDENCE).tables, mine, slack, cell.about("scored", EVIDENCE)
    )


def _between(fold: Fold, a: str, b: str) -> Floats:
    """Each entity's same, wrong and population distance between two modalities' decoded responses."""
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


def _interval(rows: pl.DataFrame, other: str) -> Interval | None:
    """The bootstrap interval of the same distance: that of Σ same / Σ control, times the control's mean."""
    control = rows[other].to_numpy()
    if not (bounds := ratio(rows["same"].to_numpy(), control, codes(rows["group"])).interval()):
        return None
    low, high = (bound.through(lambda share: share * control.mean()) for bound in bounds)
    return low, high


def _measure(stage: Stage, prefix: str, rows: pl.DataFrame) -> None:
    """Records the mean distances with their intervals, and how the same distance compares with the wrong one."""
    for kind in _KINDS:
        values = rows[kind].to_numpy()
        stage.measure(f"{prefix}.{kind}", values.mean())
        stage.measure_interval(f"{prefix}.{kind}", mean_interval(means_within(values, codes(rows["group"]))))
    same, wrong = rows["same"].to_numpy(), rows["wrong"].to_numpy()
    stage.measure(f"{prefix}.wins", float(np.mean(same < wrong)))
    stage.measure(f"{prefix}.median_ratio", float(np.median(wrong / same)))
