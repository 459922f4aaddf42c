"""From each model's claims and evidence to their ranking, and the sentence that opens the headline's reason."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.findings import Findings
from latentcert.checks.ranking import RANKING, contest
from latentcert.checks.records import Claim, Verdict
from latentcert.errors import listed
from latentcert.method import Method, claims_of
from latentcert.stored.records import RankedModel


@dataclass(frozen=True)
class Entrant:
    """What a study found of one model."""

    cell: int | None
    claims: dict[str, Claim]
    failed: bool
    figures: dict[str, float] = field(default_factory=dict)
    """Its `value`, `low` and `high`, if it can be ranked."""
    influences: pl.DataFrame | None = None

    @classmethod
    def of(cls, method: Method[Any, Any], cell: int | None, stages: Mapping[str, Findings], failure: str) -> Self:
        """From the findings of the stages that a model reached, and the error that stopped it, if one did."""
        claims = claims_of(method, stages, failure)
        # Without a test, the rehearsal on dev ranks the models.
        for found, inside in ((found, inside) for found in stages.values() for inside in ("", "dev")):
            table, metric = f"{inside}/{RANKING}".lstrip("/"), f"{inside}.{method.ranked_by}".lstrip(".")
            if table in found.tables and not failure:
                ends = {"value": metric, "low": f"{metric}.low", "high": f"{metric}.high"}
                figures = {end: value for end, name in ends.items() if (value := found.metrics[name]) is not None}
                return cls(cell, claims, False, figures, found.tables[table])
        return cls(cell, claims, bool(failure))


def rank(entrants: Mapping[str, Entrant]) -> list[RankedModel]:
    """The models, best first. Those with no figure follow, in the order in which they were given."""
    rows: dict[str, dict[str, Any]] = {}
    tables = {name: each.influences for name, each in entrants.items() if each.influences is not None}
    if names := sorted(tables, key=lambda name: -entrants[name].figures["value"]):
        found = contest(np.array([entrants[name].figures["value"] for name in names]), [tables[n] for n in names])
        for name, behind, margin, tied in zip(names, found.behind, found.margin, found.tied.tolist(), strict=True):
            paired = {"difference": behind, "difference_low": behind - margin, "difference_high": behind + margin}
            rows[name] = entrants[name].figures | paired | {"tied_with_best": tied}
    ranking = []
    for name in {**rows, **entrants}:
        *_, headline = entrants[name].claims.values()
        about = {"model": name, "cell": entrants[name].cell, "verdict": headline.verdict, "reason": headline.reason}
        ranking.append(RankedModel.model_validate(about | rows.get(name, {})))
    return ranking


def leader(ranking: Sequence[RankedModel], entrants: Mapping[str, Entrant]) -> str:
    """The model that a study's own claims are about: the first of the ranking that did not fail."""
    return next(each.model for each in ranking if not entrants[each.model].failed)


def led_claims(ranking: Sequence[RankedModel], entrants: Mapping[str, Entrant]) -> dict[str, Claim]:
    """The leading model's claims, with the ranking at the start of the headline's reason."""
    name, count = leader(ranking, entrants), len(ranking)
    tied = [each.model for each in ranking[1:] if each.tied_with_best]
    if ranking[0].value is None:
        opening = f"None of the {count} models could be ranked."
    elif tied:
        opening = f'"{name}" is first of {count} models, and cannot be told from {listed(tied, 3)}.'
    else:
        opening = f'"{name}" is the best of {count} models.' if count > 1 else ""
    passed = sum(each.verdict == Verdict.SUPPORTED for each in ranking)
    sentences = [opening, f"{passed} of the {count} {'is' if passed == 1 else 'are'} supported." * (count > 1)]
    if unranked := [each.model for each in ranking if each.value is None and ranking[0].value is not None]:
        sentences.append(f"{listed(unranked, 3)} could not be ranked.")
    *_, (headline, claim) = entrants[name].claims.items()
    reason = " ".join(filter(None, [*sentences, f'Of "{name}": {claim.reason}']))
    return entrants[name].claims | {headline: claim.model_copy(update={"reason": reason})}
