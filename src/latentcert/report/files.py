"""Everything that a report adds to a run folder."""

from itertools import chain

from latentcert.checks.exhibits import Figure
from latentcert.errors import plain
from latentcert.report.exhibits import RunExhibits
from latentcert.report.figures.svg import figure_svg
from latentcert.report.page import certificate_page, prepare
from latentcert.report.tables import table_csv, table_latex
from latentcert.stored.records import CertificateRecord, Dossier


def report_files(certificate: CertificateRecord, dossier: Dossier) -> dict[str, str]:
    """Content by relative path. The same records always give the same text."""
    named = RunExhibits.of(certificate, dossier)
    derived, exhibits = prepare(named.derived), prepare(named.evidence)
    diagnostics = {name: prepare(own) for name, own in named.diagnostics.items()}
    files = {
        "report.html": certificate_page(certificate, dossier, derived[0], exhibits, diagnostics),
        "methods.txt": "".join(f"{plain(line)}\n" for line in dossier.methods.strip().split("\n")),
    }
    for shown in chain(derived, exhibits, *diagnostics.values()):
        exhibit = shown.exhibit
        if isinstance(exhibit, Figure):
            files[f"figures/{exhibit.name}.svg"] = figure_svg(exhibit.title, shown.drawings)
        else:
            files[f"tables/{exhibit.name}.csv"] = table_csv(exhibit)
            files[f"tables/{exhibit.name}.tex"] = table_latex(exhibit)
    return files
