"""Substitution's own caveats, and the figures behind them."""

from collections.abc import Mapping

import numpy as np
import polars as pl
from scipy.spatial.distance import cdist

from latentcert.audit.blocks import squares
from latentcert.audit.cell import Cell
from latentcert.audit.figures import Claimed, Near, Stage, agrees
from latentcert.audit.forest import spread_evenly
from latentcert.audit.substitution.accuracy import beats, check_accuracy, squared_error, squared_population
from latentcert.audit.substitution.fit import Branch
from latentcert.audit.substitution.folds import Fold, Split
from latentcert.audit.substitution.parts import bridge
from latentcert.audit.substitution.stability import stability
from latentcert.audit.verdicts import Decided
from latentcert.checks.arrays import Floats
from latentcert.checks.records import Verdict


def caveats(stage: Stage, cell: Cell, split: Split, claims: Mapping[str, Decided]) -> None:
    supported = claims["substitution"].verdict == Verdict.SUPPORTED
    if supported:
        stage.measure("stability", stability(cell, split))
    stage.measure("near_copies", _near_copies(cell, split))

    def figure(name: str) -> float:
        """As stored where that agrees, so that one within rounding of its limit falls as it did. NaN if absent."""
        mine, stored = stage.metrics.get(name, np.nan), stage.claimed.metrics.get(name, np.nan)
        return stored if agrees(stored, mine) else mine

    share = cell.bundle("loaded", "train").facts.get("repeat_share")
    if share is not None:
        cell.findings.on_trust("The fact repeat_share, which decides lost_repeats: the single repeats are not stored.")
    categories = split.entities["category"].is_not_null().any()
    due = {
        "borderline": figure("stability") < 0.5,
        "weak": any(figure(f"nmmse.test.{branch.name}") > 0.9 for branch in split.branches),
        "category_only": categories
        and not _beats_categories(stage, cell, split)
        and claims["within_category"].verdict != Verdict.SUPPORTED,
        "offset_only": supported and len(bridge(cell)) > 1 and not _passes_without_offsets(stage, cell, split),
        "near_copies": figure("near_copies") > 0.5,
        "lost_repeats": supported and share is not None and share > 0.1,
    }
    stage.caveats |= {code for code, holds in due.items() if holds}


def _trained(fold: Fold, cell: Cell) -> Floats:
    return fold.fit.departure(fold.fit.train.arrays["responses"][:, bridge(cell)])


def _category_error(fold: Fold, cell: Cell) -> Floats:
    trained, missed = _trained(fold, cell), fold.measured()
    known, held = (part.tables["entities"]["category"].cast(pl.String) for part in (fold.fit.train, fold.held))
    for name in set(known.drop_nulls()) & set(held):
        missed[held.eq_missing(name).to_numpy()] -= trained[known.eq_missing(name).to_numpy()].mean(axis=0)
    return squares(missed)


def _beats_categories(stage: Stage, cell: Cell, split: Split) -> bool:
    control = split.pooled(_category_error, cell)
    stage.measure("nmmse.category_mean", Near(control.sum() / split.pooled(squared_population).sum(), 1e-15))
    trial = Stage(claimed=Claimed.outcome("accuracy", "category_only" not in stage.claimed.caveats))
    for branch in split.branches:
        p = beats(cell, split.pooled(squared_error, branch), control, split.groups)
        trial.check("accuracy", "beats_category", p, "<=", cell.gates["alpha"])
    return trial.passes("accuracy")


def _without_offsets(fold: Fold, branch: Branch | None) -> Floats:
    """The squared error of a branch, or else of the population."""
    missed = fold.missed(branch) if branch else fold.measured()
    by_query = missed.reshape(fold.held.arrays["responses"].shape)
    return np.sum((by_query - by_query.mean(axis=1, keepdims=True)) ** 2, axis=(1, 2))


def _passes_without_offsets(stage: Stage, cell: Cell, split: Split) -> bool:
    trial = Stage(claimed=Claimed.outcome("accuracy", "offset_only" not in stage.claimed.caveats))
    population = split.pooled(_without_offsets, None)
    errors = [split.pooled(_without_offsets, branch) for branch in split.branches]
    for branch, error in zip(split.branches, errors, strict=True):
        check_accuracy(trial, cell, branch, error, population, split.groups)
    stage.measure("nmmse.without_offsets", Near(max(error.sum() for error in errors) / population.sum(), 1e-15))
    return trial.passes("accuracy")


def _near_copies(cell: Cell, split: Split) -> float | None:
    if "repeated" not in split.folds[0].held.arrays:
        return None
    found = []
    for fold in split.folds:
        again = fold.fit.departure(fold.held.arrays["repeated"])
        whole = np.flatnonzero(np.isfinite(again).all(axis=1))
        rows = whole[spread_evenly(len(whole), 500)]
        own, others = squares((again - fold.measured())[rows]), cdist(again[rows], _trained(fold, cell), "sqeuclidean")
        least, mean = others.min(axis=1), others.mean(axis=1)
        # On exact data both distances may be rounding alone.
        found.append([(least <= 1.2 * own + side * 1e-12 * mean) & (own < mean / 2) for side in (-1, 0, 1)])
    low, copies, high = np.hstack(found)
    return Near(copies.mean(), high.mean() - low.mean()) if len(copies) >= 8 else None
