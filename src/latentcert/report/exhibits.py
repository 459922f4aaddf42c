"""The figures and tables of a run, as data: those made here from its certificate, and those of its dossier."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Self

from latentcert.checks.exhibits import ClaimMargins, Exhibit, Figure, Margin, Margins, Table
from latentcert.checks.reasons import margin, measure_of, value_and_gate, worst
from latentcert.checks.records import Check
from latentcert.checks.verdicts import main_line
from latentcert.report.ranking import ranking_figure, ranking_tables
from latentcert.report.text import (
    OPERATORS,
    Cell,
    caveat_text,
    earlier_freeze_text,
    scope_text,
    setting_cell,
)
from latentcert.stored.records import CellResult, CertificateRecord, Dossier

_YES_NO = {True: "yes", False: "no", None: None}
_SWEEP_METRICS_CAPTION = "Means over the replicates of the first primary cell, and figures of the whole sweep."
_GATES_CAPTION = (
    "Each row has a scale of its own, with its gate on the line. Where a check is made for several actions, variables, "
    "sensors or cells, the small marks are the others and the figures are the worst one's. "
    "A bar is its 95% interval, where it has one. A disc passes and a diamond fails. "
    "A hollow square, with a question mark at its value, is undecided."
)


@dataclass(frozen=True)
class RunExhibits:
    """All the figures and tables of one run, each under a name of its own."""

    derived: list[Exhibit]
    """The exhibits made from the certificate alone. The first is the figure of the gates."""
    evidence: list[Exhibit]
    """The dossier's exhibits behind the claims."""
    diagnostics: dict[str, list[Exhibit]]
    """The dossier's exhibits of each diagnostic."""

    @classmethod
    def of(cls, certificate: CertificateRecord, dossier: Dossier) -> Self:
        """Gather a run's exhibits from its certificate and its dossier."""
        taken: set[tuple[str, str]] = set()
        models = certificate.models
        ranking: list[Exhibit] = (
            [ranking_figure(models, certificate.certificate), *ranking_tables(models)] if models else []
        )
        return cls(
            named_apart([gates_figure(certificate), *derived_tables(certificate)], taken),
            named_apart([*ranking, *dossier.exhibits], taken),
            {name: named_apart(own, taken) for name, own in dossier.diagnostic_exhibits.items()},
        )

    def __iter__(self) -> Iterator[Exhibit]:
        """Every exhibit of the run: the derived ones, the evidence, and then the diagnostics'."""
        return chain(self.derived, self.evidence, *self.diagnostics.values())


def named_apart(exhibits: Iterable[Exhibit], taken: set[tuple[str, str]]) -> list[Exhibit]:
    """The exhibits, with a number after each name that would repeat, since names become file stems and ids.

    `taken` holds the (kind, name) pairs in use, and gains those of these exhibits.
    """
    named = []
    for exhibit in exhibits:
        name, copy = exhibit.name, 1
        while (exhibit.kind, name) in taken:
            copy += 1
            name = f"{exhibit.name}-{copy}"
        taken.add((exhibit.kind, name))
        named.append(exhibit.model_copy(update={"name": name}))
    return named


def gates_figure(certificate: CertificateRecord) -> Figure:
    """The figure that shows every check's value against its gate, claim by claim."""
    needed = main_line(certificate.claims, certificate.headline)
    claims = [
        ClaimMargins(name=name, verdict=claim.verdict, side_branch=name not in needed, rows=_margin_rows(claim.checks))
        for name, claim in certificate.claims.items()
        if not claim.parts
    ]
    # Two panels of about one height fill a wide screen, and stack on a narrow one.
    heights = list(accumulate((1 + len(claim.rows) for claim in claims), initial=0))
    cut = min(range(len(heights)), key=lambda at: (abs(2 * heights[at] - heights[-1]), -at))
    panels = [Margins(claims=half) for half in (claims[:cut], claims[cut:]) if half]
    return Figure(name="gates", title="Every gated value against its gate", caption=_GATES_CAPTION, panels=[*panels])


def _margin_rows(checks: Sequence[Check]) -> list[Margin]:
    """A row of the gates figure for each kind of check in a claim, or no row if no check was computed."""
    kinds: dict[tuple[str, str, str, bool], list[Check]] = defaultdict(list)
    for check in checks:
        kinds[check.name, check.measure, check.op, check.value is None].append(check)
    return [_margin_row(alike) for alike in kinds.values()] if worst(checks) else []


