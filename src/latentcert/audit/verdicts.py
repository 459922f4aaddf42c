"""From checks to verdicts."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from latentcert.audit.ledger import DEVELOPMENT
from latentcert.checks.records import Check, Verdict

_WEAKEST_FIRST = (Verdict.NOT_SUPPORTED, Verdict.NOT_TESTED, Verdict.UNTESTABLE, Verdict.SUPPORTED)


@dataclass(frozen=True)
class Rule:
    stage: str
    after: tuple[str, ...] = ()
    """The claims that it requires, beside the development claims."""
    parts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Decided:
    verdict: Verdict
    paper_verdict: Verdict
    requires: list[str]
    parts: list[str]
    checks: list[Check]


def weakest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=_WEAKEST_FIRST.index)


def decide(rules: Mapping[str, Rule], checks: Mapping[str, list[Check]], stages: Collection[str]) -> dict[str, Decided]:
    """`stages` are those that were scored."""
    development = [name for name, rule in rules.items() if rule.stage == DEVELOPMENT]
    only_ours = {name for name, own in checks.items() if own and all(check.origin == "ours" for check in own)}
    claims: dict[str, Decided] = {}
    # A development claim may be listed after a claim that requires it.
    for name in dict.fromkeys([*development, *rules]):
        rule = rules[name]
        own = checks.get(name, [])
        requires = list(dict.fromkeys([*(development if rule.stage != DEVELOPMENT else ()), *rule.after]))
        verdict = _verdict(
            rule.stage in stages,
            [claims[other].verdict for other in requires],
            [claims[part].verdict for part in rule.parts],
            own,
        )
        paper = _verdict(
            rule.stage in stages,
            [claims[other].paper_verdict for other in requires if other not in only_ours],
            [claims[part].paper_verdict for part in rule.parts],
            own if name in only_ours else [check for check in own if check.origin == "paper"],
        )
        claims[name] = Decided(verdict, paper, requires, list(rule.parts), own)
    return {name: claims[name] for name in rules}


def borderline(claims: Mapping[str, Decided]) -> bool:
    """Whether the headline, which is the last claim, earns that caveat."""
    *_, headline = claims.values()
    checks = [check for part in headline.parts for check in claims[part].checks]

    def straddles(check: Check) -> bool:
        return check.interval is not None and check.interval[0] <= check.threshold <= check.interval[1]

    if headline.verdict == Verdict.SUPPORTED:
        return any(map(straddles, checks))
    failed = [check for check in checks if check.passed is False]
    return headline.verdict == Verdict.NOT_SUPPORTED and bool(failed) and all(map(straddles, failed))


def _verdict(opened: bool, required: list[Verdict], parts: list[Verdict], checks: list[Check]) -> Verdict:
    failed = [check for check in checks if check.passed is False]
    if not opened or set(required) - {Verdict.SUPPORTED} or any(check.prerequisite for check in failed):
        return Verdict.NOT_TESTED
    if parts:
        return weakest(parts)
    if failed:
        return Verdict.NOT_SUPPORTED
    return Verdict.SUPPORTED if checks and all(check.passed for check in checks) else Verdict.UNTESTABLE
