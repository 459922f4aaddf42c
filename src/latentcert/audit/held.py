"""A held part with its evidence, and the rehearsal of the sealed claims on `dev`."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.columns import states_in
from latentcert.audit.figures import Claimed, Stage
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.tables import Slack, settle_table
from latentcert.audit.verdicts import Decided, Rule, decide
from latentcert.checks.arrays import Array, Bundle
from latentcert.checks.records import Verdict

TEST = "test"


@dataclass(frozen=True)
class Held:
    """A part that is scored, and where its evidence is."""

    part: Forest
    known: list[Forest]
    """The parts that were open before it, `train` first."""
    evidence: Bundle
    here: Findings
    claimed: Claimed
    prefix: str = ""
    """Of the names of its tables and arrays."""

    @classmethod
    def test(cls, cell: Cell, parts: Mapping[str, Forest]) -> "Held":
        evidence = cell.bundle("scored", TEST)
        claimed = Claimed.of(evidence.facts)
        return cls(parts[TEST], [parts["train"], parts["dev"]], evidence, cell.about("scored", TEST), claimed)

    @classmethod
    def rehearsal(cls, cell: Cell, parts: Mapping[str, Forest]) -> "Held":
        evidence = cell.bundle("scored", DEVELOPMENT)
        claimed = Claimed(metrics=under("dev.", evidence.facts["metrics"]))
        return cls(parts["dev"], [parts["train"]], evidence, cell.about("scored", DEVELOPMENT), claimed, "dev/")

    def table(self, name: str) -> pl.DataFrame | None:
        return self.evidence.tables.get(self.prefix + name)

    def stored(self, name: str, column: str, rows: slice) -> Array | None:
        """What the evidence claims, for use where rounding leaves a choice."""
        table = self.table(name)
        if table is None or not {column, f"{column}_0"} & set(table.columns) or table.height < rows.stop:
            return None
        return states_in(table[rows], column)

    def settle(self, name: str, mine: pl.DataFrame, slack: Slack | Mapping[str, Slack]) -> pl.DataFrame:
        return settle_table(self.prefix + name, self.evidence.tables, mine, slack, self.here)


def under(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}


def decide_opened(rules: Mapping[str, Rule], development: Stage, held: Stage) -> dict[str, Decided]:
    checks = {claim: stage.outcomes(claim) for stage in (development, held) for claim in stage.checks}
    return decide(rules, checks, (DEVELOPMENT, TEST))


def add_rehearsal(rules: Mapping[str, Rule], development: Stage, rehearsed: Stage) -> None:
    for name, claim in decide_opened(rules, development, rehearsed).items():
        if rules[name].stage == TEST:
            rehearsed.measure(name, float(claim.verdict == Verdict.SUPPORTED))
    development.metrics |= {f"dev.{name}": value for name, value in rehearsed.metrics.items()}
