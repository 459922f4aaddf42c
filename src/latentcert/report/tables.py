"""The certificate's content as tables, and a table as CSV or LaTeX."""

import csv
import io
import re
import unicodedata

from latentcert.checks.exhibits import Row, Table
from latentcert.checks.reasons import digits_apart, number
from latentcert.errors import plain
from latentcert.report.text import Cell, caveat_text, numeric_columns, scope_text, setting_cell
from latentcert.stored.records import CellResult, CertificateRecord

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
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After the `\\` that ends a row, a bare bracket or star would be read as its argument.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {character: f"${character}$" for character in "<>|"}
    | {character: f"$\\{name}$" for character, name in (_SYMBOLS | _GREEK).items()}
    | {character: f"$_{digit}$" for digit, character in enumerate("₀₁₂₃₄₅₆₇₈₉")}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "−": "$-$"}
    | {'"': r"\texttt{\char34}", "`": r"\textasciigrave{}"}
)
_DIGITS = 4
_ROWS_ON_A_PAGE = 40
_PROSE_LENGTH = 45
# What runs off the paper is lost without an error, so a table shrinks until it fits.
_FIT_HEIGHT = r"\resizebox*{!}{\ifdim\totalheight>0.85\textheight 0.85\textheight\else\totalheight\fi}{%"
_FIT_WIDTH = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def table_latex(table: Table) -> str:
    """A booktabs table to `\\input`. One too long for a page is a longtable, with a block of rows on each."""
    words = f"{table.title.rstrip('.')}. {table.caption}".strip()
    caption = f"\\caption{{{_cell(words)}}}\\label{{tab:{table.name}}}"
    if len(table.rows) <= _ROWS_ON_A_PAGE:
        lines = [r"% Needs \usepackage{booktabs,graphicx}", r"\begin{table}", r"\centering", caption]
        lines += [_block(table, table.rows), r"\end{table}"]
    else:
        lines = [r"% Needs \usepackage{booktabs,graphicx,longtable}", r"\begin{longtable}{@{}c@{}}", caption + r" \\*"]
        for start in range(0, len(table.rows), _ROWS_ON_A_PAGE):
            lines.append(_block(table, table.rows[start : start + _ROWS_ON_A_PAGE]) + r" \\")
        lines.append(r"\end{longtable}")
    return "\n".join(lines) + "\n"


def _block(table: Table, rows: list[Row]) -> str:
    lines = [_FIT_HEIGHT, _FIT_WIDTH, f"\\begin{{tabular}}{{{_alignments(rows, len(table.columns))}}}"]
    lines += [r"\toprule", _line(list(table.columns), _DIGITS), r"\midrule"]
    lines += [_line(row, _digits(dict(zip(table.columns, row, strict=False)))) for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}}"])


def _alignments(rows: list[Row], width: int) -> str:
    prose = {at for row in rows for at, value in enumerate(row) if len(str(value)) > _PROSE_LENGTH}
    return "".join(
        "p{15em}" if at in prose else "r" if numeric else "l" for at, numeric in enumerate(numeric_columns(rows, width))
    )


def _digits(row: dict[str, Cell]) -> int:
    """As on the page, a check's value never reads as its threshold unless they are equal."""
    value, threshold = row.get("value"), row.get("threshold")
    if isinstance(value, float) and isinstance(threshold, float):
        return digits_apart(value, threshold, _DIGITS)
    return _DIGITS


def _line(row: Row, digits: int) -> str:
    return " & ".join(_cell(value, digits) for value in row) + r" \\"


def _cell(value: Cell, digits: int = _DIGITS) -> str:
    if value is None:
        return "--"
    if isinstance(value, str):
        # Two hyphens would be set as a dash.
        return re.sub("-(?=-)", "-{}", plain(value).translate(_ESCAPES))
    mantissa, _, exponent = number(value, digits).partition("e")
    return f"${mantissa} \\times 10^{{{exponent}}}$" if exponent else f"${mantissa}$"


_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def _csv_cell(value: Cell) -> Cell:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def table_csv(table: Table) -> str:
    """Numbers keep every digit; a null is an empty field."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_csv_cell, table.columns))
    writer.writerows(map(_csv_cell, row) for row in table.rows)
    return stream.getvalue()
