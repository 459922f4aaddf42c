"""Decoded responses against measured ones."""

import math

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, Stage
from latentcert.audit.inference import Paired, codes, draws_for, stream
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.substitution.fit import Fit
from latentcert.audit.tables import settle_table
from latentcert.schema.base import Floats
from latentcert.schema.bundle import row_blocks

_RESPONSES = "test_responses"


def _measured(cell: Cell, fit: Fit, part: str) -> Floats:
    """The responses' departure from the population's."""
    return fit.standardised(cell.bundle("loaded", part).arrays["responses"]) - fit.population


def _errors(cell: Cell, fit: Fit, part: str, stage: str, thetas: list[Floats]) -> list[pl.DataFrame]:
    """Each branch's rows of evidence."""
    measured = _measured(cell, fit, part)
    entities = cell.bundle("loaded", part).tables["entities"].select("entity", "category", "group")
    population = np.sum(measured**2, axis=1)
    # A coordinate that the bridge sees only through rounding may count toward the floor, or not.
    floor, lowest = (
        np.sum((np.linalg.lstsq(fit.decoder.T, measured.T, cut)[0].T @ fit.decoder - measured) ** 2, axis=1)
        for cut in (1e-7, 1e-15)
    )
    mine = pl.concat(
        entities.with_columns(
            modality=pl.lit(branch.modality),
            panel=pl.lit(branch.panel),
            error=np.sum((theta @ fit.decoder - measured) ** 2, axis=1),
            population=population,
            floor=floor,
        )
        for branch, theta in zip(fit.branches, thetas, strict=True)
    )
    slack = dict.fromkeys(("error", "population", "floor"), 1e-12 * (population.max(initial=0) + measured.shape[1]))
    singular = np.linalg.svd(fit.decoder, compute_uv=False)
    tilt = min(1.0, 1e-15 / singular.min(initial=1))
    slack["floor"] += 2 * np.abs(floor - lowest).max(initial=0) + tilt * floor.max(initial=0)
    table = settle_table("errors", cell.bundle("scored", stage).tables, mine, slack, cell.about("scored", stage))
    return [table.filter(modality=branch.modality, panel=branch.panel) for branch in fit.branches]


def _nmmse(rows: pl.DataFrame, column: str = "error") -> float:
    return rows[column].to_numpy().sum() / rows["population"].to_numpy().sum()


def development(cell: Cell, fit: Fit, thetas: list[Floats]) -> Stage:
    stage, errors = Stage(), _errors(cell, fit, "dev", DEVELOPMENT, thetas)
    for branch, rows in zip(fit.branches, errors, strict=True):
        stage.measure(f"nmmse.dev.{branch.name}", _nmmse(rows))
        stage.check("development", "nmmse", _nmmse(rows), "<", cell.gates["development_nmmse"], scope=branch.scope)
        if not branch.own:
            stage.measure(f"ridge.{branch.name}", branch.ridge)
    stage.measure("floor.dev", _nmmse(errors[0], "floor"))
    stage.measure("chart.rank", len(fit.decoder))
    arrays = cell.bundle("loaded", "dev").arrays
    if "repeated" in arrays:
        measured, again = _measured(cell, fit, "dev"), fit.standardised(arrays["repeated"]) - fit.population
        whole = np.isfinite(again).all(axis=1)
        stage.measure("ceiling.dev", Near(np.sum((again - measured)[whole] ** 2) / np.sum(measured[whole] ** 2), 1e-15))
    return stage


def accuracy(cell: Cell, fit: Fit, thetas: list[Floats], distances: pl.DataFrame | None) -> Stage:
    stage, errors, gates = Stage(), _errors(cell, fit, _RESPONSES, _RESPONSES, thetas), cell.gates
    measured = _measured(cell, fit, _RESPONSES)
    shuffled = _permutation_p(cell, errors[0], fit, thetas, measured)
    for branch, rows, p in zip(fit.branches, errors, shuffled, strict=True):
        stage.measure(f"nmmse.test.{branch.name}", _nmmse(rows))
        stage.check("accuracy", "nmmse", _nmmse(rows), "<", gates["test_nmmse"], scope=branch.scope)
        gain = Paired.of(rows["population"].to_numpy(), rows["error"].to_numpy(), codes(rows["group"]))
        beats = gain.p(cell.seed, gates["min_units"])
        stage.check("accuracy", "beats_population", beats, "<=", gates["alpha"], "ours", branch.scope)
        if p is not None:
            stage.check("within_category", "permutation", p, "<", gates["alpha"], "ours", branch.scope)
        if any(each.own for each in fit.branches):
            missed = fit.compiled(branch, cell.bundle("loaded", "test_evidence")) @ fit.decoder - measured
            stage.measure(f"fitted.nmmse.test.{branch.name}", Near(np.sum(missed**2) / np.sum(measured**2), 1e-15))
    if shuffled[0] is None:
        stage.untestable("within_category", "permutation", origin="ours")
    stage.measure("floor.test", _nmmse(errors[0], "floor"))
    if distances is None:
        return stage
    same = distances["same"].to_numpy().reshape(-1, len(measured)).mean(axis=0)
    error = np.mean([rows["error"].to_numpy() for rows in errors], axis=0)
    if len(same) > 1 and same.std() > 0 and error.std() > 0:
        doubt = 1e-12 * (same.max() / same.std() + error.max() / error.std())
        stage.measure("distance.error_correlation", Near(np.corrcoef(same, error)[0, 1], doubt))
    return stage


def _permutation_p(
    cell: Cell, entities: pl.DataFrame, fit: Fit, thetas: list[Floats], measured: Floats
) -> list[float | None]:
    """For each branch, how often shuffling responses within categories does as well as the truth."""
    category = entities["category"].rank("dense").fill_null(0).to_numpy().astype(np.int64)
    sizes = np.bincount(category)
    groups = entities["group"].filter(sizes[category] > 1).n_unique()
    # Twenty factorial is past any 1 / alpha that matters, and keeps the product small.
    possible = math.prod(math.factorial(min(int(size), 20)) for size in np.sort(sizes)[-64:])
    if not category.any() or groups < cell.gates["min_units"] or possible * cell.gates["alpha"] <= 1:
        return [None] * len(thetas)
    order = np.argsort(category, kind="stable")
    category = np.unique(category[order], return_inverse=True)[1]
    # Only the cross term of the squared error depends on the pairing.
    targets, points = measured[order] @ fit.decoder.T, np.stack(thetas)[:, order]
    count, random = len(order), stream(cell.seed, "matching")
    changes = []
    for rows in row_blocks(draws_for(count), count * max(targets.shape[1], 1)):
        shuffles = np.argsort(category + random.random((rows.stop - rows.start, count)), axis=1)
        changes.append(np.tensordot(points, targets - targets[shuffles], axes=([1, 2], [1, 2])))
    found: list[float | None] = []
    for change, own in zip(np.concatenate(changes, axis=1), points, strict=True):
        size = np.linalg.norm(own) * np.linalg.norm(targets)
        low, p, high = ((np.sum(change <= cut * size) + 1) / (len(change) + 1) for cut in (1e-15, 1e-12, 1e-9))
        found.append(Near(p, high - low))
    return found
