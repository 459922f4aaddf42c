"""The files that a report adds to a run folder: its page, methods, figures as SVG, and tables as CSV and LaTeX."""

import csv
import io
import re
import unicodedata
from itertools import chain

from latentcert.checks.exhibits import Figure, Row, Table
from latentcert.checks.reasons import digits_apart, number
from latentcert.errors import plain
from latentcert.report.exhibits import RunExhibits
from latentcert.report.figures.layout import figure_svg
from latentcert.report.page import certificate_page, draw_exhibits
from latentcert.report.text import Cell, numeric_columns
from latentcert.stored.records import CertificateRecord, Dossier

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

# pdfLaTeX stops at these, which captions and names often hold.
_SYMBOLS = {
    "≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "×": "times", "±": "pm", "·": "cdot", "→": "to",
    "‖": "|", "√": "surd", "∘": "circ", "∞": "infty",
}  # fmt: skip
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_GREEK |= {letter: _GREEK[letter.lower()].title() for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"}
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After the `\\` that ends a row, a bare bracket or star would be read as its argument.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {character: f"${character}$" for character in "<>|"}
    | {character: f"$\\{name}$" for character, name in (_SYMBOLS | _GREEK).items()}
    | {character: f"$_{digit}$" for digit, character in enumerate("₀₁₂₃₄₅₆₇₈₉")}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "−": "$-$"}
    | {'"': r"\texttt{\char34}", "`": r"\textasciigrave{}"}
)
_LATEX_DIGITS = 4
_ROWS_ON_A_PAGE = 40
_PROSE_LENGTH = 45
# What runs off the paper is lost without an error, so a table shrinks until it fits.
_FIT_HEIGHT = r"\resizebox*{!}{\ifdim\totalheight>0.85\textheight 0.85\textheight\else\totalheight\fi}{%"
_FIT_WIDTH = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def report_files(certificate: CertificateRecord, dossier: Dossier) -> dict[str, str]:
    """The text of each of a report's files, by its path in the run folder. The same records give the same text."""
    named = RunExhibits.of(certificate, dossier)
    derived, exhibits = draw_exhibits(named.derived), draw_exhibits(named.evidence)
    diagnostics = {name: draw_exhibits(own) for name, own in named.diagnostics.items()}
    files = {
        "report.html": certificate_page(certificate, dossier, derived[0], exhibits, diagnostics),
        "methods.txt": "".join(f"{plain(line)}\n" for line in dossier.methods.strip().split("\n")),
    }
    for drawn in chain(derived, exhibits, *diagnostics.values()):
        exhibit = drawn.exhibit
        if isinstance(exhibit, Figure):
            files[f"figures/{exhibit.name}.svg"] = figure_svg(exhibit.title, drawn.panels)
        else:
            files[f"tables/{exhibit.name}.csv"] = table_csv(exhibit)
            files[f"tables/{exhibit.name}.tex"] = table_latex(exhibit)
    return files


def table_csv(table: Table) -> str:
    """A table as CSV, in which numbers keep every digit and a null is an empty field."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_csv_cell, table.columns))
    writer.writerows(map(_csv_cell, row) for row in table.rows)
    return stream.getvalue()


def _csv_cell(value: Cell) -> Cell:
    """A cell made harmless for CSV: text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def table_latex(table: Table) -> str:
    """A table as LaTeX to `\\input`, in booktabs style. One too long for a page is a longtable."""
    words = f"{table.title.rstrip('.')}. {table.caption}".strip()
    caption = f"\\caption{{{_latex_cell(words)}}}\\label{{tab:{table.name}}}"
    if len(table.rows) <= _ROWS_ON_A_PAGE:
        lines = [r"% Needs \usepackage{booktabs,graphicx}", r"\begin{table}", r"\centering", caption]
        lines += [_tabular(table, table.rows), r"\end{table}"]
    else:
        lines = [r"% Needs \usepackage{booktabs,graphicx,longtable}", r"\begin{longtable}{@{}c@{}}", caption + r" \\*"]
        for start in range(0, len(table.rows), _ROWS_ON_A_PAGE):
            lines.append(_tabular(table, table.rows[start : start + _ROWS_ON_A_PAGE]) + r" \\")
        lines.append(r"\end{longtable}")
    return "\n".join(lines) + "\n"


def _tabular(table: Table, rows: list[Row]) -> str:
    """Some of a table's rows under its header, as a LaTeX tabular that shrinks to fit the page."""
    lines = [_FIT_HEIGHT, _FIT_WIDTH, f"\\begin{{tabular}}{{{_alignments(rows, len(table.columns))}}}"]
    lines += [r"\toprule", _latex_row(list(table.columns), _LATEX_DIGITS), r"\midrule"]
    lines += [_latex_row(row, _row_digits(dict(zip(table.columns, row, strict=False)))) for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}}"])


def _alignments(rows: list[Row], width: int) -> str:
    """A LaTeX column specification that sets numbers right, short text left and long text as paragraphs."""
    prose = {at for row in rows for at, value in enumerate(row) if len(str(value)) > _PROSE_LENGTH}
    return "".join(
        "p{15em}" if at in prose else "r" if numeric else "l" for at, numeric in enumerate(numeric_columns(rows, width))
    )


def _row_digits(row: dict[str, Cell]) -> int:
    """How many digits a row's numbers get, so that a check's value reads as its threshold only if they are equal."""
    value, threshold = row.get("value"), row.get("threshold")
    if isinstance(value, float) and isinstance(threshold, float):
        return digits_apart(value, threshold, _LATEX_DIGITS)
    return _LATEX_DIGITS


def _latex_row(row: Row, digits: int) -> str:
    """One row of a LaTeX table, with numbers rounded to `digits`."""
    return " & ".join(_latex_cell(value, digits) for value in row) + r" \\"


def _latex_cell(value: Cell, digits: int = _LATEX_DIGITS) -> str:
    """A cell as LaTeX: escaped text, a number in mathematics, or a dash for a null."""
    if value is None:
        return "--"
    if isinstance(value, str):
        # Two hyphens would be set as a dash.
        return re.sub("-(?=-)", "-{}", plain(value).translate(_LATEX_ESCAPES))
    mantissa, _, exponent = number(value, digits).partition("e")
    return f"${mantissa} \\times 10^{{{exponent}}}$" if exponent else f"${mantissa}$"
