"""The certificate's own content, as tables."""

from latentcert.report.text import Cell, setting_cell
from latentcert.report.wording import caveat_text, scope_text
from latentcert.schema.certificate import CellResult, CertificateRecord
from latentcert.schema.exhibits import Table

_ANSWERS = {True: "yes", False: "no", None: None}


def sweep_axes(cells: list[CellResult]) -> list[str]:
    """Cells may come from several sweeps, so not every cell has every axis."""
    return list(dict.fromkeys(axis for cell in cells for axis in cell.settings))


def sweep_claims(cells: list[CellResult]) -> list[str]:
    return list(dict.fromkeys(name for cell in cells for name in cell.claims))


def _claims(certificate: CertificateRecord) -> Table:
    caveats = [caveat_text(code, text) for code, text in certificate.caveats.items()]
    return Table(
        name="claims",
        title="Claims",
        columns=["claim", "verdict", "paper_verdict", "requires", "question", "reason"],
        rows=[
            [
                name,
                str(claim.verdict),
                str(claim.paper_verdict),
                ", ".join(claim.requires),
                claim.question,
                " ".join([claim.reason, *(caveats if name == certificate.headline else ())]),
            ]
            for name, claim in certificate.claims.items()
        ],
    )


def _checks(certificate: CertificateRecord) -> Table:
    rows: list[list[Cell]] = []
    for name, claim in certificate.claims.items():
        for check in claim.checks:
            where = [name, check.name, scope_text(check), check.origin]
            rows.append(
                [
                    *where,
                    check.value,
                    check.op,
                    check.threshold,
                    _ANSWERS[check.passed],
                    *(check.interval or (None, None)),
                ]
            )
    columns = ["claim", "check", "scope", "origin", "value", "op", "threshold", "passed", "low", "high"]
    return Table(name="checks", title="Checks", columns=columns, rows=rows)


def _metrics(certificate: CertificateRecord) -> Table:
    rows: list[list[Cell]] = [[name, value] for name, value in certificate.metrics.items()]
    if not certificate.cells:
        return Table(name="metrics", title="Metrics", columns=["metric", "value"], rows=rows)
    caption = "Means over the replicates of the first primary cell, and figures of the whole sweep."
    return Table(name="metrics", title="Metrics", caption=caption, columns=["metric", "value"], rows=rows)


def _cells(cells: list[CellResult]) -> list[Table]:
    axes, claims = sweep_axes(cells), sweep_claims(cells)
    metrics = list(dict.fromkeys(name for cell in cells for name in cell.metrics))
    verdicts: list[list[Cell]] = []
    figures: list[list[Cell]] = []
    for cell in cells:
        settings = [setting_cell(cell.settings.get(axis)) for axis in axes]
        outcomes = [str(cell.claims[name].verdict) if name in cell.claims else None for name in claims]
        verdicts.append([*settings, _ANSWERS[cell.primary], _ANSWERS[cell.unsealed], *outcomes])
        figures.append([*settings, *(cell.metrics.get(name) for name in metrics)])
    return [
        Table(
            name="cells",
            title="Verdicts by cell",
            columns=[*axes, "primary", "unsealed", *claims],
            rows=verdicts,
        ),
        Table(name="cell_metrics", title="Metrics by cell", columns=[*axes, *metrics], rows=figures),
    ]


def derived_tables(certificate: CertificateRecord) -> list[Table]:
    sweep = _cells(certificate.cells) if certificate.cells else []
    return [_claims(certificate), _checks(certificate), _metrics(certificate), *sweep]
