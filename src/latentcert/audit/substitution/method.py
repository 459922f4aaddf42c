"""Substitution's claims and default gates, and the way of a cell through its stages."""

from collections.abc import Iterator
from dataclasses import replace

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Rule
from latentcert.audit.figures import Claimed, Stage
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.substitution.checks import accuracy, agreement, development, pairs_of
from latentcert.audit.substitution.controls import individual, within_category
from latentcert.audit.substitution.fit import EVIDENCE, RESPONSES, check_fits, check_parts, on_bridge, stored_split


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    """Recomputes a substitution cell, and yields each stage with its name."""

    def begin(name: str) -> Stage:
        """Starts the stage `name`, with what its stored evidence claims."""
        return Stage(claimed=Claimed.of(cell.bundle("scored", name).facts))

    check_parts(cell)
    fits, first = check_fits(cell), begin(DEVELOPMENT)
    development(first, cell, stored_split(cell, fits, "dev", on_bridge(cell, cell.bundle("loaded", "dev"))))
    yield DEVELOPMENT, first
    if EVIDENCE not in cell.parts:
        return

    part, second = cell.bundle("loaded", EVIDENCE), begin(EVIDENCE)
    test = stored_split(cell, fits, "test", replace(part, arrays=part.arrays | cell.bundle("loaded", RESPONSES).arrays))
    distances = agreement(second, cell, test)
    yield EVIDENCE, second

    last = begin(RESPONSES)
    accuracy(last, cell, test, distances)
    individual(last, cell, test)
    # A pair's verdict rests on the claims so far, and not on `within_category`.
    checks = [check for stage in (first, second, last) for claim in stage.checks for check in stage.outcomes(claim)]
    pairs = pairs_of(test)
    for a, b in pairs if len(pairs) > 1 else ():
        own = [c for c in checks if c.scope.get("modality", a) in (a, b) and c.scope.get("pair") in (None, f"{a}, {b}")]
        last.measure(f"pair.{a}.{b}", float(all(check.passed for check in own)))
    within_category(last)
    yield RESPONSES, last


SUBSTITUTION = Method(
    rules={
        "development": Rule(DEVELOPMENT),
        "agreement": Rule(EVIDENCE),
        "accuracy": Rule(RESPONSES),
        "individual": Rule(RESPONSES),
        "within_category": Rule(RESPONSES),
        "substitution": Rule(RESPONSES, parts=("agreement", "accuracy", "individual")),
    },
    sealed=(EVIDENCE, RESPONSES),
    gates=SHARED_GATES | {"development_nmmse": 1.0, "test_nmmse": 1.0, "agreement_ratio": 1.0, "explained": 0.1},
    stages=_stages,
)
