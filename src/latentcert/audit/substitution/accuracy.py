"""Decoded responses against measured ones."""

import numpy as np
import polars as pl

from latentcert.audit.blocks import squares
from latentcert.audit.cell import Cell
from latentcert.audit.figures import Interval, Near, Stage
from latentcert.audit.inference import Paired
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.ratios import ratio
from latentcert.audit.substitution.fit import Branch
from latentcert.audit.substitution.folds import Fold, Split
from latentcert.audit.substitution.parts import RESPONSES
from latentcert.audit.tables import settle_table
from latentcert.checks.arrays import Array, Floats


def squared_error(fold: Fold, branch: Branch) -> Floats:
    return squares(fold.missed(branch))


def squared_population(fold: Fold) -> Floats:
    return squares(fold.measured())


def _floor(fold: Fold) -> Floats:
    """Beside how far rounding could move it."""
    decoder, measured = fold.fit.decoder, fold.measured()
    # A coordinate that the bridge sees only through rounding may count toward the floor, or not.
    floor, lowest = (
        squares(np.linalg.lstsq(decoder.T, measured.T, cut)[0].T @ decoder - measured) for cut in (1e-7, 1e-15)
    )
    tilt = min(1.0, 1e-15 / np.linalg.svd(decoder, compute_uv=False).min(initial=1))
    slack = 2 * np.abs(floor - lowest).max(initial=0) + tilt * floor.max(initial=0)
    return np.column_stack([floor, np.full(len(floor), slack)])


def _errors(cell: Cell, split: Split, stage: str) -> list[pl.DataFrame]:
    """Each branch's rows of evidence."""
    population, (floor, doubt) = split.pooled(squared_population), split.pooled(_floor).T
    mine = pl.concat(
        split.entities.with_columns(
            modality=pl.lit(branch.modality),
            panel=pl.lit(branch.panel),
            error=split.pooled(squared_error, branch),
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
    return rows[column].to_numpy().sum() / rows["population"].to_numpy().sum()


def development(stage: Stage, cell: Cell, split: Split) -> None:
    errors = _errors(cell, split, DEVELOPMENT)
    for branch, rows in zip(split.branches, errors, strict=True):
        stage.measure(f"nmmse.dev.{branch.name}", _nmmse(rows))
        stage.check("development", "nmmse", _nmmse(rows), "<", cell.gates["development_nmmse"], scope=branch.scope)
        if not branch.own and len(split.folds) == 1:
            stage.measure(f"ridge.{branch.name}", cell.bundle("fitted").facts["compilers"][branch.number]["ridge"])
    stage.measure("floor.dev", _nmmse(errors[0], "floor"))
    stage.measure("chart.rank", min(len(fold.fit.decoder) for fold in split.folds))
    if "repeated" in split.folds[0].held.arrays:
        missed = split.pooled(lambda fold: squares(fold.fit.departure(fold.held.arrays["repeated"]) - fold.measured()))
        whole = np.isfinite(missed)
        stage.measure("ceiling.dev", Near(missed[whole].sum() / split.pooled(squared_population)[whole].sum(), 1e-15))


def beats(cell: Cell, error: Floats, control: Floats, groups: Array) -> float | None:
    return Paired.of(control, error, groups).p(cell.gates["min_units"])


def check_accuracy(
    stage: Stage,
    cell: Cell,
    branch: Branch,
    error: Floats,
    population: Floats,
    groups: Array,
    interval: Interval | None = None,
) -> None:
    nmmse, p = error.sum() / population.sum(), beats(cell, error, population, groups)
    stage.check("accuracy", "nmmse", nmmse, "<", cell.gates["test_nmmse"], scope=branch.scope, interval=interval)
    stage.check("accuracy", "beats_population", p, "<=", cell.gates["alpha"], "ours", branch.scope)


def accuracy(stage: Stage, cell: Cell, split: Split, distances: pl.DataFrame | None) -> None:
    errors = _errors(cell, split, RESPONSES)
    for branch, rows in zip(split.branches, errors, strict=True):
        error, population = rows["error"].to_numpy(), rows["population"].to_numpy()
        bounds = ratio(error, population, split.groups).interval()
        stage.measure(f"nmmse.test.{branch.name}", _nmmse(rows))
        stage.measure_interval(f"nmmse.test.{branch.name}", bounds)
        check_accuracy(stage, cell, branch, error, population, split.groups, bounds)
        if any(each.own for each in split.branches):
            fitted = split.pooled(_kernel_error, branch).sum() / population.sum()
            stage.measure(f"fitted.nmmse.test.{branch.name}", Near(fitted, 1e-15))
    stage.measure("floor.test", _nmmse(errors[0], "floor"))
    if distances is None:
        return
    same = distances["same"].to_numpy().reshape(-1, split.entities.height).mean(axis=0)
    error = np.mean([rows["error"].to_numpy() for rows in errors], axis=0)
    if len(same) > 1 and same.std() > 0 and error.std() > 0:
        doubt = 1e-12 * (same.max() / same.std() + error.max() / error.std())
        stage.measure("distance.error_correlation", Near(np.corrcoef(same, error)[0, 1], doubt))


def _kernel_error(fold: Fold, branch: Branch) -> Floats:
    return squares(fold.fit.compiled(branch, fold.held) @ fold.fit.decoder - fold.measured())
