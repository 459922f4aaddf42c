"""A held-out split as the fits that score it see it. Without cross-fitting there is one fold."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.inference import codes
from latentcert.audit.substitution.fit import Branch, Fit, check_chart, check_fit
from latentcert.audit.substitution.parts import take
from latentcert.checks.arrays import Array, Bundle, Floats


@dataclass(frozen=True)
class Fold:
    fit: Fit
    rows: Array
    """The places in the split of the entities that this fit scores."""
    held: Bundle
    """Their evidence, and their responses on the bridge."""
    thetas: list[Floats]
    """By branch."""

    def measured(self) -> Floats:
        return self.fit.departure(self.held.arrays["responses"])

    def missed(self, branch: Branch) -> Floats:
        return self.thetas[branch.number] @ self.fit.decoder - self.measured()


@dataclass(frozen=True)
class Split:
    entities: pl.DataFrame
    folds: list[Fold]

    @property
    def branches(self) -> list[Branch]:
        return self.folds[0].fit.branches

    @property
    def groups(self) -> Array:
        return codes(self.entities["group"])

    def pooled(self, figure: Callable[..., Floats], *arguments: object) -> Floats:
        """`figure(fold, *arguments)` has a row for each of a fold's entities. They come back in the split's order."""
        places = np.concatenate([fold.rows for fold in self.folds])
        return np.concatenate([figure(fold, *arguments) for fold in self.folds])[np.argsort(places)]


def training_rows(folds: Array, count: int) -> Iterator[Array]:
    """For each fit: all but its `test` fold, and the next, which is its `dev`."""
    return (np.flatnonzero((folds - number) % count > 1) for number in range(count))


def check_fits(cell: Cell) -> list[Fit]:
    train, fitted, here = cell.bundle("loaded", "train"), cell.bundle("fitted"), cell.about("fitted")
    if not (count := cell.protocol.get("folds")):
        return [check_fit(cell, train, fitted, here)]
    if "chart/axes" in fitted.arrays:
        check_chart(cell, train, fitted.arrays, here.about("the chart of all entities"))
    every = zip(training_rows(train.tables["entities"]["fold"].to_numpy(), count), fitted.facts["folds"], strict=True)
    return [
        check_fit(cell, take(train, rows), Bundle(fitted.under(f"fold/{k}"), facts=facts), here.about(f"fold {k}"))
        for k, (rows, facts) in enumerate(every)
    ]


def stored_split(cell: Cell, fits: list[Fit], name: str, part: Bundle, answers: Bundle) -> Split:
    """`name` is `dev` or `test`, and `answers` holds what the user's own compilers gave for it."""
    count = cell.protocol.get("folds")
    entities = part.tables["entities"].select("entity", "category", "group", *["fold"] * bool(count))
    folds = []
    for number, fit in enumerate(fits):
        rows, prefix = np.arange(entities.height), ""
        if count:
            rows = np.flatnonzero(entities["fold"].to_numpy() == (number + (name == "dev")) % count)
            prefix = f"fold/{number}/"
        held = take(part, rows)
        thetas = [
            answers.arrays[f"{prefix}own/{branch.number}/{name}"].reshape(len(rows), len(fit.decoder))
            if branch.own
            else fit.compiled(branch, held)
            for branch in fit.branches
        ]
        folds.append(Fold(fit, rows, held, thetas))
    if any(branch.own for branch in fits[0].branches):
        cell.findings.on_trust("The coordinates that the user's own regressors gave: they are scored as stored.")
    return Split(entities, folds)
