"""`Findings`: the checks, metrics and evidence that one stage of a study yields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import polars as pl
from pydantic import TypeAdapter

from latentcert.checks.arrays import Array, Bundle, prefixed
from latentcert.checks.exhibits import Exhibit, Table
from latentcert.checks.records import Check, Claim, Verdict
from latentcert.checks.verdicts import DEVELOPMENT, Rule, decide

EXHIBITS = TypeAdapter(list[Exhibit])
_CHECKS = TypeAdapter(dict[str, list[Check]])
_CAUTION = "The fits were chosen on dev, so these figures flatter them a little. They are no verdict."


@dataclass
class Findings:
    """Everything that scoring one stage of one cell yields, before any verdict is decided."""

    checks: dict[str, list[Check]] = field(default_factory=dict)
    """The checks of each claim, by the claim's name."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    """The per-row evidence."""
    arrays: dict[str, Array] = field(default_factory=dict)
    """Outputs of a live model, which an audit cannot make again."""
    exhibits: list[Exhibit] = field(default_factory=list)
    """Figures and tables for the report. Each replaces an earlier stage's exhibit of the same name."""
    remarks: dict[str, str] = field(default_factory=dict)
    """A sentence to add to a claim's reason, by the claim's name."""
    notes: list[str] = field(default_factory=list)
    """Sentences about the study as a whole."""
    caveats: dict[str, str] = field(default_factory=dict)
    """Warnings of what a reader of the headline alone would wrongly conclude, by code."""

    def values_of(self, claim: str, name: str) -> dict[str, float]:
        """The values of a claim's checks of one name, by scope."""
        named = (made for made in self.checks[claim] if made.name == name)
        return {", ".join(made.scope.values()) or "all": made.value for made in named if made.value is not None}

    def to_bundle(self) -> Bundle:
        """Pack the findings as arrays, tables and JSON facts, for storing. Unmeasured metrics are dropped."""
        facts = {
            "checks": _CHECKS.dump_python(self.checks, mode="json"),
            "metrics": measured(self.metrics),
            "exhibits": EXHIBITS.dump_python(self.exhibits, mode="json"),
            "remarks": self.remarks,
            "notes": self.notes,
            "caveats": self.caveats,
        }
        return Bundle(self.arrays, self.tables, facts)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        """Rebuild the findings that `to_bundle` packed."""
        facts = bundle.facts
        return cls(
            checks=_CHECKS.validate_python(facts["checks"]),
            metrics=facts["metrics"],
            tables=bundle.tables,
            arrays=bundle.arrays,
            exhibits=EXHIBITS.validate_python(facts["exhibits"]),
            remarks=facts["remarks"],
            notes=facts["notes"],
            caveats=facts["caveats"],
        )


def measured(metrics: Mapping[str, float | None]) -> dict[str, float]:
    """The metrics that have a finite value, as plain floats."""
    return {name: float(value) for name, value in metrics.items() if value is not None and math.isfinite(value)}


def decide_all(rules: Sequence[Rule], development: Findings, held: Findings) -> dict[str, Claim]:
    """Decide every claim of a certificate with one sealed part, from its development and held-out findings."""
    return decide(rules, development.checks | held.checks, {rule.stage for rule in rules}, held.remarks)


def with_rehearsal(development: Findings, rehearsed: Findings | None, rules: Sequence[Rule]) -> Findings:
    """Add to the development findings a rehearsal of the sealed claims on `dev`, if one was made.

    The rehearsal gives a table, a note, and metrics and evidence under `dev` names. It adds no check, so it changes no
    verdict.
    """
    if rehearsed is None:
        return development
    claims = decide_all(rules, development, rehearsed)
    sealed = {rule.name: claims[rule.name] for rule in rules if rule.stage != DEVELOPMENT}
    metrics = rehearsed.metrics | {name: float(claim.verdict == Verdict.SUPPORTED) for name, claim in sealed.items()}
    table = Table(
        name="rehearsal",
        title="The claims, rehearsed on dev",
        caption=f'{_CAUTION} Where a reason says "test", read "dev".',
        columns=["claim", "on dev", "reason"],
        rows=[[name, str(claim.verdict), claim.reason] for name, claim in sealed.items()],
    )
    shown = [
        exhibit.model_copy(update={"name": f"dev-{exhibit.name}", "title": f"On dev: {exhibit.title}"})
        for exhibit in rehearsed.exhibits
    ]
    headline = claims[rules[-1].name]
    return Findings(
        checks=development.checks,
        metrics=development.metrics | {f"dev.{name}": value for name, value in metrics.items()},
        tables=development.tables | {f"dev/{name}": rows for name, rows in rehearsed.tables.items()},
        arrays=development.arrays | prefixed("dev", rehearsed.arrays),
        exhibits=[table, *development.exhibits, *shown],
        remarks=development.remarks,
        caveats=development.caveats,
        notes=[
            f"Rehearsed on dev, {rules[-1].name} would be {headline.verdict}. {headline.reason} {_CAUTION}",
            *development.notes,
        ],
    )
