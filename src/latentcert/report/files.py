"""Everything that a report adds to a run folder."""

from itertools import chain

from latentcert.report.figures.svg import figure_svg
from latentcert.report.latex import table_latex
from latentcert.report.page import certificate_page, prepare
from latentcert.report.spreadsheet import table_csv
from latentcert.report.tables import derived_tables
from latentcert.report.text import plain
from latentcert.schema.certificate import CertificateRecord, Dossier
from latentcert.schema.exhibits import Figure


def report_files(certificate: CertificateRecord, dossier: Dossier) -> dict[str, str]:
    """Content by relative path. The same records always give the same text."""
    taken: set[tuple[str, str]] = set()
    derived = prepare(derived_tables(certificate), taken)
    exhibits = prepare(dossier.exhibits, taken)
    diagnostics = {name: prepare(own, taken) for name, own in dossier.diagnostic_exhibits.items()}
    files = {
        "report.html": certificate_page(certificate, dossier, exhibits, diagnostics),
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
