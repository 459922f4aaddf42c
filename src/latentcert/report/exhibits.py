"""The figure of every gated value against its gate, made from the certificate alone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Self

from latentcert.checks.exhibits import ClaimMargins, Exhibit, Figure, Margin, Margins
from latentcert.checks.reasons import margin, measure_of, value_and_gate, worst
from latentcert.checks.records import Check
from latentcert.report.tables import derived_tables
from latentcert.report.text import OPERATORS, main_line
from latentcert.stored.records import CertificateRecord, Dossier

_CAPTION = (
    "Each row has a scale of its own, with its gate on the line. Where a check is made for several actions, variables, "
    "sensors or cells, the small marks are the others and the figures are the worst one's. "
    "A bar is its 95% interval, where it has one."
)


def gates_figure(certificate: CertificateRecord) -> Figure:
    needed = main_line(certificate)
    claims = [
        ClaimMargins(name=name, verdict=claim.verdict, side_branch=name not in needed, rows=_rows(claim.checks))
        for name, claim in certificate.claims.items()
        if not claim.parts
    ]
    # Two panels of about one height fill a wide screen, and stack on a narrow one.
    heights = list(accumulate((1 + len(claim.rows) for claim in claims), initial=0))
    cut = min(range(len(heights)), key=lambda at: (abs(2 * heights[at] - heights[-1]), -at))
    panels = [Margins(claims=half) for half in (claims[:cut], claims[cut:]) if half]
    return Figure(name="gates", title="Every gated value against its gate", caption=_CAPTION, panels=[*panels])


def _rows(checks: Sequence[Check]) -> list[Margin]:
    """A claim with nothing computed has no rows: its verdict says it all."""
    kinds: dict[tuple[str, str, str, bool], list[Check]] = defaultdict(list)
    for check in checks:
        kinds[check.name, check.measure, check.op, check.value is None].append(check)
    return [_row(alike) for alike in kinds.values()] if worst(checks) else []


def _row(alike: Sequence[Check]) -> Margin:
    if (first := worst(alike)) is None:
        return Margin(label=measure_of(alike[0]), value=f"{len(alike)} not computed", gate="", margins=[])
    value, gate = value_and_gate(first)
    ends = [margin(first, end) for end in first.interval or ()]
    return Margin(
        label=measure_of(first),
        value=value,
        gate=f"{OPERATORS[first.op]} {gate}",
        margins=[
            (margin(first, (check.value or 0.0) + (first.threshold - check.threshold)), bool(check.passed))
            for check in (first, *(other for other in alike if other is not first))
        ],
        interval=(min(ends), max(ends)) if ends else None,
    )


def named_apart(exhibits: Iterable[Exhibit], taken: set[tuple[str, str]]) -> list[Exhibit]:
    """Names are file stems and ids, so one that is in `taken` gets a number. Each is added to it."""
    named = []
    for exhibit in exhibits:
        name, copy = exhibit.name, 1
        while (exhibit.kind, name) in taken:
            copy += 1
            name = f"{exhibit.name}-{copy}"
        taken.add((exhibit.kind, name))
        named.append(exhibit.model_copy(update={"name": name}))
    return named


@dataclass(frozen=True)
class RunExhibits:
    derived: list[Exhibit]
    """From the certificate alone. The first is the figure of the gates."""
    evidence: list[Exhibit]
    diagnostics: dict[str, list[Exhibit]]

    @classmethod
    def of(cls, certificate: CertificateRecord, dossier: Dossier) -> Self:
        taken: set[tuple[str, str]] = set()
        return cls(
            named_apart([gates_figure(certificate), *derived_tables(certificate)], taken),
            named_apart(dossier.exhibits, taken),
            {name: named_apart(own, taken) for name, own in dossier.diagnostic_exhibits.items()},
        )

    def __iter__(self) -> Iterator[Exhibit]:
        return chain(self.derived, self.evidence, *self.diagnostics.values())