def _margin_row(alike: Sequence[Check]) -> Margin:
    """One row of the gates figure: checks of one kind, each by its margin to the gate, with the worst one's figures."""
    first = worst(alike)
    if first is None:
        return Margin(label=measure_of(alike[0]), value=f"{len(alike)} not computed", gate="", margins=[])
    value, gate = value_and_gate(first)
    ends = [margin(first, end) for end in first.interval or ()]
    return Margin(
        label=measure_of(first),
        value=f"{value}?" if first.undecided else value,
        gate=f"{OPERATORS[first.op]} {gate}",
        margins=[
            (margin(first, (check.value or 0.0) + (first.threshold - check.threshold)), check.passed)
            for check in (first, *(other for other in alike if other is not first))
        ],
        interval=(min(ends), max(ends)) if ends else None,
    )


def derived_tables(certificate: CertificateRecord) -> list[Table]:
    """The tables made from a certificate alone: its claims, checks and metrics, and a sweep's cells."""
    sweep = _sweep_tables(certificate) if certificate.cells else []
    return [_claims_table(certificate), _checks_table(certificate), _metrics_table(certificate), *sweep]


def _claims_table(certificate: CertificateRecord) -> Table:
    """A table of each claim's verdict and reason. The headline's reason includes the caveats."""
    remarks = [caveat_text(code, text) for code, text in certificate.caveats.items()]
    if certificate.earlier_digest:
        remarks.append(earlier_freeze_text(certificate))
    return Table(
        name="claims",
        title="Claims",
        columns=["claim", "verdict", "paper_verdict", "requires", "question", "reason", "judged_by"],
        rows=[
            [
                name,
                str(claim.verdict),
                str(claim.paper_verdict),
                ", ".join(claim.requires),
                claim.question,
                " ".join([claim.reason, *(remarks if name == certificate.headline else ())]),
                certificate.judged_by,
            ]
            for name, claim in certificate.claims.items()
        ],
    )


def _checks_table(certificate: CertificateRecord) -> Table:
    """A table of every check, with its value, gate, outcome and interval."""
    rows: list[list[Cell]] = []
    for name, claim in certificate.claims.items():
        for check in claim.checks:
            where = [name, check.name, scope_text(check), check.origin]
            low, high = check.interval or (None, None)
            passed = "undecided" if check.undecided else _YES_NO[check.passed]
            rows.append([*where, check.value, check.op, check.threshold, passed, low, high])
    columns = ["claim", "check", "scope", "origin", "value", "op", "threshold", "passed", "low", "high"]
    return Table(name="checks", title="Checks", columns=columns, rows=rows)


def _metrics_table(certificate: CertificateRecord) -> Table:
    """A table of every metric by name."""
    rows: list[list[Cell]] = [[name, value] for name, value in certificate.metrics.items()]
    caption = _SWEEP_METRICS_CAPTION if certificate.cells else ""
    return Table(name="metrics", title="Metrics", caption=caption, columns=["metric", "value"], rows=rows)


def _sweep_tables(certificate: CertificateRecord) -> list[Table]:
    """Two tables with a row for each cell of a sweep: one of verdicts, and one of metrics."""
    cells = certificate.cells
    axes, claims = sweep_axes(cells), sweep_claims(cells)
    metrics = list(dict.fromkeys(name for cell in cells for name in cell.metrics))
    verdicts: list[list[Cell]] = []
    figures: list[list[Cell]] = []
    for cell in cells:
        settings = [setting_cell(cell.settings.get(axis)) for axis in axes]
        outcomes = [str(cell.claims[name].verdict) if name in cell.claims else None for name in claims]
        verdicts.append([*settings, _YES_NO[cell.primary], _YES_NO[cell.unsealed], *outcomes, certificate.judged_by])
        figures.append([*settings, *(cell.metrics.get(name) for name in metrics)])
    return [
        Table(
            name="cells",
            title="Verdicts by cell",
            columns=[*axes, "primary", "unsealed", *claims, "judged_by"],
            rows=verdicts,
        ),
        Table(name="cell_metrics", title="Metrics by cell", columns=[*axes, *metrics], rows=figures),
    ]


def sweep_axes(cells: list[CellResult]) -> list[str]:
    """The names of the settings that a sweep varies. Where sweeps are joined, a cell may lack some."""
    return list(dict.fromkeys(axis for cell in cells for axis in cell.settings))


def sweep_claims(cells: list[CellResult]) -> list[str]:
    """The names of the claims that any cell of a sweep has, in order."""
    return list(dict.fromkeys(name for cell in cells for name in cell.claims))
