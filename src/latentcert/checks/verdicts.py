"""The verdict rules. Claims are declared as data, and decided here alone."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from latentcert.checks.check import by_value
from latentcert.checks.reasons import failure_and_advice
from latentcert.checks.records import Check, Claim, Verdict
from latentcert.checks.undecided import undecided_reason

DEVELOPMENT = "development"
"""The stage that sees only `train` and `dev`. Every other stage is named after the sealed part that it opens."""
_WORST_FIRST = (Verdict.NOT_SUPPORTED, Verdict.NOT_TESTED, Verdict.UNTESTABLE, Verdict.SUPPORTED)


@dataclass(frozen=True)
class Rule:
    """The declaration of a claim: what it asks, at which stage it is judged, and what it depends on."""

    name: str
    question: str
    holds: str
    """The reason to give when the claim is SUPPORTED."""
    stage: str
    """`DEVELOPMENT`, or the name of the sealed part that the claim needs."""
    requires: tuple[str, ...] = ()
    """Prerequisites other than the development claims, which every later claim requires."""
    parts: tuple[str, ...] = ()
    """For a headline, the claims that it joins."""
    paper_parts: tuple[str, ...] = ()
    """The claims that its `paper_verdict` joins, if those are others."""


@dataclass(frozen=True)
class _Decision:
    """A claim's verdict, with its cause and its advice kept apart so that a headline can join them."""

    verdict: Verdict
    cause: str
    advice: str = ""
    undecided: Sequence[Check] = ()
    """The checks that leave the claim UNTESTABLE, where none fails or lacks a value."""

    @property
    def reason(self) -> str:
        """The cause and then the advice, as one text."""
        return f"{self.cause} {self.advice}".strip()


def decide(
    rules: Sequence[Rule], checks: Mapping[str, Sequence[Check]], stages: Collection[str], remarks: Mapping[str, str]
) -> dict[str, Claim]:
    """Decide each rule's claim from the checks made so far and the stages reached.

    `checks` and `remarks` are by claim. A remark is added to the reason of a claim that was tested.
    """
    development = [rule.name for rule in rules if rule.stage == DEVELOPMENT]
    ours: dict[str, _Decision] = {}
    papers: dict[str, _Decision] = {}
    claims = {}
    for rule in sorted(rules, key=lambda rule: rule.stage != DEVELOPMENT):
        requires = [*([] if rule.stage == DEVELOPMENT else development), *rule.requires]
        made = list(checks.get(rule.name, ()))
        decision = ours[rule.name] = _judge(rule, requires, made, ours, stages)

        # A claim that is wholly ours does not exist for the papers, so it blocks nothing there.
        stated = [name for name in requires if not _wholly_ours(checks.get(name, ()))]
        theirs = made if _wholly_ours(made) else by_value(c for c in made if c.origin == "paper")
        papers[rule.name] = _judge(replace(rule, parts=rule.paper_parts or rule.parts), stated, theirs, papers, stages)

        remark = remarks.get(rule.name, "") if decision.verdict != Verdict.NOT_TESTED else ""
        claims[rule.name] = Claim(
            verdict=decision.verdict,
            reason=f"{decision.reason} {remark}".strip(),
            question=rule.question,
            requires=requires,
            parts=list(rule.parts),
            checks=made,
            paper_verdict=papers[rule.name].verdict,
        )
    return {rule.name: claims[rule.name] for rule in rules}


