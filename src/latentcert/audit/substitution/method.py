"""The substitution certificate's claims, and its stages in order."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from latentcert.audit.cell import SHARED_GATES, Cell, Method
from latentcert.audit.figures import Claimed, Stage
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.substitution.accuracy import accuracy, development
from latentcert.audit.substitution.agreement import agreement, pairs_of
from latentcert.audit.substitution.caveats import caveats
from latentcert.audit.substitution.folds import Split, check_fits, stored_split
from latentcert.audit.substitution.matching import within_category
from latentcert.audit.substitution.parts import EVIDENCE, RESPONSES, check_parts, on_bridge
from latentcert.audit.verdicts import Decided, Rule, decide

_RULES = {
    "development": Rule(DEVELOPMENT),
    "agreement": Rule(EVIDENCE),
    "accuracy": Rule(RESPONSES),
    "within_category": Rule(RESPONSES),
    "substitution": Rule(RESPONSES, parts=("agreement", "accuracy")),
}


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    stages: dict[str, Stage] = {}

    def begin(name: str) -> Stage:
        facts = cell.bundle("scored", name).facts
        return stages.setdefault(name, Stage(claimed=Claimed.of(facts)))

    check_parts(cell)
    fits, dev = check_fits(cell), on_bridge(cell, cell.bundle("loaded", "dev"))
    development(begin(DEVELOPMENT), cell, stored_split(cell, fits, "dev", dev, cell.bundle("fitted")))
    yield DEVELOPMENT, stages[DEVELOPMENT]
    if EVIDENCE not in cell.parts:
        return

    part = cell.bundle("loaded", EVIDENCE)
    part = replace(part, arrays=part.arrays | cell.bundle("loaded", RESPONSES).arrays)
    test = stored_split(cell, fits, "test", part, cell.bundle("scored", EVIDENCE))
    distances = agreement(begin(EVIDENCE), cell, test)
    yield EVIDENCE, stages[EVIDENCE]

    last = begin(RESPONSES)
    accuracy(last, cell, test, distances)
    within_category(last, cell, test)
    claims = decide(_RULES, {claim: each.outcomes(claim) for each in stages.values() for claim in each.checks}, stages)
    caveats(last, cell, test, claims)
    _judge_pairs(last, test, claims)
    yield RESPONSES, stages[RESPONSES]


def _judge_pairs(stage: Stage, test: Split, claims: Mapping[str, Decided]) -> None:
    pairs = pairs_of(test)
    checks = [check for claim in ("development", "agreement", "accuracy") for check in claims[claim].checks]
    for a, b in pairs if len(pairs) > 1 else ():
        # The stand-in of `agreement` has no scope, and counts for every pair.
        own = [c for c in checks if c.scope.get("modality", a) in (a, b) and c.scope.get("pair") in (None, f"{a}, {b}")]
        stage.measure(f"pair.{a}.{b}", float(all(check.passed for check in own)))


SUBSTITUTION = Method(
    rules=_RULES,
    sealed=(EVIDENCE, RESPONSES),
    gates=SHARED_GATES | {"development_nmmse": 1.0, "test_nmmse": 1.0, "agreement_ratio": 1.0},
    stages=_stages,
)
