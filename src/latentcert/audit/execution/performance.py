"""One part performing one list of words: its true responses, the executor's, and the oracle's errors."""

import itertools
from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.execution.responses import coordinates, execute, responses
from latentcert.audit.figures import Stage
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.tables import close, settle_table
from latentcert.checks.arrays import Floats


def mse(values: Floats) -> Floats:
    return np.mean(values**2, axis=-1)


def ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator > 0 else None


class Performance:
    def __init__(self, cell: Cell, name: str) -> None:
        """`name` is `fit`, `dev` or `test`: the list of words."""
        part, stage = ("test", "test") if name == "test" else ("dev", DEVELOPMENT)
        self.cell, self.name, self.words = cell, name, cell.protocol[f"{name}_words"]
        self.part, self.fitted = cell.bundle("loaded", part), cell.bundle("fitted")
        self.evidence, self.here = cell.bundle("scored", stage), cell.about("scored", stage)
        self.entities = self.part.tables["entities"]
        self.true = responses(self.fitted, self.part, self.words)

    def execute(self, call: str, theta: Floats) -> Floats:
        if self.fitted.facts["executor"] != "own":
            return execute(self.fitted, self.part, self.words, theta)
        stored = self.evidence.under(f"{self.name}/{call}")
        self.here.require(close(stored["theta"], theta, 1e-8), f"{self.name}/{call}/theta is not as recomputed")
        return stored["responses"].astype(np.float64)

    def commutators(self, response: Floats) -> Floats | None:
        """Each word's readout minus its reverse's, side by side."""
        lengths = [
            self.part.arrays[f"scored/{word}"].sum() * len(self.part.facts["observables"]) for word in self.words
        ]
        readouts = dict(zip(self.words, np.split(response, np.cumsum(lengths)[:-1], axis=-1), strict=True))
        found = [readouts[a] - readouts[b] for a, b in self._reversals()]
        return np.concatenate(found, axis=-1) if found else None

    def _reversals(self) -> list[tuple[str, str]]:
        return [(a, b) for a, b in itertools.combinations(self.words, 2) if a.split() == b.split()[::-1]]

    def isolates_order(self) -> bool:
        """Whether every word shares its tail with its reverse, and differs from it in order alone."""
        actions, scored = self.part.under("actions"), self.part.under("scored")
        slack = 1e-6 * max(np.abs(actions[word]).max() for word in self.words)

        def alike(a: str, b: str) -> bool:
            steps = np.flatnonzero(scored[a])
            if not np.array_equal(steps, np.flatnonzero(scored[b])):
                return False
            # Inputs after the last scored step cannot reach the readout.
            first, second = (actions[word][: steps[-1] + 1] for word in (a, b))
            same_tail = close(first[steps], second[steps], slack, 0)
            return same_tail and close(np.sort(first, axis=0), np.sort(second, axis=0), slack, 0)

        return all(alike(a, b) for a, b in self._reversals())

    def frame(self, columns: Mapping[str, Floats]) -> pl.DataFrame:
        return self.entities.select("entity", "group").with_columns(**columns)

    def settle(self, name: str, mine: pl.DataFrame, **wider: Floats) -> pl.DataFrame:
        # A rollout feeds its rounding back at every step, so its figures get more room than a sum's.
        floats = [column for column in mine if column.dtype.is_float()]
        slack = {column.name: 1e-7 * np.abs(column.to_numpy()) + 1e-12 for column in floats}
        return settle_table(name, self.evidence.tables, mine, slack | wider, self.here)


def oracle(performance: Performance, stage: Stage) -> None:
    theta = coordinates(performance.fitted, performance.part)
    predicted = performance.execute("oracle", np.vstack([theta, np.zeros(theta.shape[1])]))
    guesses = {"oracle": predicted[:-1], "centre": predicted[-1], "blind": performance.true.mean(axis=0)}
    table = performance.settle(
        f"oracle_{performance.name}", performance.frame({key: mse(x - performance.true) for key, x in guesses.items()})
    )
    error, centre, blind = (table[key].to_numpy().mean() for key in guesses)
    for key, control in (("centre", centre), ("blind", blind), ("nmse", min(centre, blind))):
        stage.measure(f"oracle.{key}.{performance.name}", ratio(error, control))
    if performance.name != "fit":
        claim, number = ("oracle_development", "1") if performance.name == "dev" else ("oracle_execution", "2")
        gate = performance.cell.gates["oracle_nmse"]
        stage.check(claim, "nmse_against_mean", ratio(error, blind), "<", gate, "ours", {"check": number})
        stage.check(claim, "nmse_against_centre", ratio(error, centre), "<", gate, "paper", {"check": number})