def _judge(
    rule: Rule,
    requires: Sequence[str],
    checks: Sequence[Check],
    decided: Mapping[str, _Decision],
    stages: Collection[str],
) -> _Decision:
    """Decide one claim from its required claims, its stage, and then its parts or its checks."""
    for name in requires:
        required = decided[name]
        if required.verdict != Verdict.SUPPORTED:
            blocked = f'It needs the claim "{name}", which is {required.verdict.replace("_", " ").lower()}.'
            return _Decision(Verdict.NOT_TESTED, f"{blocked} {required.reason}" if rule.parts else blocked)
    if rule.stage not in stages:
        return _Decision(Verdict.NOT_TESTED, 'Its test rows stayed sealed. Set unseal = "if-ready" to open them.')
    if rule.parts:
        verdict = weakest(decided[name].verdict for name in rule.parts)
        if verdict == Verdict.SUPPORTED:
            return _Decision(verdict, rule.holds)
        culprits = [decided[name] for name in rule.parts if decided[name].verdict == verdict]
        # More data settles an undecided part and may mend no other, so any other cause comes first.
        if others := [each for each in culprits if not each.undecided]:
            return _Decision(verdict, " ".join(dict.fromkeys(each.cause for each in others)), others[0].advice)
        checks = [made for each in culprits for made in each.undecided]
    if failed := [made for made in checks if made.passed is False]:
        verdict = Verdict.NOT_TESTED if any(made.prerequisite for made in failed) else Verdict.NOT_SUPPORTED
        return _Decision(verdict, *failure_and_advice(checks))
    undecided = [made for made in checks if made.undecided]
    # A part that few test episodes reach wants more data too, and says less than a figure near its gate.
    if lacking := [made for made in checks if made.value is None and not (undecided and "where" in made.scope)]:
        return _Decision(Verdict.UNTESTABLE, lacking[0].note)
    if undecided:
        return _Decision(Verdict.UNTESTABLE, undecided_reason(undecided), undecided=undecided)
    if not checks:
        return _Decision(Verdict.UNTESTABLE, "The data gives nothing to check.")
    return _Decision(Verdict.SUPPORTED, rule.holds)


def _wholly_ours(checks: Sequence[Check]) -> bool:
    """Whether there are checks, and no paper states any of them."""
    return bool(checks) and all(made.origin == "ours" for made in checks)


def combine(cells: Sequence[tuple[str, Claim]]) -> Claim:
    """Merge one claim of several labelled cells into a claim with their weakest verdict and all their checks."""
    if len(cells) == 1:
        return cells[0][1]
    verdict = weakest(claim.verdict for _, claim in cells)
    alike = [(label, claim) for label, claim in cells if claim.verdict == verdict]
    label, example = alike[0]
    where = f"In all {len(cells)} cells" if len(alike) == len(cells) else f"In {len(alike)} of {len(cells)} cells"
    if verdict != Verdict.SUPPORTED or any(claim.reason != example.reason for _, claim in alike):
        where += f", such as {label}"
    return example.model_copy(
        update={
            "reason": f"{where}: {example.reason}",
            "paper_verdict": weakest(claim.paper_verdict for _, claim in cells),
            "checks": [
                made.model_copy(update={"scope": {"cell": name, **made.scope}})
                for name, claim in cells
                for made in claim.checks
            ],
        }
    )


def main_line(claims: Mapping[str, Claim], headline: str) -> list[str]:
    """The names of the headline and of every claim that it rests on, in order. All other claims are side branches."""
    found, waiting = set[str](), [headline]
    while waiting:
        name = waiting.pop()
        if name in claims and name not in found:
            found.add(name)
            waiting += [*claims[name].requires, *claims[name].parts]
    return [name for name in claims if name in found]


def falling_short(claims: Mapping[str, Claim], headline: str) -> str | None:
    """The claim that keeps the headline from being supported: the first that fails, or else the one that it quotes."""
    short = [name for name in main_line(claims, headline) if claims[name].verdict != Verdict.SUPPORTED]
    failed = [name for name in short if claims[name].verdict == Verdict.NOT_SUPPORTED]
    quoted = [
        name for name in short if name != headline and claims[name].reason.split(". ")[0] in claims[headline].reason
    ]
    return next(iter(failed or quoted or short), None)


def weakest(verdicts: Iterable[Verdict]) -> Verdict:
    """The weakest of the verdicts, in the order NOT_SUPPORTED, NOT_TESTED, UNTESTABLE, SUPPORTED."""
    return min(verdicts, key=_WORST_FIRST.index)
