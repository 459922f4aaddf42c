"""What a report opens with: what was tested, the pictures that explain the verdict, and what to do next."""

from latentcert.checks.reasons import deciding
from latentcert.checks.records import Verdict
from latentcert.checks.verdicts import falling_short
from latentcert.errors import listed
from latentcert.runs.plan import Plan
from latentcert.stored.records import CertificateRecord, Opening

_SEEN = "Do as the reason says, and hold out new data, since these test rows have now been seen."
_UNSEEN = "Do as the reason says, and run it again. The test rows are still unseen."
_SEALED = 'When the rehearsal satisfies you, set unseal = "if-ready" to judge the test rows.'


def opening(plan: Plan, record: CertificateRecord) -> Opening:
    """The opening of a finished run's report. It turns on the claim that decides the headline."""
    guide, first = plan.method.guide, plan.first_primary
    claim = falling_short(record.claims, record.headline) or record.headline
    subject = first.inventory.subject or guide.subject(first.cell)
    if model := first.inventory.provenance.get("model"):
        subject += f", in {model}"
    if record.models:
        subject = f"{len(record.models)} models. For each: {subject[0].lower()}{subject[1:]}"
    shown = [
        *["ranking", "ranking-reasons"] * bool(record.models),
        *guide.shown.get(claim, guide.shown[record.headline]),
    ]
    return Opening(
        tested=f"{subject}{_held_out(plan, record)}.",
        next=_next_step(plan, record, claim),
        exhibits=shown if record.unsealed else [*shown, *(f"dev-{name}" for name in shown)],
    )


def _held_out(plan: Plan, record: CertificateRecord) -> str:
    """The end of a sentence, which says how much held-out data the verdict rests on."""
    inventory = plan.first_primary.inventory
    if not record.unsealed:
        return ", on the development split alone"
    if problems := record.metrics.get("problems"):
        return f", on {problems:,.0f} new problems"
    parts = list(inventory.counts.values())
    held = parts[2] if len(parts) > 2 else {}
    episodes = held["observations"] - held["steps"] if "steps" in held else 0
    grouped = "groups of " * (episodes > held.get("units", 0))
    for kind, noun in (("entities", "entities"), ("units", f"{grouped}episodes")):
        if kind in held:
            return f", on all the {noun} in turn" if inventory.all_seen else f", on {held[kind]:,} held-out {noun}"
    return ""


def _next_step(plan: Plan, record: CertificateRecord, name: str) -> str:
    """What to do about the claim that decides the headline: its check's advice, a diagnostic's, or the general one."""
    claim, guide = record.claims[name], plan.method.guide
    if claim.verdict == Verdict.SUPPORTED:
        failed = [key for key, each in record.claims.items() if each.verdict == Verdict.NOT_SUPPORTED]
        beside = f"This pass does not cover {listed(failed)}, which failed, so read why before you quote it. "
        return beside * bool(failed) + guide.after_a_pass
    if plan.study.unseal == "never" and claim.verdict == Verdict.NOT_TESTED:
        return _SEALED
    fallback = _SEEN if record.unsealed else _UNSEEN
    if claim.verdict != Verdict.NOT_SUPPORTED:
        return fallback
    check = deciding(claim.checks)
    findings = [finding for entry in record.diagnostics.values() for finding in entry.findings if finding.advice]
    found = max(findings, key=lambda finding: finding.weight).advice if findings else ""
    return (check.advice if check else "") or found or guide.advice.get(name, fallback)
