"""What scoring one stage of one cell yields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import polars as pl
from pydantic import TypeAdapter

from latentcert.claims.checks import finite
from latentcert.schema.base import Array
from latentcert.schema.bundle import Bundle
from latentcert.schema.claim import Check
from latentcert.schema.exhibits import Exhibit

EXHIBITS = TypeAdapter(list[Exhibit])
_CHECKS = TypeAdapter(dict[str, list[Check]])


def measured(metrics: Mapping[str, float | None]) -> dict[str, float]:
    """The finite figures. What was not measured is absent."""
    return {name: number for name, value in metrics.items() if (number := finite(value)) is not None}


@dataclass
class Findings:
    checks: dict[str, list[Check]] = field(default_factory=dict)
    """By claim."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    """The per-row evidence."""
    arrays: dict[str, Array] = field(default_factory=dict)
    """Outputs of a live model, which an audit cannot make again."""
    exhibits: list[Exhibit] = field(default_factory=list)
    """One replaces an earlier stage's of the same name."""
    remarks: dict[str, str] = field(default_factory=dict)
    """By claim: a sentence to add to its reason."""
    notes: list[str] = field(default_factory=list)
    caveats: dict[str, str] = field(default_factory=dict)
    """By code: what a reader of the headline alone would wrongly conclude."""

    def values_of(self, claim: str, name: str) -> dict[str, float]:
        """The values of a claim's checks of one name, by scope."""
        named = (made for made in self.checks[claim] if made.name == name)
        return {", ".join(made.scope.values()) or "all": made.value for made in named if made.value is not None}

    def to_bundle(self) -> Bundle:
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
        facts = bundle.facts
        return cls(
            checks=_CHECKS.validate_python(facts["checks"]),
            metrics=facts["metrics"],
            tables=bundle.tables,
            arrays=bundle.arrays,
            exhibits=EXHIBITS.validate_python(facts["exhibits"]),
            remarks=facts["remarks"],
            notes=facts["notes"],
            caveats=facts.get("caveats", {}),
        )
