"""Exploring: what the sealed claims would be, were `dev` the holdout. It decides nothing, and is all named `dev.*`."""

from collections.abc import Sequence

from latentcert.claims.findings import Findings
from latentcert.claims.verdicts import DEVELOPMENT, Rule, decide
from latentcert.schema.bundle import prefixed
from latentcert.schema.claim import Claim, Verdict
from latentcert.schema.exhibits import Table

_CAUTION = "The fits were chosen on dev, so these figures flatter them a little. They are no verdict."


def decide_all(rules: Sequence[Rule], development: Findings, held: Findings) -> dict[str, Claim]:
    """The claims of a certificate with one sealed part, of which `held` has the findings."""
    return decide(rules, development.checks | held.checks, {rule.stage for rule in rules}, held.remarks)


def with_rehearsal(development: Findings, rehearsed: Findings | None, rules: Sequence[Rule]) -> Findings:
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
    shown = [e.model_copy(update={"name": f"dev-{e.name}", "title": f"On dev: {e.title}"}) for e in rehearsed.exhibits]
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
